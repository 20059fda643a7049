"""Many runs: grids, tuning, and reports on their results."""
