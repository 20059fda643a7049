# By env name. `NAME/*` covers a namespace.
Pendulum-v1:
  total_frames: 200_000
  num_envs: 16
  frames_per_batch: 3200
  gamma: 0.97
  lr: {kind: linear, start: 1.0e-3, end: 0}
Taxi-v4:
  total_frames: 300_000
  num_envs: 16
  frames_per_batch: 2048
  epochs: 4
  lr: 3.0e-3
  entropy_coeff: 0.01

# From here on, discounts, lambdas and entropy weights start from those of RL Baselines3 Zoo, but
# Hopper keeps the defaults.
# Minibatches are larger and rates higher than there, which takes less time.
Acrobot-v1:
  total_frames: 500_000
  num_envs: 16
  frames_per_batch: 2048
  epochs: 4
  gae_lambda: 0.94
  lr: {kind: linear, start: 2.0e-3, end: 0}
LunarLander-v3:
  total_frames: 1_000_000
  num_envs: 16
  frames_per_batch: 8000
  minibatch_size: 250
  epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  entropy_coeff: 0.01
  lr: {kind: linear, start: 1.5e-3, end: 0}
HalfCheetah-v5:
  total_frames: 1_000_000
  num_envs: 8
  frames_per_batch: 2000
  minibatch_size: 250
  hidden_sizes: [128, 128]
  activation: relu
  initial_std: 0.2
  gamma: 0.98
  gae_lambda: 0.92
  clip_epsilon: 0.1
  lr: {kind: linear, start: 3.0e-4, end: 0}
Hopper-v5:
  total_frames: 1_000_000
  num_envs: 8
  frames_per_batch: 2000
  minibatch_size: 250
  initial_std: 1.0
  lr: {kind: linear, start: 5.0e-4, end: 0}
