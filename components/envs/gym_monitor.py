"""The wrapper around each Gymnasium environment: it checks outputs and can save its episode."""

import copy
import math
import os
import signal
import weakref
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence

from truestep.components.envs.gym_factory import Env, layers
from truestep.components.envs.spaces import discrete_leaves, leaves, lookup, mask_size
from truestep.components.errors import EnvError, SetupError

# An episode longer than this is not recorded, so that memory stays flat where episodes never end.
_LONGEST_REPLAY = 100_000

_NUMBERS = (float, int, np.floating, np.integer, np.bool_, Real)

_IN_USE: weakref.WeakValueDictionary[int, Env] = weakref.WeakValueDictionary()


def monitored(make_env: Callable[[], Env], parent_pid: int, **options: Any) -> "Monitor":
    if os.getpid() != parent_pid:
        # A signal to the whole job must leave the workers alive until the parent has saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    env = make_env()
    if id(env.unwrapped) in _IN_USE:
        raise SetupError(
            "env: the factory returned an environment that is already in use, but must make a new "
            "one at each call. If there can be only one, set num_envs=1 and eval_episodes=0."
        )
    try:
        monitor = Monitor(env, **options)
    except BaseException:
        env.close()
        raise
    _IN_USE[id(env.unwrapped)] = env.unwrapped
    return monitor


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks shapes, sums numeric info, finds the action mask, and records the open episode."""

    def __init__(self, env: Env, label: str, action_masks: bool, replay: bool | None) -> None:
        super().__init__(env)
        self._label = label
        self._leaves = [(p, p.shape) for p in leaves(env.observation_space, "observation")]
        self._mask_size = mask_size(env.action_space) if action_masks else 0
        self._masked = False
        self._plain_shape = self._leaves[0][1] if not self._leaves[0][0].path else None
        self._stacked = any(isinstance(x, wrappers.FrameStackObservation) for x in layers(env))
        self._has_state = env.has_wrapper_attr("state_dict")
        own_simulator = type(env.unwrapped).__module__.startswith("gymnasium.envs.")
        self._replays = not self._has_state and (own_simulator if replay is None else replay)
        self._steps = 0
        self._info: dict[str, list[float]] = {}
        self._start: dict[str, Any] = {}
        self._actions: list[Any] | None = None
        self._observation: Any = None

    @property
    def time_limit(self) -> int | None:
        limits = [x for x in layers(self.env) if isinstance(x, wrappers.TimeLimit)]
        return min((limit._max_episode_steps for limit in limits), default=None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self._replays:
            self._start = {"seed": seed, "random": None if seed is not None else self._random()}
            self._actions = []
        try:
            result = self.env.reset(seed=seed)
        except Exception as error:
            raise self._fault(f"reset raised {type(error).__name__}: {error}") from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._fault("reset must return (observation, info), as Gymnasium defines it")
        self._observation = result[0]
        return result[0], self._check(*result, over=False)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        if self._actions is not None:
            self._actions.append(_copied(action))
            if len(self._actions) > _LONGEST_REPLAY:
                self._actions = None
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except Exception as error:
            if "expected 5, got 4" in str(error):
                raise self._fault(
                    "step returned four values, as in the old Gym; Gymnasium needs "
                    "(observation, reward, terminated, truncated, info)"
                ) from None
            raise self._fault(f"step raised {type(error).__name__}: {error}") from error
        if not isinstance(reward, float):
            if np.asarray(reward).size != 1 or np.asarray(reward).dtype.kind not in "biuf":
                raise self._fault(f"the reward must be one number, but is {reward!r}")
            reward = float(np.asarray(reward).item())
        if not math.isfinite(reward):
            raise self._fault(f"the reward is {reward}")
        if not isinstance(info, dict):
            raise self._fault(f"info must be a dict, but is {info!r}")
        if info:
            self._tally("info", info)
        self._observation, mask = observation, {}
        # Most steps give one array of the right shape and no mask, which leaves nothing to check.
        plain = type(observation) is np.ndarray and observation.shape == self._plain_shape
        if not plain or self._masked or "action_mask" in info:
            mask = self._check(observation, info, over=bool(terminated or truncated))
        return observation, reward, bool(terminated), bool(truncated), mask

    def _check(self, observation: Any, info: dict[str, Any], over: bool) -> dict[str, Any]:
        """Check an observation's structure, and return the only info passed on: the mask."""
        for leaf, shape in self._leaves:
            try:
                value = lookup(observation, leaf.path) if leaf.path else observation
                found = value.shape if type(value) is np.ndarray else np.shape(value)
            except (LookupError, TypeError, ValueError):
                raise self._fault(f"{leaf.describe('observation')} is missing or ragged") from None
            if found != shape:
                name = leaf.describe("observation")
                raise self._fault(f"{name} has shape {found}, but its space has {shape}")
        if not self._mask_size:
            return {}
        if isinstance(observation, Mapping) and "action_mask" in observation:
            mask = self._flat_mask(observation["action_mask"], newest=self._stacked)
        elif "action_mask" in info:
            mask = self._flat_mask(info["action_mask"], newest=False)
        elif self._masked and over:
            mask = np.ones(self._mask_size, bool)
        elif self._masked:
            raise self._fault("info has no action_mask, although it had one before")
        else:
            return {}
        if not self._masked and self._steps:
            raise self._fault("step gave an action_mask, but reset gave none")
        if not (over or mask.any()):
            raise self._fault("action_mask allows no action, although the episode is not over")
        self._masked = True
        return {"action_mask": mask}

    def _flat_mask(self, mask: Any, newest: bool) -> np.ndarray[Any, Any]:
        """One array in the order of the action space, whatever the order of a mask's own keys."""
        pieces = [(mask, self._mask_size)]
        if isinstance(mask, Mapping):
            try:
                parts = discrete_leaves(self.action_space)
                pieces = [(lookup(mask, part.path), sum(part.choices()[0])) for part in parts]
            except (LookupError, TypeError) as error:
                raise self._fault(f"action_mask has no entry {error}") from None
        flat = [_flatten(piece, newest) for piece, _ in pieces]
        for flags, (_, size) in zip(flat, pieces, strict=True):
            if len(flags) != size:
                raise self._fault(f"action_mask has {len(flags)} flags where {size} are needed")
            if ((flags != 0) & (flags != 1)).any():
                raise self._fault(f"action_mask must be 1 if allowed and 0 if not, but is {flags}")
        return np.concatenate(flat).astype(bool)

    def close(self) -> None:
        _IN_USE.pop(id(self.unwrapped), None)
        super().close()

    def _tally(self, prefix: str, info: Mapping[Any, Any]) -> None:
        for key, value in info.items():
            if isinstance(value, _NUMBERS):
                tally = self._info.setdefault(f"{prefix}/{key}", [0, 0])
                tally[0] += float(value)
                tally[1] += 1
            elif isinstance(value, dict):
                self._tally(f"{prefix}/{key}", value)

    def pop_info(self) -> dict[str, list[float]]:
        info, self._info = self._info, {}
        return info

    def _fault(self, cause: str) -> EnvError:
        return EnvError(f"{self._label}, step {self._steps}: {cause}")

    def _random(self) -> Mapping[str, Any]:
        return self.np_random.bit_generator.state

    def save_episode(self) -> dict[str, Any]:
        state: dict[str, Any] = {"steps": self._steps}
        if self._has_state:
            state["own"] = self.env.get_wrapper_attr("state_dict")()
            state["random"] = self._random()
            state["wrappers"] = [_wrapper_state(layer) for layer in layers(self.env)]
        elif self._actions is not None:
            state |= {**self._start, "actions": self._actions, "observation": self._observation}
        return copy.deepcopy(state)

    @property
    def saved_episode(self) -> None:
        """Write-only, because a vector env can send each member its own value only this way."""

    @saved_episode.setter
    def saved_episode(self, state: Mapping[str, Any]) -> None:
        self.restore_failure = self._restore(state)
        self._steps, self._info = state["steps"], {}

    def _restore(self, state: Mapping[str, Any]) -> str | None:
        if "own" in state and self._has_state:
            self.env.get_wrapper_attr("load_state_dict")(copy.deepcopy(state["own"]))
            self.np_random.bit_generator.state = state["random"]
            for layer, saved in zip(layers(self.env), state["wrappers"], strict=False):
                _load_wrapper_state(layer, saved)
            return None
        if "actions" not in state or not self._replays:
            return "it has no state_dict and load_state_dict, and replay_episodes is off"
        if state["random"] is not None:
            self.np_random.bit_generator.state = state["random"]
        self.reset(seed=state["seed"])
        for action in state["actions"]:
            if any(self.step(copy.deepcopy(action))[2:4]):
                return "replaying its open episode ended it early"
        same = data_equivalence(self._observation, state["observation"], exact=True)
        return None if same else "replaying its open episode gave another observation"


def _copied(action: Any) -> Any:
    if isinstance(action, np.generic):
        return action
    return action.copy() if isinstance(action, np.ndarray) else copy.deepcopy(action)


def _flatten(mask: Any, newest: bool = False) -> np.ndarray[Any, Any]:
    if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part, newest) for part in mask])
    return np.asarray(mask[-1] if newest else mask).ravel()


def _wrapper_state(layer: Env) -> Any:
    if isinstance(layer, wrappers.TimeLimit):
        return layer._elapsed_steps
    return list(layer.obs_queue) if isinstance(layer, wrappers.FrameStackObservation) else None


def _load_wrapper_state(layer: Env, state: Any) -> None:
    if isinstance(layer, wrappers.TimeLimit) and isinstance(state, int):
        vars(layer)["_elapsed_steps"] = state
    elif isinstance(layer, wrappers.FrameStackObservation):
        layer.obs_queue.extend(state)
