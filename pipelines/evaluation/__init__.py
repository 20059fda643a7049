"""Playing a policy: its returns, its video, and its exported file."""
