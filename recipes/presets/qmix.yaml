# By scenario name, for qmix, vdn and iql. After a change, make ../reference/results.jsonl again.
navigation:
  total_frames: 60_000
  gamma: 0.9
  n_step: 3
  collection_steps: 10
  epsilon: {kind: linear, start: 1.0, end: 0.05, duration: 15_000}
balance: &longer
  total_frames: 240_000
  num_envs: 120
  collection_steps: 10
  frames_per_iteration: 6000
  updates_per_frame: 0.025
  n_step: 5
  tau: 0.05
  normalize_observations: true
  epsilon: {kind: linear, start: 1.0, end: 0.05, duration: 60_000}
sampling:
  <<: *longer
  num_envs: 240  # A reset is slow, and takes as long for many worlds as for few.
  collection_steps: 5
  gamma: 0.9
  n_step: 3

# Random play is rewarded once in thousands of steps. Without priorities, nothing was learnt.
Foraging-8x8-2p-2f-coop-v3:
  total_frames: 1_800_000
  num_envs: 32
  agent_ids: true
  hidden_sizes: [128, 128]
  normalize_observations: true
  gamma: 0.95
  td_lambda: 0.6
  sequence_length: 10
  collection_steps: 10
  minibatch_size: 640
  updates_per_frame: 0.02
  tau: 0.02
  buffer_size: 400_000
  prioritized_replay: true
  epsilon: {kind: linear, start: 1.0, end: 0.1, duration: 300_000}
  frames_per_iteration: 20_000
