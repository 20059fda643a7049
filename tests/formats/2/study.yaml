hidden_sizes: [8]
num_envs: 2
frames_per_batch: 32
minibatch_size: 16
epochs: 100
total_frames: 320
eval_episodes: 1
eval_every: 160
checkpoint_every: 64
max_episode_steps: 20
keep_checkpoints: 2
recipe: ppo
grid:
  seed: [0, 1, 2]
