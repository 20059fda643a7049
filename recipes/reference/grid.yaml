# The runs behind results.jsonl: each preset on its scenario, and a fixed player to beat.
# Presets were tuned on seeds from 100 up.
eval_episodes: 120
checkpoint_every: 0
compile: true

grid:
  seed: [0, 1, 2]
  run:
    # With three agents, navigation, balance and sampling are the tasks of TorchRL's paper.
    - {recipe: mappo, env: navigation, env_kwargs: {n_agents: 3}, total_frames: 1_500_000}
    - {recipe: mappo, env: navigation}
    - {recipe: ippo, env: navigation}
    - {recipe: mappo, env: balance}
    - {recipe: ippo, env: balance}
    - {recipe: mappo, env: sampling, eval_every: 300_000}
    - {recipe: ippo, env: sampling, eval_every: 300_000}
    - {recipe: mappo, env: give_way}
    - {recipe: ippo, env: give_way}
    - {recipe: mappo, env: multi_give_way}
    - {recipe: ippo, env: multi_give_way}
    - {recipe: mappo, env: reverse_transport}
    - {recipe: ippo, env: reverse_transport}
    - {recipe: mappo, env: ball_trajectory}
    - {recipe: ippo, env: ball_trajectory}
    - {recipe: mappo, env: buzz_wire}
    - {recipe: ippo, env: buzz_wire}
    - {recipe: mappo, env: wheel}
    - {recipe: ippo, env: wheel}
    - {recipe: mappo, env: simple_spread}
    - {recipe: ippo, env: simple_spread}
    - {recipe: mappo, env: flocking}
    - {recipe: ippo, env: flocking}
    - {recipe: mappo, env: wind_flocking}
    - {recipe: ippo, env: wind_flocking}

    - {recipe: maddpg, env: navigation}
    - {recipe: masac, env: navigation}
    - {recipe: qmix, env: navigation}
    - {recipe: maddpg, env: balance}
    - {recipe: masac, env: balance}
    - {recipe: qmix, env: balance}
    - {recipe: maddpg, env: sampling, eval_every: 48_000}
    - {recipe: masac, env: sampling, eval_every: 48_000}
    - {recipe: qmix, env: sampling, eval_every: 48_000}

    # The heuristic of navigation needs cvxpy, and the other scenarios have none.
    - &fixed
      recipe: mappo
      env: navigation
      label: random
      played_by: vmas.simulator.heuristic_policy:RandomPolicy
      preset: false
      num_envs: 120
      frames_per_batch: 120
      total_frames: 120
      eval_every: 0
    - {<<: *fixed, env_kwargs: {n_agents: 3}}
    - {<<: *fixed, env: balance, label: heuristic, played_by: "vmas.scenarios.balance:HeuristicPolicy"}
    - {<<: *fixed, env: sampling}
    - {<<: *fixed, env: give_way}
    - {<<: *fixed, env: multi_give_way}
    - {<<: *fixed, env: reverse_transport}
    - {<<: *fixed, env: ball_trajectory}
    - {<<: *fixed, env: buzz_wire}
    - {<<: *fixed, env: wheel, label: heuristic, played_by: "vmas.scenarios.wheel:HeuristicPolicy"}
    - {<<: *fixed, env: simple_spread}
    - {<<: *fixed, env: flocking, label: heuristic, played_by: "vmas.scenarios.flocking:HeuristicPolicy"}
    - {<<: *fixed, env: wind_flocking}
