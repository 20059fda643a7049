# By env name. These use n-step returns, and make a quarter of the RL Zoo's updates.
CartPole-v1:
  total_frames: 50_000
  num_envs: 8
  collection_steps: 4
  updates_per_frame: 0.125
  hidden_sizes: [128, 128]
  n_step: 5
  # Only the rare falls hold the values down, and the Huber loss would make little of them.
  td_loss: squared
  lr: {kind: linear, start: 1.0e-3, end: 0}
  epsilon: {kind: linear, start: 1.0, end: 0.04, duration: 8000}
  tau: 1.0
  target_update_every: 100
Acrobot-v1: &three_steps
  collection_steps: 16
  updates_per_frame: 0.25
  hidden_sizes: [128, 128]
  n_step: 3
  lr: {kind: linear, start: 1.0e-3, end: 0}
  tau: 1.0
  target_update_every: 100
LunarLander-v3: *three_steps
