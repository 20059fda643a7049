"""Module paths that a release had. The package adds this folder to its `__path__`."""
