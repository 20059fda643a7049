"""What sits between the losses and the optimizer."""
