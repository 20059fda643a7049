"""Environments for the single-agent recipes."""

from collections.abc import Callable
from functools import partial

import torch

from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.gym_envs import GymEnvs
from truestep.components.envs.gym_factory import Env, make_gym_env
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.env_sources.source import EnvSource, evaluating
from truestep.pipelines.settings.envs import GymnasiumEnvSettings

# Lower bounds: a wrapped CartPole, and a Python process that has imported Gymnasium.
_BYTES_PER_ENV, _BYTES_PER_WORKER = 5_000, 40_000_000


def gymnasium_source(
    config: GymnasiumEnvSettings, factory: Callable[..., Env] | None = None
) -> EnvSource[BatchedEnv]:
    """Environments made from `config.env`, or by `factory(**config.env_kwargs)`."""

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> BatchedEnv:
        each = _BYTES_PER_WORKER if config.env_workers else _BYTES_PER_ENV
        require_memory(len(members) * each, f"num_envs: {len(members):,} environments")
        kwargs = config.env_kwargs | ({"render_mode": "rgb_array"} if render else {})
        source = factory or config.env
        atari, is_first_release = config.atari, config.behavior_version == 1
        if atari is not None and evaluating.get():  # Returns are those of whole games.
            atari = {k: v for k, v in atari.items() if k != "terminal_on_life_loss"}
        make_env = partial(
            make_gym_env,
            source,
            kwargs,
            config.max_episode_steps,
            config.frame_stack,
            atari=atari,
            one_hot_stacks=not is_first_release,
            atari_by_name=is_first_release,
        )
        return GymEnvs(
            make_env,
            len(members),
            seed=seed,
            first_index=members.start,
            device=device,
            name=getattr(source, "__name__", str(source)),
            workers=config.env_workers,
            action_masks=config.action_masks,
            replay_episodes=config.replay_episodes,
        )

    return make
