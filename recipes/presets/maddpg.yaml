# By scenario name. The rewards of all three are dense, so a short horizon and fast targets serve.
navigation: &dense  # Chosen after a few trials on this scenario.
  total_frames: 60_000
  gamma: 0.9
  tau: 0.02
  collection_steps: 5
balance:  # Not tuned: those of navigation, for longer.
  <<: *dense
  total_frames: 120_000
sampling:  # Not tuned either.
  <<: *dense
  total_frames: 120_000
