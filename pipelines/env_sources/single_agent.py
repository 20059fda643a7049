"""Environments for the single-agent recipes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase

from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.gymnasium.envs import GymEnvs
from truestep.components.envs.gymnasium.factory import NotOneGymEnv, keeps_statistics, make_gym_env
from truestep.components.envs.gymnasium.vector_env import GymVectorEnv
from truestep.components.envs.spaces import unreadable_entries
from truestep.components.errors import SetupError
from truestep.components.notices import notice
from truestep.components.state.shared import seed_own_generators
from truestep.pipelines.context import evaluating
from truestep.pipelines.env_sources import ready_made
from truestep.pipelines.env_sources.ready_made import Factory
from truestep.pipelines.env_sources.source import EnvSource
from truestep.pipelines.settings.envs import GymnasiumEnvSettings


def gymnasium_source(
    config: GymnasiumEnvSettings, factory: Callable[..., Any] | None = None
) -> EnvSource[BatchedEnv]:
    """Environments made from `config.env`, or by `factory(**config.env_kwargs)`.

    That may give a Gymnasium environment, a `VectorEnv`, or a TorchRL environment. If it makes a
    batch, it should have a `num_envs` parameter.
    """
    source = config.env if factory is None else factory

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> BatchedEnv:
        if ready_made.takes_num_envs(source):
            kwargs = ready_made.arguments(config, source, len(members), device, render)
            made = ready_made.make_one(source, kwargs)
            if not isinstance(made, gymnasium.Env):
                return _adopted(config, source, made, members, seed, device, render)
            made.close()
        try:
            return _copies(config, source, members, seed, device, render)
        except NotOneGymEnv as other:  # Only calling a factory shows what it makes.
            if not isinstance(other.made, EnvBase | gymnasium.vector.VectorEnv):
                raise
            made = other.made
        return _adopted(config, source, made, members, seed, device, render)

    return make


def _copies(
    config: GymnasiumEnvSettings,
    source: Factory,
    members: range,
    seed: int,
    device: torch.device,
    render: bool,
) -> GymEnvs:
    ready_made.require_few_copies(len(members), config.env_workers)
    kwargs = dict(config.env_kwargs)
    if render and ready_made.can_be_told_to_render(source):
        kwargs["render_mode"] = "rgb_array"
    atari, as_in_format_1 = config.atari, config.behavior_version == 1
    if atari is not None and evaluating.get():  # Returns are those of whole games.
        atari = {k: v for k, v in atari.items() if k != "terminal_on_life_loss"}
    make_env = partial(
        make_gym_env,
        source,
        kwargs,
        None if config.max_episode_steps == "auto" else config.max_episode_steps,
        config.frame_stack,
        atari=atari,
        one_hot_stacks=not as_in_format_1,
        atari_by_name=as_in_format_1,
    )
    envs = GymEnvs(
        make_env,
        len(members),
        seed=seed,
        first_index=members.start,
        device=device,
        name=ready_made.name_of(source),
        workers=config.env_workers,
        action_masks=config.action_masks,
        replay_episodes=config.replay_episodes,
        keep_large_floats=ready_made.normalizes(config),
    )
    with ExitStack() as on_refusal:
        on_refusal.callback(envs.close)
        ready_made.refuse_running_statistics(envs.call("keeps_statistics")[0])
        on_refusal.pop_all()
    _report_left_out(envs.call("entries_left_out")[0])
    return envs


def _adopted(
    config: GymnasiumEnvSettings,
    source: Factory,
    made: Any,
    members: range,
    seed: int,
    device: torch.device,
    render: bool,
) -> BatchedEnv:
    """The batch of a factory that has turned out to make `made`."""
    name, masks = ready_made.name_of(source), config.action_masks
    if not isinstance(made, EnvBase | gymnasium.vector.VectorEnv):
        raise SetupError(f"{name} must make a VectorEnv or a TorchRL environment, not {made!r:.60}")
    try:
        _refuse_settings_that_cannot_apply(config, made, name)
        if isinstance(made, EnvBase):
            options: dict[str, Any] = {"workers": config.env_workers, "action_masks": masks}
            envs = ready_made.torchrl_envs(
                config, source, members, seed, device, render, made, **options
            )
            if "" not in envs.groups:
                raise SetupError(f"{name} has agent groups: train it with a recipe such as mappo")
            return envs
        ready_made.require_size(made.num_envs, len(members), name)
        ready_made.require_unused(made.unwrapped, name)
        _report_left_out(unreadable_entries(made.single_observation_space))
        ready_made.refuse_running_statistics(keeps_statistics(made))
        seed += members.start
        seed_own_generators(made, seed)
        return GymVectorEnv(
            made,
            seed=seed,
            device=device,
            name=name,
            action_masks=masks,
            keep_large_floats=ready_made.normalizes(config),
        )
    except SetupError:
        made.close(**({"raise_if_closed": False} if isinstance(made, EnvBase) else {}))
        raise


def _refuse_settings_that_cannot_apply(config: GymnasiumEnvSettings, made: Any, name: str) -> None:
    is_vector = not isinstance(made, EnvBase)
    asked = {
        "frame_stack": (config.frame_stack or 1) > 1,
        "atari": config.atari is not None,
        "replay_episodes": bool(config.replay_episodes),
        "env_workers": config.env_workers and (is_vector or bool(made.batch_size)),
        "max_episode_steps": is_vector and isinstance(config.max_episode_steps, int),
    }
    refused = [setting for setting, is_set in asked.items() if is_set]
    if refused:
        raise SetupError(
            f"{refused[0]} cannot be applied to the {type(made).__name__} that {name} makes. "
            "Leave it out, and do the same with a wrapper or a transform."
        )


def _report_left_out(entries: list[str]) -> None:
    if entries and not evaluating.get():
        listed = ", ".join(f"observation{entry}" for entry in entries)
        notice(f"Left out, since networks read only arrays: {listed}.")
