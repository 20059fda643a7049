"""Recording Python code as graphs, and compiling them."""
