"""From an `env` setting to one Gymnasium environment."""

import copy
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium import wrappers

from truestep.components.errors import SetupError, missing_extra, suggest
from truestep.components.user_code import load_object, split_reference, user_code_failed

Env = gymnasium.Env[Any, Any]

_ATARI_FRAME_STACK = 4


def make_gym_env(
    source: str | Callable[..., Env],
    kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    frame_stack: int | None = None,
) -> Env:
    """One environment, from a Gymnasium id, a `path/to/file.py:Name`, or a factory."""
    kwargs = dict(kwargs or {})
    if isinstance(source, str) and (reference := split_reference(source)):
        source = load_object(*reference)
    if isinstance(source, str):
        env = _make_registered(source, kwargs, max_episode_steps)
    else:
        env = _limited(_call_factory(source, kwargs), max_episode_steps)
    if frame_stack is None and _find_wrapper(env, wrappers.AtariPreprocessing):
        frame_stack = (
            None if _find_wrapper(env, wrappers.FrameStackObservation) else _ATARI_FRAME_STACK
        )
    if frame_stack is not None and frame_stack > 1:
        # The stack keeps what it is given, and some environments refill one array.
        env = wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)
        env = wrappers.FrameStackObservation(env, frame_stack)
    return env


def layers(env: Env) -> list[Env]:
    """The wrappers, outermost first, and then the environment."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _limited(env: Env, max_episode_steps: int | None) -> Env:
    if max_episode_steps is None:
        return env
    limits = [layer for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]
    if not limits:
        return wrappers.TimeLimit(env, max_episode_steps)
    limits[0]._max_episode_steps = max_episode_steps
    return env


def _find_wrapper(env: Env, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))


def _call_factory(factory: Callable[..., Env], kwargs: dict[str, Any]) -> Env:
    name = getattr(factory, "__name__", repr(factory))
    if not callable(factory):
        raise SetupError(
            f"env must be a class or a function that makes a new environment, not {name}"
        )
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise SetupError(f"env_kwargs do not fit {name}: {error}") from None
    try:
        env = factory(**kwargs)
    except Exception as error:
        raise user_code_failed(f"making {name}", error) from error
    if not isinstance(env, gymnasium.Env):
        raise SetupError(
            f"{name} gave a {type(env).__module__}.{type(env).__name__}, but this recipe needs a "
            "gymnasium.Env (VMAS scenarios train with the recipes mappo and ippo)"
        )
    for required in ("observation_space", "action_space"):
        if getattr(env, required, None) is None:
            raise SetupError(f"{name} has no {required}")
    return env


def _make_registered(name: str, kwargs: dict[str, Any], max_episode_steps: int | None) -> Env:
    if name.startswith("ALE/") or "NoFrameskip" in name:
        if not all(map(importlib.util.find_spec, ("ale_py", "cv2"))):
            raise missing_extra(name, "atari")
        ale = importlib.import_module("ale_py").ALEInterface
        ale.setLoggerMode(importlib.import_module("ale_py").LoggerMode.Error)
        if kwargs.get("obs_type") != "ram":
            # The wrapper skips frames itself, so that it can take the maximum over the last two.
            skip = kwargs.pop("frameskip", 4)
            raw = _make(name, {**kwargs, "frameskip": 1}, None)
            env = wrappers.AtariPreprocessing(raw, frame_skip=skip)
            return env if max_episode_steps is None else wrappers.TimeLimit(env, max_episode_steps)
    return _make(name, kwargs, max_episode_steps)


def _mujoco_warning(message: str) -> None:
    """MuJoCo would print each warning for each copy, and write a log in the working directory."""
    if "is deprecated" not in message:  # Said of Gymnasium's own models.
        warnings.warn(f"MuJoCo: {message}", stacklevel=1)


def _make(name: str, kwargs: dict[str, Any], max_episode_steps: int | None) -> Env:
    options: dict[str, Any] = {"max_episode_steps": max_episode_steps, **kwargs}
    spec = gymnasium.registry.get(name)
    family = "" if spec is None else str(spec.entry_point)
    try:
        if "gymnasium.envs.mujoco" in family:
            importlib.import_module("mujoco").set_mju_user_warning(_mujoco_warning)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(is out of date|latest versioned|Swig)")
            return gymnasium.make(name, disable_env_checker=True, **options)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        for extra in ("mujoco", "box2d"):
            if f"gymnasium.envs.{extra}" in family:
                raise missing_extra(name, extra) from error
        raise SetupError(f"env {name!r} cannot be made: {error}") from error
    except gymnasium.error.DeprecatedEnv as error:
        raise SetupError(f"env {name!r}: {error}") from None
    except gymnasium.error.Error as error:
        hint = suggest(name, gymnasium.registry) or f": {error}"
        raise SetupError(f"env {name!r} is not a Gymnasium environment{hint}") from None
    except TypeError as error:
        cause = str(error).partition(" was raised from")[0]
        raise SetupError(f"env_kwargs {kwargs} do not fit {name}: {cause}") from error
    except Exception as error:
        raise user_code_failed(f"making {name} with env_kwargs {kwargs}", error) from error
