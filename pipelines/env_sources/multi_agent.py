"""Environments for the multi-agent recipes."""

from collections.abc import Callable
from typing import Any

import torch
from torchrl.envs import EnvBase

from truestep.components.envs.any_env import spaces_of
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.spaces import Spaces
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.env_sources.source import EnvSource
from truestep.pipelines.settings.envs import TeamEnvSettings


def vmas_source(
    config: TeamEnvSettings, scenario: Callable[[], Any] | None = None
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


def team_source(
    config: TeamEnvSettings, env: Callable[..., Any] | None = None
) -> EnvSource[BatchedEnv]:
    """Environments with agent groups, made from `config.env` or by `env`."""
    return vmas_source(config, env)


def groups_of(envs: EnvBase) -> dict[str, Spaces]:
    """The spaces of each agent group, as they are after the environment's transforms."""
    return spaces_of(envs, envs.full_action_spec.keys())
