"""Many runs at once: planning them, training them side by side, and showing their progress."""
