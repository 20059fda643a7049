"""One file for each command of `truestep`. The docstring of its `main` is its line of help."""
