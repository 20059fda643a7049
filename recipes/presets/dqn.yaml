# By env name. These are the RL Zoo's settings.
CartPole-v1:
  total_frames: 50_000
  collection_steps: 256
  updates_per_frame: 0.5
  minibatch_size: 64
  lr: 2.3e-3
  epsilon: {kind: linear, start: 1.0, end: 0.04, duration: 8000}
  double_q: false
  tau: 1.0
  target_update_every: 128
# With n-step returns, these two make a quarter of the Zoo's updates.
Acrobot-v1: &three_steps
  collection_steps: 16
  updates_per_frame: 0.25
  hidden_sizes: [128, 128]
  n_step: 3
  lr: {kind: linear, start: 1.0e-3, end: 0}
  tau: 1.0
  target_update_every: 100
LunarLander-v3:
  <<: *three_steps
  td_loss: huber  # Squared, the 100 points of a landing or a crash drown all other errors.
