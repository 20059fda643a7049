CartPole-v1:
  total_frames: 50_000
