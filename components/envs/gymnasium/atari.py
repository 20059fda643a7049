"""The usual preprocessing of Atari games."""

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces, wrappers

from truestep.components.errors import SetupError, missing_extra, suggest

Env = gymnasium.Env[Any, Any]

_FLAGS = ("terminal_on_life_loss", "grayscale_obs", "grayscale_newaxis", "scale_obs")
_SMALLEST = {"noop_max": 0, "frame_skip": 1, "screen_size": 1}
_LARGEST = 1000
OPTIONS = (*_SMALLEST, *_FLAGS)

_ADDED_BY_MAKE = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as `AtariPreprocessing` takes them, or a `SetupError`."""
    if not isinstance(options, Mapping):
        raise SetupError(f"atari must be a mapping of options, but is {options!r}")
    checked = dict(options)
    for name, value in options.items():
        if name not in OPTIONS:
            hint = suggest(str(name), OPTIONS) or f"; there are {', '.join(OPTIONS)}"
            raise SetupError(f"atari has no option {name!r}{hint}")
        if name in _FLAGS:
            if not isinstance(value, bool):
                raise SetupError(f"atari.{name} must be true or false, but is {value!r}")
            continue
        numbers = [value]
        if name == "screen_size" and isinstance(value, list | tuple) and len(value) == 2:
            numbers, checked[name] = list(value), tuple(value)
        if not all(type(n) is int and _SMALLEST[name] <= n <= _LARGEST for n in numbers):
            raise SetupError(
                f"atari.{name} must be a whole number from {_SMALLEST[name]} to {_LARGEST}, "
                f"but is {value!r}"
            )
    return checked


def shows_raw_screen(env: Env) -> bool:
    """Whether it is an Atari game whose observation is its screen, with no wrapper of a user's."""
    while isinstance(env, _ADDED_BY_MAKE):
        env = env.env
    ale_py = sys.modules.get("ale_py")  # No game can have been made without it.
    if ale_py is None or not isinstance(env, ale_py.AtariEnv):
        return False
    return isinstance(env.observation_space, spaces.Box) and len(env.observation_space.shape) > 1


def preprocess(env: Env, options: Mapping[str, Any], max_episode_steps: int | None) -> Env:
    """Wrap a game that `shows_raw_screen`. The limit is in the agent's steps, for a whole game."""
    if importlib.util.find_spec("cv2") is None:
        raise missing_extra("Atari's preprocessing", "atari")
    game: Any = env.unwrapped
    options = dict(options)
    if game.get_action_meanings()[0] != "NOOP" or not isinstance(env.action_space, spaces.Discrete):
        if options.get("noop_max"):
            raise SetupError("atari.noop_max must be 0, since this game has no no-op action")
        options["noop_max"] = 0
    if len(game.observation_space.shape) == 2 and not options.get("grayscale_obs", True):
        raise SetupError("atari.grayscale_obs cannot be false with obs_type: grayscale")
    if max_episode_steps is not None and isinstance(env, wrappers.TimeLimit):
        env = env.env  # It would count the emulator's frames.

    # The wrapper skips frames itself, so that it can take the maximum over the last two.
    game._frameskip = 1
    # Its own handling of lives would have each lost life reset the game.
    ends_with_life = options.pop("terminal_on_life_loss", False)
    env = wrappers.AtariPreprocessing(env, **options)
    if max_episode_steps is not None:
        env = wrappers.TimeLimit(env, max_episode_steps)
    return EpisodePerLife(env) if ends_with_life else env


class EpisodePerLife(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A lost life ends the episode, and the next episode goes on with the same game."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._lives = 0
        self._paused_at: tuple[Any, dict[str, Any]] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        paused_at, self._paused_at = self._paused_at, None
        if paused_at is not None and seed is None:
            return paused_at
        observation, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Some games run on for a few frames without lives. Those belong to the last life.
        lost = 0 < info["lives"] < self._lives
        self._lives = info["lives"]
        goes_on = lost and not (terminated or truncated)
        self._paused_at = (observation, info) if goes_on else None
        return observation, reward, terminated or lost, truncated, info
