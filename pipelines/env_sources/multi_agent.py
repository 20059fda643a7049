"""Environments for the multi-agent recipes, and the groups that a function plays in them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from gymnasium.spaces import Box
from torchrl.envs import EnvBase

from truestep.components.compile.effort import effort_for
from truestep.components.envs.agent_groups import Members
from truestep.components.envs.any_env import spaces_of
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.pettingzoo.envs import PettingZooEnvs
from truestep.components.envs.spaces import Spaces
from truestep.components.envs.specs import space_from_spec
from truestep.components.envs.stacked_frames import StackedFrames
from truestep.components.envs.team_kinds import EnvKind, kind_of_env
from truestep.components.errors import SetupError
from truestep.components.policies.fixed import FixedPolicy
from truestep.components.user_code import load_reference
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.context import evaluating, resuming
from truestep.pipelines.env_sources import ready_made
from truestep.pipelines.env_sources.ready_made import torchrl_envs
from truestep.pipelines.env_sources.source import EnvSource
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import VMAS_LIMIT, TeamEnvSettings
from truestep.pipelines.settings.groups import GroupSettings, is_function

_BYTES_PER_WORLD = 200  # A lower bound.


def team_source(config: TeamEnvSettings, env: Callable[..., Any] | None = None) -> EnvSource[Any]:
    """Environments with agent groups, made from `config.env` or by `env`.

    Either may give a VMAS scenario, a PettingZoo parallel environment, a TorchRL environment, or a
    Gymnasium environment with Tuple spaces.
    """
    # Chosen at the first call, so that importing the user's code draws from the envs' stream.
    source = cache(lambda: _source_of_kind(config, env))

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> Any:
        return source()(members, seed, device, render)

    return make


def _source_of_kind(config: TeamEnvSettings, env: Callable[..., Any] | None) -> EnvSource[Any]:
    kind = kind_of_env(env or config.env, config.env_kwargs)
    if kind is EnvKind.VMAS:
        return vmas_source(config, env)
    if kind is EnvKind.TORCHRL:
        return _torchrl_source(config, env or load_reference(config.env))
    return _pettingzoo_source(config, env or config.env, replays=kind is EnvKind.FARAMA)


def vmas_source(
    config: TeamEnvSettings, scenario: Callable[[], Any] | None = None
) -> EnvSource[BatchedEnv]:
    """Worlds of the scenario `config.env`, or of the class `scenario`."""
    compiles = bool(effort_for(config.compile))  # Here, since a worker's process has no run.

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> BatchedEnv:
        from truestep.components.compile.vmas.worlds import VmasWorlds
        from truestep.components.envs.checks.before_training import refuse_faulty_scenario

        require_memory(len(members) * _BYTES_PER_WORLD, f"num_envs: {len(members):,} worlds")
        if not (evaluating.get() or resuming.get()) and config.check_scenario:
            refuse_faulty_scenario(
                scenario or config.env, config.env_kwargs, config.continuous_actions
            )
        limit = config.max_episode_steps
        worlds = VmasWorlds(
            scenario or config.env,
            len(members),
            seed=seed + members.start,
            device=device,
            max_episode_steps=VMAS_LIMIT if limit == "auto" else limit,
            continuous_actions=config.continuous_actions,
            multidiscrete_actions=config.multidiscrete_actions,
            scenario_kwargs=config.env_kwargs,
            # Evaluation makes new worlds each time, and ends before tracing them would pay.
            compile=compiles and not evaluating.get(),
            variable_attributes=config.curriculum if compiles else (),
            spare_starts=True,
            state=config.scenario_state and config.env_state,
            members=_members(config),
        )
        return _stacked(worlds, config.frame_stack)

    return make


def _pettingzoo_source(
    config: TeamEnvSettings, env: str | Callable[..., Any], replays: bool
) -> EnvSource[BatchedEnv]:
    def make(members: range, seed: int, device: torch.device, render: bool = False) -> BatchedEnv:
        ready_made.require_few_copies(len(members), config.env_workers)
        limit = config.max_episode_steps
        envs = PettingZooEnvs(
            env,
            len(members),
            seed=seed,
            first_index=members.start,
            device=device,
            env_kwargs=config.env_kwargs | ({"render_mode": "rgb_array"} if render else {}),
            max_episode_steps=None if limit == "auto" else limit,
            keep_large_floats=ready_made.normalizes(config),
            action_masks=config.action_masks,
            state=config.env_state,
            members=_members(config),
            workers=config.env_workers,
            replay_episodes=replays if config.replay_episodes is None else config.replay_episodes,
        )
        return _stacked(envs, config.frame_stack)

    return make


def _torchrl_source(config: TeamEnvSettings, factory: Callable[..., Any]) -> EnvSource[BatchedEnv]:
    if (config.frame_stack or 1) > 1:
        raise SetupError("frame_stack: give a TorchRL environment the transform CatFrames instead")
    if _members(config):
        raise SetupError("members: a TorchRL environment has its own groups; give it a group_map")

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> BatchedEnv:
        options = {"workers": config.env_workers, "action_masks": config.action_masks}
        options["state"] = config.env_state and config.unread_entries == "refuse"
        return torchrl_envs(config, factory, members, seed, device, render, None, **options)

    return make


def _members(config: TeamEnvSettings) -> Members:
    return config.chosen_members if isinstance(config, GroupSettings) else {}


def _stacked(envs: BatchedEnv, frames: int | None) -> BatchedEnv:
    return StackedFrames(envs, frames) if frames is not None and frames > 1 else envs


def groups_of(envs: EnvBase) -> dict[str, Spaces]:
    """The spaces of each agent group, as they are after the environment's transforms."""
    groups = spaces_of(envs, envs.full_action_spec.keys())
    if not groups or "" in groups:
        raise SetupError(
            'the environment has no agent group, which is an entry with an "observation" and an '
            f'"action" of shape [agents, ...]. Its actions are {envs.action_keys}'
        )
    seen = envs.full_observation_spec_unbatched
    for name in groups:
        if "mask" in seen[name] and "active" not in seen[name]:
            raise SetupError(
                f'the group {name!r} has a "mask", but absent agents must be marked by "active", '
                "of shape [agents, 1]. A PettingZoo environment can be given as it is."
            )
    has_state = "state" in seen and "state" not in groups  # A VMAS group may have that name.
    if has_state and all(group.state is None for group in groups.values()):
        state = space_from_spec(seen["state"])
        if not isinstance(state, Box) or len(state.shape) != 1:
            raise SetupError(f'the environment\'s "state" must be a vector, but is {state}')
        return {name: replace(group, state=state) for name, group in groups.items()}
    return groups


def fixed_player(config: RunSettings, spaces: Spaces) -> FixedPolicy | None:
    """The function that a group's `played_by` names, as a policy, or None if it names none."""
    if not isinstance(config, GroupSettings) or config.played_by is None:
        return None
    if not isinstance(config.played_by, str) or not is_function(config.played_by):
        raise SetupError("played_by: for a run or a list, this recipe must call parts.make_player")
    try:
        player = load_reference(config.played_by)
    except SetupError as error:
        raise SetupError(f"played_by: {error}") from error
    stacked = isinstance(config, TeamEnvSettings) and (config.frame_stack or 1) > 1
    return FixedPolicy(player, spaces, stacked)
