"""Actors as they act: exploring, in groups, from users' modules, and on raw observations."""
