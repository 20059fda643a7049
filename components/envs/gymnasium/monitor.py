"""The wrapper around each Gymnasium environment: it checks outputs and can save its episode."""

import math
import os
import signal
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from truestep.components.envs import format_1
from truestep.components.envs.attributes import set_numbers
from truestep.components.envs.gymnasium.factory import (
    Env,
    entries_left_out,
    has_simple_wrappers,
    is_gymnasiums,
    keeps_statistics,
    layers,
)
from truestep.components.envs.gymnasium.masks import flat_mask
from truestep.components.envs.gymnasium.replay import Recording
from truestep.components.envs.gymnasium.rng import EnvGenerators, take_over_worker
from truestep.components.envs.gymnasium.state import EnvState, Failure
from truestep.components.envs.info import FinalInfo, InfoSums, sums_of
from truestep.components.envs.spaces import leaves, lookup, mask_size
from truestep.components.errors import EnvError, SetupError
from truestep.components.state.shared import ClassVariables, seed_own_generators

_IN_USE: weakref.WeakValueDictionary[int, Env] = weakref.WeakValueDictionary()


def monitored(
    make_env: Callable[[], Env], parent_pid: int, seed: int, label: str, **options: Any
) -> "Monitor":
    in_worker = os.getpid() != parent_pid
    if in_worker:
        # A signal to the whole job must leave the workers alive until the parent has saved.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        take_over_worker(seed)
    try:
        env = make_env()
    except SystemExit as error:
        raise EnvError(f"{label}: making it called sys.exit({error.code!r})") from error
    if id(env.unwrapped) in _IN_USE:
        raise SetupError(
            "env: the factory returned an environment that is already in use, but must make a new "
            "one at each call. If there can be only one, set num_envs=1 and eval_episodes=0."
        )
    try:
        if not (is_gymnasiums(env) and has_simple_wrappers(env)):
            seed_own_generators(env, seed)
        monitor = Monitor(env, label, in_worker=in_worker, **options)
    except BaseException:
        env.close()
        raise
    _IN_USE[id(env.unwrapped)] = env.unwrapped
    return monitor


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks shapes, sums numeric info, finds the action mask, and records the open episode."""

    def __init__(
        self,
        env: Env,
        label: str,
        action_masks: bool,
        replay: bool | None,
        in_worker: bool = False,
        reward_dtype: Any = np.float32,
    ) -> None:
        super().__init__(env)
        self._label = label
        self._leaves = [(p, p.shape) for p in leaves(env.observation_space, "observation")]
        self._mask_size = mask_size(env.action_space) if action_masks else 0
        self._masked = False
        self._plain_shape = self._leaves[0][1] if not self._leaves[0][0].path else None
        self._stacked = any(isinstance(x, wrappers.FrameStackObservation) for x in layers(env))
        self._reward_dtype = np.dtype(reward_dtype)
        self._largest_reward = float(np.finfo(reward_dtype).max)
        self._generators = EnvGenerators(env, in_worker)
        self._state = EnvState(env, self._generators, replay)
        self._steps = 0
        # In the main process, these are the collector's to save, once for all copies.
        self._variables = ClassVariables(self.classes if in_worker else ())
        self._info, self._final_info = InfoSums(), FinalInfo()
        # An environment with several agents knows how to take theirs together.
        self._final_sums = getattr(env.unwrapped, "final_sums", sums_of)
        self._attributes: dict[str, float] = {}
        self.recording: Recording | None = None

    @property
    def time_limit(self) -> int | None:
        limits = [x for x in layers(self.env) if isinstance(x, wrappers.TimeLimit)]
        return min((limit._max_episode_steps for limit in limits), default=None)

    @property
    def entries_left_out(self) -> list[str]:
        return entries_left_out(self.env)

    @property
    def keeps_statistics(self) -> bool:
        return keeps_statistics(self.env)

    @property
    def classes(self) -> list[type]:
        """Those of the wrappers and the simulator, also where that is PettingZoo's."""
        simulator = getattr(getattr(self.unwrapped, "parallel", None), "unwrapped", None)
        return [type(layer) for layer in (*layers(self.env), simulator)]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generators.seed(seed)
        result = self._record_and_reset(seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self._fault("reset must return (observation, info), as Gymnasium defines it")
        observation, info = result
        mask = self._check(observation, info, over=False)
        if self.recording is not None:
            self.recording.add_result(observation, 0.0, info)
        return observation, mask

    def _record_and_reset(self, seed: int | None) -> Any:
        try:
            if self._state.replays:
                self.recording = self._state.record_reset(self.recording, seed)
                self.recording.start.setdefault("attributes", dict(self._attributes))
            return self.env.reset(seed=seed)
        except (Exception, SystemExit) as error:
            raise self._failed("reset", error) from error

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        recording = self.recording
        if recording is not None:
            recording.add_action(action)
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            terminated, truncated = bool(terminated), bool(truncated)
        except (Exception, SystemExit) as error:
            if "expected 5, got 4" in str(error):
                raise self._fault(
                    "step returned four values, as in the old Gym; Gymnasium needs "
                    "(observation, reward, terminated, truncated, info)"
                ) from None
            raise self._failed("step", error) from error
        if not isinstance(reward, float):
            if np.asarray(reward).size != 1 or np.asarray(reward).dtype.kind not in "biuf":
                hint = ". Several agents need mappo or another team recipe" * isinstance(
                    reward, list
                )
                raise self._fault(f"the reward must be one number, but is {reward!r}{hint}")
            reward = float(np.asarray(reward).item())
        if not abs(reward) <= self._largest_reward:
            too_large = f", which is too large for the {self._reward_dtype} that it is stored in"
            raise self._fault(f"the reward is {reward}{too_large if math.isfinite(reward) else ''}")
        if not isinstance(info, dict):
            raise self._fault(f"info must be a dict, but is {info!r}")
        if info:
            self._info.add("info", info)
        if terminated or truncated:
            self._final_info.add(0, self._final_sums(info))
        mask = {}
        # Most steps give one array of the right shape and no mask, which leaves nothing to check.
        plain = type(observation) is np.ndarray and observation.shape == self._plain_shape
        if not plain or self._masked or "action_mask" in info:
            mask = self._check(observation, info, over=terminated or truncated)
        if recording is not None:
            recording.add_result(observation, reward, info)
        return observation, reward, terminated, truncated, mask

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
        try:
            return flat_mask(mask, self.action_space, self._mask_size, newest)
        except ValueError as error:
            raise self._fault(str(error)) from None

    def set_attributes(self, values: Mapping[str, float]) -> None:
        set_numbers(layers(self.env), values)
        self._attributes |= values
        if self.recording is not None and values:
            self.recording.add_change(values)

    def render(self) -> Any:
        try:
            return self.env.render()
        except SystemExit as error:
            raise self._failed("render", error) from error

    def close(self) -> None:
        _IN_USE.pop(id(self.unwrapped), None)
        try:
            super().close()
        except SystemExit as error:
            if error.code:  # Otherwise it is only an abrupt way of closing.
                raise self._failed("close", error) from error

    def pop_info(self) -> dict[str, tuple[float, float]]:
        return self._info.pop()

    def pop_final_info(self) -> FinalInfo:
        return self._final_info.pop()

    def _fault(self, cause: str) -> EnvError:
        return EnvError(f"{self._label}, step {self._steps}: {cause}")

    def _failed(self, method: str, error: BaseException) -> EnvError:
        if isinstance(error, SystemExit):
            return self._fault(f"{method} called sys.exit({error.code!r})")
        return self._fault(f"{method} raised {type(error).__name__}: {error}")

    def save_episode(self) -> dict[str, Any]:
        try:
            own: dict[str, Any] = {"steps": self._steps, "attributes": dict(self._attributes)}
            own["variables"] = self._variables.state_dict()
            return own | self._state.save(self.recording)
        except (Exception, SystemExit) as error:
            raise self._failed("saving its state", error) from error

    @property
    def saved_episode(self) -> None:
        """Write-only, because a vector env can send each member its own value only this way."""

    @saved_episode.setter
    def saved_episode(self, state: Mapping[str, Any]) -> None:
        self.restore_failure: str | None = None
        self.unrestored: list[str] = []
        try:
            if "layers" in state:
                self.set_attributes(state.get("attributes", {}))
                self.unrestored = self._state.restore(state, self)
            else:
                format_1.restore_env(self, state, self._state.replays)
        except Failure as failure:
            self.restore_failure = str(failure)
        except Exception as error:
            self.restore_failure = f"restoring it raised {type(error).__name__}: {error}"
        except SystemExit as error:
            raise self._failed("restoring it", error) from error
        self._variables.load_state_dict(state.get("variables", {}))
        self._steps, self._info, self._final_info = state["steps"], InfoSums(), FinalInfo()
