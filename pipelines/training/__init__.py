"""The on-policy and the off-policy loop, and what they share."""
