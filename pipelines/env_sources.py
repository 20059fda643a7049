"""From settings to a function that makes batches of environments."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torchrl.envs import EnvBase

from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.gym_envs import GymEnvs
from truestep.components.envs.gym_factory import Env, make_gym_env
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.settings.envs import GymnasiumEnvSettings, VmasEnvSettings

# Lower bounds: a wrapped CartPole, and a Python process that has imported Gymnasium.
_BYTES_PER_ENV, _BYTES_PER_WORKER = 5_000, 40_000_000

Envs = TypeVar("Envs", bound=EnvBase, covariant=True)

evaluating = ContextVar("evaluating", default=False)
"""Set while a source makes environments for evaluation."""


class EnvSource(Protocol[Envs]):
    """Makes any TorchRL environment, for training and again for evaluation.

    It is a function that gives a batch of `len(members)` environments on `device`, with their
    transforms. With `render`, they must be able to draw themselves.
    """

    def __call__(
        self, members: range, seed: int, device: torch.device, render: bool = False
    ) -> Envs:
        """The environments with the indices `members`, of a batch that may span several ranks."""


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


def vmas_source(
    config: VmasEnvSettings, scenario: Callable[[], Any] | None = None
) -> EnvSource[BatchedEnv]:
    """Worlds of the scenario `config.env`, or of the class `scenario`."""

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> BatchedEnv:
        from truestep.components.envs.vmas_envs import VmasWorlds

        require_memory(len(members) * 200, f"num_envs: {len(members):,} worlds")
        return VmasWorlds(
            scenario or config.env,
            len(members),
            seed=seed + members.start,
            device=device,
            max_episode_steps=config.max_episode_steps,
            continuous_actions=config.continuous_actions,
            multidiscrete_actions=config.multidiscrete_actions,
            scenario_kwargs=config.env_kwargs,
            compile=config.compile,
            spare_starts=config.behavior_version > 1,
        )

    return make
