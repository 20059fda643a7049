"""Saving and restoring one Gymnasium environment: its simulator, its wrappers and its generators.

The simulator comes back by its own `state_dict`, or by a replay. Wrappers come back by their own
`state_dict`, or by the walk. A replay passes through the wrappers, so it begins from a snapshot of
them, taken before a reset.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import wrappers

from truestep.components.envs.gymnasium.factory import (
    Env,
    has_simple_wrappers,
    is_gymnasiums,
    layers,
)
from truestep.components.envs.gymnasium.replay import LONGEST_REPLAY, Recording, saved_episodes
from truestep.components.envs.gymnasium.rng import EnvGenerators
from truestep.components.state import packing
from truestep.components.state.checksums import checksum
from truestep.components.state.snapshots import StateKeeper, describe, size_of
from truestep.components.state.walk import Kind, class_state, kind_of

NO_WAY = "it has no state_dict and load_state_dict, and replay_episodes is off"

# These change nothing that the environment returns.
_ONLOOKERS = (
    *(wrappers.PassiveEnvChecker, wrappers.RenderCollection),
    *(wrappers.RecordVideo, wrappers.HumanRendering),
)
# Gymnasium's descriptions, and a reading of the clock.
_DESCRIPTIONS = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata", "episode_start_time"}
    | {"observation_space", "_observation_space", "action_space", "_action_space"}
    | {"single_observation_space", "single_action_space", "episode_start_times"}
)
_NOT_STATE = _DESCRIPTIONS | {"_np_random", "_np_random_seed"}  # `EnvGenerators` looks after these.
_LARGEST_GAUGE = 10_000


class Failure(Exception):
    """The episode cannot be resumed. The message says why."""


class EnvState:
    """Saves and restores one environment.

    Args:
        env: The environment with its wrappers, as it was just made.
        replay: Whether its episodes may be replayed. By default, Gymnasium's and MiniGrid's may.
    """

    def __init__(self, env: Env, generators: EnvGenerators, replay: bool | None) -> None:
        self._env, self._generators, self._layers = env, generators, layers(env)
        self._simulator = simulator = env.unwrapped
        self._is_gymnasiums = is_gymnasiums(env)
        is_minigrid = type(simulator).__module__.startswith("minigrid.")
        allowed = (self._is_gymnasiums or is_minigrid) if replay is None else replay
        self.replays = allowed and not _saves_itself(simulator)
        self._rebuilt_by_replay = self.replays and has_simple_wrappers(env)
        self._savers = [layer for layer in reversed(self._layers) if _saves_itself(layer)]
        around = [layer for layer in self._layers[:-1] if type(layer) not in _ONLOOKERS]
        self._wrappers = self._keeper([layer for layer in around if not _saves_itself(layer)])
        # A replay rebuilds the open episode, but not what a user's simulator keeps from earlier
        # ones. And a wrapper's state_dict may or may not cover the simulator.
        walked = bool(self._savers) or (self.replays and not self._is_gymnasiums)
        self._inside = self._keeper([simulator] if walked and not _saves_itself(simulator) else [])
        self._steps_per_start = 0

    def _keeper(self, roots: list[Env]) -> StateKeeper:
        named: dict[str, Env] = {}
        for layer in roots:
            name = type(layer).__name__
            named[f"{name}#{len(named)}" if name in named else name] = layer
        outside = [layer for layer in self._layers if not any(layer is root for root in roots)]
        return StateKeeper(named, outside, _is_not_state)

    def record_reset(self, recording: Recording | None, seed: int | None) -> Recording:
        """The recording that the episode which is about to begin goes into."""
        # A large snapshot serves several episodes, so that its cost per step stays small.
        actions = None if recording is None or seed is not None else recording.actions
        if recording is not None and actions is not None and len(actions) < self._steps_per_start:
            recording.add_reset()
            return recording
        start: dict[str, Any] = {"seed": seed, "chance": self._generators.state()}
        if not self._rebuilt_by_replay:
            start["wrappers"] = self._wrappers.save()
            self._steps_per_start = min(size_of(start["wrappers"]), LONGEST_REPLAY) // 2
            if self._is_gymnasiums:  # Wrappers tune it, as for a curriculum.
                start["gauges"] = _gauges(self._simulator)
            # Before the first reset, a state_dict may lack what it reads.
            with contextlib.suppress(AttributeError):
                start["state_dicts"] = self._state_dicts()
        return Recording(start)

    def _state_dicts(self) -> list[Any]:
        return [copy.deepcopy(layer.get_wrapper_attr("state_dict")()) for layer in self._savers]

    def save(self, recording: Recording | None) -> dict[str, Any]:
        state: dict[str, Any] = {"layers": self._names(), "chance": self._generators.state()}
        if recording is not None:
            state["recording"] = recording.save(self._env.action_space)
        if not self._rebuilt_by_replay:
            state["wrappers"] = self._wrappers.save()
        if inside := self._inside.save():
            state["simulator"] = inside
        if self._savers:
            state["state_dicts"] = self._state_dicts()
            state["checksums"] = [data_checksums(layer) for layer in self._savers]
        return state

    def _names(self) -> str:
        return " around ".join(type(x).__name__ for x in self._layers if type(x) not in _ONLOOKERS)

    def restore(self, state: Mapping[str, Any], monitor: Any) -> list[str]:
        """Describes what was out of reach, or raises `Failure`. A replay goes through `monitor`."""
        if state["layers"] != self._names():
            raise Failure(f"it was {state['layers']}, but is now {self._names()}")
        if len(state.get("state_dicts", [])) != len(self._savers):
            raise Failure("it has gained or lost a state_dict")
        try:
            unrestored = self._restore_simulator(state, monitor)
        finally:
            # Even fresh episodes need what wrappers have learnt, such as a normaliser's statistics.
            missed = self._wrappers.restore(state["wrappers"]) if "wrappers" in state else []
            self._load_state_dicts(state.get("state_dicts", []))
        self._generators.restore(state["chance"])
        unrestored += map(describe, missed)
        for layer, saved in zip(self._savers, state.get("checksums", []), strict=True):
            now = data_checksums(layer)
            unrestored += [
                f"{type(layer).__name__}.{name} (not in its state_dict)"
                for name in saved
                if now.get(name) != saved[name]
            ]
        return unrestored

    def _restore_simulator(self, state: Mapping[str, Any], monitor: Any) -> list[str]:
        if _saves_itself(self._simulator):
            return []
        inside = state.get("simulator", [])
        try:
            unrestored = self._replay(state, monitor)
        except Failure:
            if not (self._savers and inside):
                raise
            # A wrapper's state_dict is there to fall back on.
            monitor.recording = None
            return [describe(record) for record in self._inside.restore(inside)]
        # The replay has vouched for a physics engine or the like, but it rewinds no iterator.
        missed = self._inside.restore(inside)
        return unrestored + [describe(record) for record in missed if record.get("iterator", True)]

    def _replay(self, state: Mapping[str, Any], monitor: Any) -> list[str]:
        if not self.replays or "recording" not in state:
            raise Failure(NO_WAY)
        saved = state["recording"]
        if saved is None:
            raise Failure(f"its open episode is longer than {LONGEST_REPLAY:,} steps")
        start = saved["start"]
        missed = self._wrappers.restore(start.get("wrappers", []))
        self._load_state_dicts(start.get("state_dicts", []))
        _set_gauges(self._simulator, start.get("gauges", {}))
        self._generators.restore(start["chance"])
        monitor.recording = None
        monitor.set_attributes(start.get("attributes", {}))
        ended, steps, changes = False, 0, saved.get("changes", {})
        for number, actions in enumerate(saved_episodes(saved, self._env.action_space)):
            monitor.reset(seed=start["seed"] if number == 0 else None)
            for action in actions:
                monitor.set_attributes(changes.get(steps, {}))
                steps += 1
                if ended := any(monitor.step(action)[2:4]):
                    break

        pairs = zip(monitor.recording.checksums, saved["checksums"], strict=True)
        same_observations, same_rewards, same_infos = (now == then for now, then in pairs)
        hint = f"; out of reach is {', '.join(map(describe, missed))}" if missed else ""
        if ended:
            raise Failure(f"replaying its open episode ended it early{hint}")
        if not same_observations:
            raise Failure(f"replaying its open episode gave another observation or mask{hint}")
        if not same_rewards:
            raise Failure(f"replaying its open episode gave another reward{hint}")
        # Info may hold a reading of the clock, which is no reason to give up the episode.
        if not same_infos:
            return [f"whatever made {type(self._simulator).__name__}'s info differ in a replay"]
        return []

    def _load_state_dicts(self, states: list[Any]) -> None:
        for layer, state in zip(self._savers, states, strict=False):
            load_state_dict(layer, state)


def load_state_dict(layer: Any, state: Any) -> None:
    try:
        layer.get_wrapper_attr("load_state_dict")(copy.deepcopy(state))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise Failure(f"{type(layer).__name__}.load_state_dict raised {cause}") from error


def _saves_itself(layer: Env) -> bool:
    return hasattr(type(layer), "state_dict") or "state_dict" in vars(layer)


def is_description(holder: Any, name: str) -> bool:
    """Whether an attribute only describes a Gymnasium environment."""
    return name in _DESCRIPTIONS and isinstance(holder, gymnasium.Env | gymnasium.vector.VectorEnv)


def _is_not_state(holder: Any, name: str) -> bool:
    return name in _NOT_STATE and isinstance(holder, gymnasium.Env)


def data_checksums(layer: Any) -> dict[str, int | None]:
    """Of the layer's own data, to see what its `state_dict` leaves out."""
    found = {}
    for name, value in (class_state(layer) | vars(layer)).items():
        is_large = kind_of(value) is Kind.ARRAY and value.nbytes > _LARGEST_GAUGE
        # Text tends to be a path or a name that differs between processes.
        if not (is_large or name in _NOT_STATE or isinstance(value, str)):
            found[name] = checksum(value)
    return {name: value for name, value in found.items() if value is not None}


def _gauges(layer: Env) -> dict[str, Any]:
    """The numbers, small arrays and generators that are attributes of the layer itself.

    They are cheap to read, however much else it holds.
    """
    gauges: dict[str, Any] = {}
    for name, value in vars(layer).items():
        if name in _NOT_STATE:
            continue
        kind = kind_of(value)
        if kind is Kind.PLAIN and isinstance(value, int | float) and value == value:
            gauges[name] = value
        elif kind is Kind.ARRAY and value.nbytes <= _LARGEST_GAUGE:
            gauges[name] = packing.pack_array(value)
        elif kind is Kind.GENERATOR:
            gauges[name] = [packing.generator_state(value)]
    return gauges


def _set_gauges(layer: Env, gauges: Mapping[str, Any]) -> None:
    for name, saved in gauges.items():
        if isinstance(saved, list):
            packing.set_generator_state(vars(layer)[name], saved[0])
        else:
            vars(layer)[name] = packing.unpack_array(saved) if isinstance(saved, dict) else saved
