"""Declaring settings, and reading them from files and flags. Nothing here imports torch."""
