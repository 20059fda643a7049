# By scenario name, for maddpg and iddpg. After a change, make ../reference/results.jsonl again.
balance: &balance
  total_frames: 240_000
  num_envs: 120
  collection_steps: 10
  frames_per_iteration: 6000
  updates_per_frame: 0.035
  n_step: 5
  tau: 0.05
  exploration_noise: 0.5
  lr: {kind: linear, start: 2.0e-3, end: 0}
navigation:
  <<: *balance
  gamma: 0.9
  n_step: 3
sampling:
  total_frames: 240_000
  num_envs: 240  # A reset is slow, and takes as long for many worlds as for few.
  collection_steps: 5
  frames_per_iteration: 6000
  updates_per_frame: 0.025
  gamma: 0.8
  n_step: 3
  tau: 0.05
  exploration_noise: 0.6
  normalize_observations: true
  # An actor that follows an untrained critic saturates its tanh, and then gets no gradient.
  warmup_frames: 24_000
  activation: tanh
  lr: {kind: linear, start: 3.0e-4, end: 1.0e-4, warmup: 100_000, duration: 240_000}
  critic_lr: 2.0e-3
