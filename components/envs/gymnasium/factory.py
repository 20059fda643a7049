"""From an `env` setting to one Gymnasium environment."""

import copy
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces, wrappers

from truestep.components.envs.gymnasium.atari import check_options, preprocess, shows_raw_screen
from truestep.components.envs.spaces import readable_part, stacked_space, unreadable_entries
from truestep.components.errors import SetupError, missing_extra, suggest
from truestep.components.user_code import (
    load_object,
    refuse_general_library,
    signature_of,
    split_reference,
    user_code_failed,
)

Env = gymnasium.Env[Any, Any]

_ATARI_FRAME_STACK = 4


def make_gym_env(
    source: str | Callable[..., Env],
    kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    frame_stack: int | None = None,
    *,
    atari: Mapping[str, Any] | None = None,
    one_hot_stacks: bool = True,
    atari_by_name: bool = False,
) -> Env:
    """One environment, from a Gymnasium id, a `path/to/file.py:Name`, or a factory.

    Args:
        atari: Options of Gymnasium's `AtariPreprocessing`, which every id of an Atari game gets.
            A game from a factory gets it only if this is given. With `terminal_on_life_loss`, a
            lost life ends the episode but not the game.
        one_hot_stacks: False turns stacked MultiDiscrete and MultiBinary observations into plain
            numbers, as runs of format 1 had them.
        atari_by_name: True preprocesses only ids that begin with `ALE/` or contain `NoFrameskip`,
            as runs of format 1 had it.
    """
    kwargs = dict(kwargs or {})
    options = None if atari is None else check_options(atari)
    if isinstance(source, str) and (reference := split_reference(source)):
        source = load_object(*reference)
    if isinstance(source, str):
        env = _make_registered(source, kwargs, max_episode_steps)
        by_default = _has_atari_name(source) or not atari_by_name
    else:
        env = _limited(_checked(call_factory(source, kwargs), source), max_episode_steps)
        by_default = False

    if shows_raw_screen(env) and (by_default or options is not None):
        env = preprocess(env, _with_frame_skip(options or {}, kwargs), max_episode_steps)
    elif options is not None:
        env.close()
        raise SetupError(
            f"atari is for an Atari game that shows its screen and has no wrappers of its own, "
            f"which {getattr(source, '__name__', source)} is not"
        )

    if unreadable_entries(env.observation_space):
        env = _OnlyReadable(env)

    if frame_stack is None and _find_wrapper(env, wrappers.AtariPreprocessing):
        frame_stack = (
            None if _find_wrapper(env, wrappers.FrameStackObservation) else _ATARI_FRAME_STACK
        )
    if frame_stack is not None and frame_stack > 1:
        single = env.observation_space
        env = wrappers.FrameStackObservation(_CopyObservation(env), frame_stack)
        if one_hot_stacks:
            env.observation_space = stacked_space(single, frame_stack)
    return env


class _OnlyReadable(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Leaves out the entries that no network can read, such as MiniGrid's mission."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.observation_space = readable_part(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return _entries_in(self.observation_space, observation)


def _entries_in(space: Space[Any], value: Any) -> Any:
    if not (isinstance(space, spaces.Dict) and isinstance(value, Mapping)):
        return value
    return {name: _entries_in(part, value[name]) for name, part in space.items() if name in value}


def entries_left_out(env: Env) -> list[str]:
    """Those of the observation that `make_gym_env` has taken away."""
    filters = [layer for layer in layers(env) if isinstance(layer, _OnlyReadable)]
    return [name for layer in filters for name in unreadable_entries(layer.env.observation_space)]


class _CopyObservation(gymnasium.ObservationWrapper[Any, Any, Any]):
    """A stack of frames keeps what it is given, and some environments refill one array."""

    def observation(self, observation: Any) -> Any:
        return copy.deepcopy(observation)


def _with_frame_skip(options: Mapping[str, Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The game's own `frameskip` is the preprocessing's to apply."""
    if "frameskip" not in kwargs:
        return options
    if options.get("frame_skip", kwargs["frameskip"]) != kwargs["frameskip"]:
        raise SetupError("env_kwargs.frameskip and atari.frame_skip differ; give only one of them")
    return check_options({**options, "frame_skip": kwargs["frameskip"]})


def layers(env: Any) -> list[Any]:
    """The wrappers, outermost first, and then the environment."""
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return [env, *layers(env.env)] if is_wrapper else [env]


def keeps_statistics(env: Any) -> bool:
    """Whether it normalises observations by statistics, which no policy could take along."""
    normalizers = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
    is_sync = isinstance(env.unwrapped, gymnasium.vector.SyncVectorEnv)
    members = [y for x in (env.unwrapped.envs[:1] if is_sync else []) for y in layers(x)]
    return any(isinstance(x, normalizers) and x.update_running_mean for x in layers(env) + members)


def is_gymnasiums(env: Env) -> bool:
    """Whether the simulator is one that comes with Gymnasium."""
    return type(env.unwrapped).__module__.startswith("gymnasium.envs.")


def has_simple_wrappers(env: Env) -> bool:
    """Whether no wrapper draws random numbers or carries state from one episode into the next."""
    simple = (
        *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
        *(wrappers.FrameStackObservation, _CopyObservation, _OnlyReadable),
    )
    return all(type(layer) in simple for layer in layers(env)[:-1])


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


def call_factory(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    name = getattr(factory, "__name__", repr(factory))
    is_env_already = hasattr(factory, "step") and not isinstance(factory, type)
    if not callable(factory) or is_env_already:
        given = f"a {type(factory).__name__} that is made already" if is_env_already else name
        raise SetupError(
            f"env must be a class or a function that makes a new environment, not {given:.80}"
        )
    try:
        signature_of(factory).bind(**kwargs)
    except TypeError as error:
        raise SetupError(f"env_kwargs do not fit {name}: {error}") from None
    try:
        with _seeding_new_envs():
            return factory(**kwargs)
    except Exception as error:
        raise user_code_failed(f"making {name}", error) from error


@contextmanager
def _seeding_new_envs() -> Iterator[None]:
    """A Gymnasium env that draws inside this block is seeded from NumPy's global generator.

    A factory may play its env before anyone can seed it, as TorchRL's `init_stats` does. A profile
    function sees only this thread, so Gymnasium itself stays as it is.
    """
    first_draws = {gymnasium.Env.reset.__code__, vars(gymnasium.Env)["np_random"].fget.__code__}

    def seed(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in first_draws:
            env = frame.f_locals["self"]
            if env._np_random is None and frame.f_locals.get("seed") is None:
                env.np_random = np.random.default_rng(np.random.randint(2**31))

    if sys.getprofile() is not None:  # A profiler's could not be put back.
        yield
        return
    sys.setprofile(seed)
    try:
        yield
    finally:
        sys.setprofile(None)


class NotOneGymEnv(SetupError):
    """A factory made something else, which is `made`."""

    def __init__(self, message: str, made: Any = None) -> None:
        super().__init__(message)
        self.made = made


def _checked(env: Any, factory: Callable[..., Any]) -> Env:
    name = getattr(factory, "__name__", repr(factory))
    if not isinstance(env, gymnasium.Env):
        raise NotOneGymEnv(
            f"{name} gave a {type(env).__module__}.{type(env).__name__}, but this recipe needs a "
            "gymnasium.Env, a VectorEnv or a TorchRL environment (VMAS scenarios and PettingZoo's "
            "environments train with recipes such as mappo)",
            env,
        )
    for required in ("observation_space", "action_space"):
        if getattr(env, required, None) is None:
            raise SetupError(f"{name} has no {required}")
    return env


def _has_atari_name(name: str) -> bool:
    return name.startswith("ALE/") or "NoFrameskip" in name


def _make_registered(name: str, kwargs: dict[str, Any], max_episode_steps: int | None) -> Env:
    refuse_general_library(name, name.rpartition(":")[0])  # Gymnasium would import it.
    # The name only tells that the games must be registered, which importing their package does.
    if _has_atari_name(name) or name.startswith("ale_py:"):
        if importlib.util.find_spec("ale_py") is None:
            raise missing_extra(name, "atari")
        ale_py = importlib.import_module("ale_py")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if name.startswith(("MiniGrid-", "BabyAI-")) and name not in gymnasium.registry:
        if importlib.util.find_spec("minigrid") is None:
            raise SetupError(f"{name} needs MiniGrid: run pip install minigrid")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        importlib.import_module("minigrid")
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
        with warnings.catch_warnings(), ExitStack() as while_making:
            if "gymnasium.envs.mujoco" in family:
                mujoco = importlib.import_module("mujoco")
                while_making.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
                mujoco.set_mju_user_warning(_mujoco_warning)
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
