# Tasks whose reward a random walk hardly ever finds. Curiosity is at its defaults.
compile: true
eval_episodes: 0
checkpoint_every: 0
epochs: 4
grid:
  task:
    - &lake
      recipe: ppo
      env: benchmarks/sparse_tasks.py:EmptyLake
      total_frames: 160_000
      num_envs: 16
      frames_per_batch: 2048
      minibatch_size: 256
      entropy_coeff: 0.01
    - <<: *lake
      env: minigrid:MiniGrid-DoorKey-8x8-v0
      env_kwargs: {max_steps: 160}  # With the usual 640, plain PPO solved it on seed 0.
    - recipe: mappo
      env: benchmarks/sparse_tasks.py:Detour
      total_frames: 180_000
      frames_per_batch: 6000
      activation: tanh
      gamma: 0.99
  method:
    - {label: No curiosity}
    - {label: E3B, curiosity: e3b}
    - {label: ICM, curiosity: icm}
  seed: [0, 1, 2, 3, 4]
