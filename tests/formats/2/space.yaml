lr: {loguniform: [1.0e-4, 1.0e-2]}
hidden_sizes: [8]
num_envs: 2
frames_per_batch: 32
minibatch_size: 16
epochs: 100
total_frames: 640
eval_episodes: 1
eval_every: 320
checkpoint_every: 160
max_episode_steps: 20
keep_checkpoints: 2
