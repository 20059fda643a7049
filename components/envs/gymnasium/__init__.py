"""Gymnasium environments, in this process, in workers, or as a ready vector env."""
