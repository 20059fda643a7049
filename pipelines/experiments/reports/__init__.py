"""What a paper prints: the statistics, figures and tables of many runs."""
