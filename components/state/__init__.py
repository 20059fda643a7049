"""Finding, saving and restoring the state of objects and random generators."""
