"""A VMAS step as a program of arithmetic on all worlds at once. `step.py` is the way in."""
