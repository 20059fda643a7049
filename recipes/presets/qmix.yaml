navigation:
  gamma: 0.9
