# By env name. Small networks and fast targets, since the task is easy.
Pendulum-v1:
  total_frames: 20_000
  hidden_sizes: [64, 64]
  minibatch_size: 128
  gamma: 0.98
  lr: 2.0e-3
  tau: 0.02
  updates_per_frame: 0.5
