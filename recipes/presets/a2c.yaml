# By env name. `NAME/*` covers a namespace.
# The network and the rollout of five steps follow Mnih et al. (2015, 2016).
ALE/*:
  total_frames: 10_000_000
  frames_per_batch: 40
  hidden_sizes: [512]
  activation: relu
  entropy_coeff: 0.01
  eval_episodes: 4
