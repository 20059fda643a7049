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
