# By scenario. Rewards come at every step there, so short horizons and fast targets suit them.
navigation: &navigation
  total_frames: 60_000
  gamma: 0.9
  tau: 0.02
  n_step: 3
  collection_steps: 10
  epsilon: {kind: linear, start: 1.0, end: 0.05, duration: 15_000}
# These two have navigation's settings for a longer run. They have not been tuned by themselves.
balance: &longer
  <<: *navigation
  total_frames: 300_000
  epsilon: {kind: linear, start: 1.0, end: 0.05, duration: 75_000}
sampling: *longer
