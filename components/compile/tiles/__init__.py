"""Running a graph on a CPU, 64 rows at a time, with no compiler for the graph itself."""
