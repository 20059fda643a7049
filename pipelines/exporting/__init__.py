"""A trained policy outside training, and as a file."""
