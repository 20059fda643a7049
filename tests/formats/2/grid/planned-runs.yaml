format: 2
directory: /project
runs:
- name: seed-0
  recipe: ppo
  settings:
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
    seed: 0
- name: seed-1
  recipe: ppo
  settings:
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
    seed: 1
- name: seed-2
  recipe: ppo
  settings:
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
    seed: 2
