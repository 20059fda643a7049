format: 2
recipe: ppo
space:
  lr:
    loguniform: [0.0001, 0.01]
searcher: hyperopt
trials: 3
metric: eval/return
minimize: false
asha: false
seed: 0
settings:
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
known: [behavior_version, stop_at_return, label, loggers, allow_unused, curriculum, atari, critic_lr, curiosity, curiosity_weight, curiosity_lr, memory, memory_size, sequence_length]
