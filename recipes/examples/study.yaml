# Run it with `truestep grid FILE`, after `truestep copy scenario meet.py`.
# The runs are short, so that all twelve take a few minutes.

# These settings hold for every run.
total_frames: 30_000
max_episode_steps: 25
num_envs: 120
frames_per_batch: 3000
epochs: 5
lr: 3.0e-3
eval_every: 6000

# Every combination of these is a run.
grid:
  recipe: [mappo, ippo]
  task:
    - {env: "meet.py:Meet", env_kwargs: {n_agents: 3}}
    - {env: navigation}
  seed: [0, 1, 2]
