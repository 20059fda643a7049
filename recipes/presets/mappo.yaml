# By scenario name, for mappo and ippo. After a change, make ../reference/results.jsonl again.
give_way: &quick  # Small batches and long steps, which suit dense rewards.
  num_envs: 120
  epochs: 4
  clip_epsilon: 0.3
  lr: {kind: linear, start: 2.0e-3, end: 0}
  squash_actions: false  # Full force is often best, and tanh never quite gives it.
multi_give_way: *quick
reverse_transport: *quick
ball_trajectory: *quick
buzz_wire: *quick
wheel:
  <<: *quick
  gamma: 0.98
  normalize_observations: true

simple_spread: &steady
  <<: *quick
  frames_per_batch: 6000
  clip_epsilon: 0.2
  initial_std: 0.4
wind_flocking: &gentle
  <<: *steady
  agent_ids: true  # Each agent needs a place of its own. Otherwise only their noise parts them.
  initial_std: 0.2
  gamma: 0.99
  normalize_observations: true
flocking:
  <<: *gentle
  initial_std: 0.06  # With more noise, they rely on it to part after a collision.
  gae_lambda: 1.0
navigation:
  <<: *steady
  initial_std: 1.0
  gamma: 0.8  # The return is the same however slowly agents arrive, so only this hurries them.
balance:
  <<: *steady
  total_frames: 1_500_000
  initial_std: 1.0
sampling:
  total_frames: 1_500_000
  num_envs: 480  # A reset is slow, and takes as long for many worlds as for few.
  frames_per_batch: 12_000
  minibatch_size: 600
  epochs: 4
  hidden_sizes: [128, 128]
  gamma: 0.93
  gae_lambda: 0.75
  lr: {kind: linear, start: 2.0e-3, end: 0}
  squash_actions: false
  normalize_observations: true
