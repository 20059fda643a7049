"""One script per algorithm, and the `truestep` command."""
