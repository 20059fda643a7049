# By scenario name, for masac and isac. After a change, make ../reference/results.jsonl again.
navigation:
  total_frames: 60_000
  gamma: 0.9
  n_step: 3
  tau: 0.05
  collection_steps: 5
  lr: {kind: linear, start: 2.0e-3, end: 0}
balance:
  total_frames: 120_000
  collection_steps: 5
  updates_per_frame: 0.07
  n_step: 3
  tau: 0.05
  lr: {kind: linear, start: 2.0e-3, end: 0}
sampling:
  total_frames: 240_000
  num_envs: 240  # A reset is slow, and takes as long for many worlds as for few.
  collection_steps: 5
  frames_per_iteration: 6000
  updates_per_frame: 0.025
  gamma: 0.9
  n_step: 3
  tau: 0.05
  initial_alpha: 0.1
  normalize_observations: true
