"""Saying in plain words what is wrong with a user's environment."""
