# Tasks that need no help with exploring.
compile: true
eval_episodes: 0
checkpoint_every: 0
grid:
  task:
    - {recipe: ppo, env: CartPole-v1}
    - recipe: mappo
      env: balance
      total_frames: 180_000
      epochs: 10
      preset: false
      frames_per_batch: 6000
      activation: tanh
      gamma: 0.99
  method:
    - {label: No curiosity}
    - {label: E3B, curiosity: e3b}
    - {label: ICM, curiosity: icm}
    - {label: Inverse dynamics alone, inverse_dynamics_weight: 0.1}
  seed: [0, 1, 2, 3, 4]
