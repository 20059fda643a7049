# E3B on learnt and on random features, in a lake with and without noise in the observation.
recipe: ppo
compile: true
eval_episodes: 0
checkpoint_every: 0
epochs: 4
total_frames: 160_000
num_envs: 16
frames_per_batch: 2048
minibatch_size: 256
entropy_coeff: 0.01
grid:
  env: [benchmarks/sparse_tasks.py:EmptyLake, benchmarks/sparse_tasks.py:NoisyLake]
  method:
    - {label: No curiosity}
    - {label: E3B, curiosity: e3b}
    - {label: E3B on random features, curiosity: e3b, curiosity_lr: 0}
  seed: [0, 1, 2, 3, 4]
