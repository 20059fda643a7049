# Starting points: RL Baselines3 Zoo and CleanRL.
Pendulum-v1:
  total_frames: 200_000
  gamma: 0.9
  lr: {kind: linear, start: 1.0e-3, end: 0}
