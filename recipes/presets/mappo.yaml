# By scenario name.
simple_spread:
  max_episode_steps: 25  # As in the multi-agent particle environments that it comes from.
  gamma: 0.9
  activation: relu
