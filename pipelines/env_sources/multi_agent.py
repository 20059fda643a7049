"""Environments for the multi-agent recipes."""

from collections.abc import Callable
from typing import Any

import torch

from truestep.components.envs.batched import BatchedEnv
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.env_sources.source import EnvSource
from truestep.pipelines.settings.envs import VmasEnvSettings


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


def team_source(
    config: VmasEnvSettings, env: Callable[..., Any] | None = None
) -> EnvSource[BatchedEnv]:
    """Environments with agent groups, made from `config.env` or by `env`."""
    return vmas_source(config, env)
