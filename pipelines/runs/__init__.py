"""What a run writes and reads: its folder, checkpoints, logs and plots."""
