"""Flags, and the commands that work on any recipe."""
