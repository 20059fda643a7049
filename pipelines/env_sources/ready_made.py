"""Environments that the user's function makes in another form than one Gymnasium environment."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, StepCounter, TransformedEnv, VmasWrapper

from truestep.components import torchrl_internals
from truestep.components.envs.any_env import time_limit_of
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.gymnasium.factory import call_factory, keeps_statistics
from truestep.components.envs.torchrl.envs import TorchRLEnvs
from truestep.components.envs.torchrl.layout import TIME_LIMIT_KEY
from truestep.components.envs.torchrl.transforms import in_this_process
from truestep.components.errors import SetupError
from truestep.components.user_code import load_object, signature_of, split_reference
from truestep.pipelines.capacity import require_memory
from truestep.pipelines.context import evaluating, resuming
from truestep.pipelines.settings import usage
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import VMAS_LIMIT, EnvSettings, Limit

Factory = str | Callable[..., Any]
"""A function or a class, or its `file.py:Name`."""

# Lower bounds: a wrapped CartPole, and a Python process that has imported Gymnasium.
_BYTES_PER_ENV, _BYTES_PER_WORKER = 5_000, 40_000_000
_MOST_COPIES = 100_000

_IN_USE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def takes(factory: Factory, name: str) -> bool:
    """Whether the factory has a parameter of this name."""
    function = _loaded(factory)
    return callable(function) and name in signature_of(function).parameters


def takes_num_envs(factory: Factory) -> bool:
    """Whether the factory makes a whole batch, of a size that it is told."""
    return takes(factory, "num_envs")


def can_be_told_to_render(factory: Factory) -> bool:
    function = _loaded(factory)
    if not callable(function):  # A Gymnasium id.
        return True
    parameters = signature_of(function).parameters.values()
    return any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters)


def _loaded(factory: Factory) -> Any:
    reference = split_reference(factory) if isinstance(factory, str) else None
    return factory if reference is None else load_object(*reference)


def name_of(factory: Factory) -> str:
    return str(getattr(factory, "__name__", factory))


def arguments(
    config: RunSettings, factory: Factory, count: int, device: torch.device, render: bool
) -> dict[str, Any]:
    """The `env_kwargs`, and what the run knows of the factory's other parameters."""
    if "num_envs" in config.env_kwargs:
        raise SetupError("env_kwargs.num_envs: use the setting num_envs, which is passed on")
    kwargs = dict(config.env_kwargs)
    if takes_num_envs(factory):
        kwargs["num_envs"] = count
        if takes(factory, "device"):
            kwargs.setdefault("device", device)
    if render and can_be_told_to_render(factory):
        kwargs["render_mode"] = "rgb_array"
    return kwargs


def make_one(factory: Factory, kwargs: Mapping[str, Any]) -> Any:
    return call_factory(_loaded(factory), kwargs)


def require_size(size: int, count: int, name: str) -> None:
    """Evaluation takes a batch of any size."""
    if size != count and not evaluating.get():
        raise SetupError(
            f"{name} makes {size} environments, but {count} are needed here. Set num_envs to "
            "match, or give it a num_envs argument."
        )


def torchrl_envs(
    config: EnvSettings,
    factory: Factory,
    members: range,
    seed: int,
    device: torch.device,
    render: bool = False,
    first: EnvBase | None = None,
    *,
    workers: bool = False,
    **options: Any,
) -> BatchedEnv:
    """The TorchRL environments that `factory` makes, one at a time or as a batch.

    Args:
        first: What the factory has made already, in finding out its kind.
        workers: Whether each copy runs in a process of its own.
        options: For `TorchRLEnvs`.
    """
    kwargs, name = arguments(config, factory, len(members), device, render), name_of(factory)
    seed += members.start
    make = partial(_limited, factory, kwargs, config.max_episode_steps)
    envs = [make() if first is None else _with_limit(first, config.max_episode_steps)]
    try:
        if envs[0].batch_size:
            require_size(envs[0].batch_size.numel(), len(members), name)
            envs = [in_this_process(envs[0]) if evaluating.get() else envs[0]]
        elif workers and not evaluating.get():
            envs.pop().close(raise_if_closed=False)
            envs.append(ParallelEnv(len(members), make, mp_start_method="spawn"))
        else:
            require_few_copies(len(members), workers)
            envs.extend(make() for _ in range(1, len(members)))
        for index, env in enumerate(envs):
            require_unused(env.base_env if isinstance(env, TransformedEnv) else env, name)
            env.set_seed(seed + index)
        refuse_running_statistics(any(map(_keeps_statistics, envs[:1])))
        batch = TorchRLEnvs(
            envs, device=device, name=name, keep_large_floats=normalizes(config), **options
        )
    except BaseException:
        for env in envs:
            env.close(raise_if_closed=False)
        raise
    return batch


def _limited(factory: Factory, kwargs: Mapping[str, Any], limit: Limit) -> EnvBase:
    env = make_one(factory, kwargs)
    if not isinstance(env, EnvBase):
        raise SetupError(f"{name_of(factory)} must make a TorchRL environment, but gave {env!r}")
    return _with_limit(env, limit)


def _with_limit(env: EnvBase, limit: Limit) -> EnvBase:
    if limit == "auto":
        base = env.base_env if isinstance(env, TransformedEnv) else env
        limit = VMAS_LIMIT if isinstance(base, VmasWrapper) and not time_limit_of(env) else None
    if limit is None:
        return env
    # Under a key of its own, so that it can go with a counter that the environment has.
    return env.append_transform(StepCounter(limit, step_count_key=TIME_LIMIT_KEY))


def _keeps_statistics(env: EnvBase) -> bool:
    base = env.base_env if isinstance(env, TransformedEnv) else env
    return isinstance(base, GymWrapper) and keeps_statistics(torchrl_internals.wrapped_by(base))


def refuse_running_statistics(has_them: bool) -> None:
    if has_them and not (evaluating.get() or resuming.get()):
        raise SetupError(
            "the environment is wrapped in NormalizeObservation, whose statistics evaluation and "
            "the exported policy would lack. Take it off, and set normalize_observations: true."
        )


def normalizes(config: RunSettings) -> bool:
    """Whether networks will take the mean off the observations."""
    with usage.recording_reads():  # The networks are what uses the setting.
        return bool(getattr(config, "normalize_observations", False))


def require_few_copies(count: int, workers: bool) -> None:
    """For environments that are made and stepped one by one."""
    if count > _MOST_COPIES:
        raise SetupError(
            f"num_envs: at most {_MOST_COPIES:,} copies are stepped one by one, but got {count:,}"
        )
    each = _BYTES_PER_WORKER if workers else _BYTES_PER_ENV
    require_memory(count * each, f"num_envs: {count:,} environments")


def require_unused(env: Any, name: str) -> None:
    if id(env) in _IN_USE:
        raise SetupError(
            f"env: {name} returned an environment that it has given before, but must make a new "
            "one at each call, since evaluation needs its own"
        )
    _IN_USE[id(env)] = env
