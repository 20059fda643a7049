"""Gymnasium environments as one TorchRL environment."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces, vector

from truestep.components.envs import trees
from truestep.components.envs.batched import NotRestored
from truestep.components.envs.gymnasium.array_envs import ArrayEnvs, in_numpy
from truestep.components.envs.gymnasium.factory import Env
from truestep.components.envs.gymnasium.monitor import monitored
from truestep.components.envs.info import FinalInfo, InfoSums
from truestep.components.envs.spaces import Spaces, Tree, is_too_large_to_round
from truestep.components.errors import EnvError, TruestepError

_OPTIONS: dict[str, Any] = {"copy": False, "autoreset_mode": vector.AutoresetMode.DISABLED}


class InProcess(vector.SyncVectorEnv):
    """Steps in half the overhead, since `Monitor` has made the results uniform."""

    def __init__(self, makers: Sequence[Callable[[], Env]]) -> None:
        super().__init__(makers, **_OPTIONS)

    def step(self, actions: Any) -> Any:
        steps = zip(self.envs, vector.utils.iterate(self.action_space, actions), strict=True)
        results = [env.step(action) for env, action in steps]
        observations, rewards, terminated, truncated, masks = zip(*results, strict=True)
        self._env_obs[:] = observations  # Where a reset of some finds those of the others.
        batch, info = self._join(masks)
        return batch, np.array(rewards), np.array(terminated), np.array(truncated), info

    def reset_some(self, finished: np.ndarray[Any, Any]) -> Any:
        masks: list[dict[str, Any]] = [{}] * self.num_envs
        for index in finished.nonzero()[0].tolist():
            self._env_obs[index], masks[index] = self.envs[index].reset()
        return self._join(masks)

    def _join(self, masks: Sequence[dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
        space = self.single_observation_space
        batch: Any = np.array(self._env_obs) if isinstance(space, spaces.Box) else None
        if batch is None or batch.dtype != space.dtype:
            with np.errstate(over="ignore"):  # It is reported as an error later.
                batch = vector.utils.concatenate(space, self._env_obs, self._observations)
        info: dict[str, Any] = {}
        if any(masks):
            for index, mask in enumerate(masks):
                info = self._add_info(info, mask, index)
        return batch, info


class Workers(vector.AsyncVectorEnv):
    """Its processes ignore SIGTERM, so they are killed when they cannot be asked to close."""

    def __init__(self, makers: Sequence[Callable[[], Env]]) -> None:
        self.processes = []
        try:
            super().__init__(makers, shared_memory=False, context="spawn", **_OPTIONS)
        except BaseException:
            self._kill()
            raise

    def reset_some(self, finished: np.ndarray[Any, Any]) -> Any:
        return self.reset(options={"reset_mask": finished})

    def close(self, **options: Any) -> None:
        if self.closed:
            return
        healthy = all(process.is_alive() for process in self.processes)
        healthy = healthy and all(pipe is not None for pipe in self.parent_pipes)
        try:
            if healthy and self._state == vector.async_vector_env.AsyncState.DEFAULT:
                super().close()
        finally:
            self._kill()

    def _kill(self) -> None:
        for process in self.processes:
            if process.pid is not None:
                process.kill()
                process.join()
        self.closed = True


class GymEnvs(ArrayEnvs):
    """Copies of a Gymnasium environment, stepped together.

    Gymnasium's automatic reset is off, so `("next", "observation")` is always the true successor.

    Args:
        make_env: Makes one environment.
        num_envs: How many to make.
        seed: Copy `i` is first reset with `seed + i`, which also seeds its other generators.
        first_index: The number of the first copy, where other ranks have the earlier ones.
        name: What error messages call the environment.
        workers: Whether each copy runs in a process of its own.
        action_masks: Whether to pass on an `action_mask` from the info or the observation.
        replay_episodes: Whether a saved episode may be restored by repeating its actions. By
            default only Gymnasium's own simulators are, since another env may be a real robot.
        keep_large_floats: Whether float64 observations stay so if the first ones are too large for
            float32 to tell apart. A normaliser can then take their mean off.
    """

    def __init__(
        self,
        make_env: Callable[[], Env],
        num_envs: int = 1,
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
        first_index: int = 0,
        name: str = "the environment",
        workers: bool = False,
        action_masks: bool = True,
        replay_episodes: bool | None = None,
        keep_large_floats: bool = False,
    ) -> None:
        self._reward_dtype = in_numpy(torch.get_default_dtype())
        options = {
            "action_masks": action_masks,
            "replay": replay_episodes,
            "reward_dtype": self._reward_dtype,
        }
        makers = [
            partial(monitored, make_env, os.getpid(), seed + i, f"{name} (copy {i})", **options)
            for i in range(first_index, first_index + num_envs)
        ]
        try:
            self._vector = Workers(makers) if workers else InProcess(makers)
        except (EOFError, ConnectionError) as error:
            raise EnvError(f"{name}: a worker process died while making it") from error
        self._name, self._workers, self._first_index = name, workers, first_index
        self._steps = [0]
        try:
            observation_space = self._vector.single_observation_space
            action_space = self._vector.single_action_space
            # Only a reset shows whether there is an action mask. Its result is kept for later.
            with self._faults():
                self._unused_reset: Any = self._vector.reset(seed=seed + first_index)
            first, mask = self._unused_reset
            wide = keep_large_floats and is_too_large_to_round(observation_space, first)
            agent = Spaces(observation_space, action_space, bool(mask), float64=wide)
            super().__init__(agent, num_envs, device, self.call("time_limit")[0])
        except BaseException:
            self._vector.close()
            raise
        self.classes = [] if workers else self.call("classes")[0]
        self._first_seed = seed + first_index
        self._next_seed: int | None = None
        self._current: dict[str, Any] = {}

    def advance_arrays(self, actions: Tree) -> dict[str, Any]:
        action = self._to_send(actions)
        self._steps[0] += 1
        with self._faults():
            observation, reward, terminated, truncated, info = self._vector.step(action)
        return {
            **self._read(observation, info),
            "reward": reward[:, None].astype(self._reward_dtype),
            "done": (terminated | truncated)[:, None],
            "terminated": terminated[:, None],
            "truncated": truncated[:, None],
        }

    def restart_arrays(self, finished: np.ndarray[Any, Any] | None = None) -> dict[str, Any]:
        with self._faults():
            if finished is not None:
                result = self._vector.reset_some(finished)
            elif self._unused_reset is not None and self._next_seed is None:
                result, self._unused_reset = self._unused_reset, None
            else:
                result = self._vector.reset(seed=self._next_seed)
                self._unused_reset = self._next_seed = None
        return self._read(*result)

    def _read(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        seen = {"observation": self._stored(observation)}
        if self.spaces.masked:
            mask = info["action_mask"]
            if not info["_action_mask"].all():
                mask = np.where(info["_action_mask"][:, None], mask, self._current["action_mask"])
            seen["action_mask"] = mask
        self._current.update(seen)
        return seen

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            if self._workers:
                # Gymnasium repeats a worker's error as warnings before it raises it.
                with warnings.catch_warnings(action="ignore"):
                    yield
            else:
                yield
        except TruestepError:
            raise
        except (EOFError, ConnectionError) as error:
            processes = getattr(self._vector, "processes", [])
            for process in processes:
                process.join(1 / len(processes))
            dead = [
                f"copy {i}, exit code {p.exitcode}"
                for i, p in enumerate(processes, self._first_index)
                if p.exitcode
            ]
            cause = f"a worker process died ({'; '.join(dead) or error})"
            raise EnvError(f"{self._name}, step {self._steps[0]}: {cause}") from error
        except (TypeError, ValueError) as error:
            cause = f"an observation does not fit {self._vector.single_observation_space}: {error}"
            raise EnvError(f"{self._name}, step {self._steps[0]}: {cause}") from error

    def call(self, name: str, *arguments: Any) -> tuple[Any, ...]:
        """Each copy's attribute, or the result of its method."""
        with self._faults():
            return self._vector.call(name, *arguments)

    def set_attributes(self, values: Mapping[str, float]) -> None:
        self.call("set_attributes", values)
        if self._unused_reset is not None and self._next_seed is None:
            self._next_seed = self._first_seed  # That reset did not know these values.

    def pop_info(self) -> dict[str, tuple[float, float]]:
        sums = InfoSums()
        for info in self.call("pop_info"):
            sums.merge(info)
        return sums.pop()

    def pop_final_info(self) -> FinalInfo:
        joined = FinalInfo()
        for env, own in enumerate(self.call("pop_final_info")):
            joined.merge(own, env)
        return joined

    def frame(self) -> np.ndarray[Any, Any]:
        frames = self._vector.render()
        if not frames or frames[0] is None:
            raise EnvError(f"{self._name} draws nothing: it must take render_mode='rgb_array'")
        return np.asarray(frames[0])

    def save_simulators(self) -> Any:
        return {
            "episodes": list(self.call("save_episode")),
            "observations": trees.mapped(torch.tensor, self._current),
            "steps": self._steps[0],
        }

    def restore_simulators(self, state: Any) -> dict[str, Any]:
        self.unrestored = []
        if len(state["episodes"]) != self.batch_size[0]:
            raise NotRestored("their number has changed")
        self.restart()
        self._vector.set_attr("saved_episode", state["episodes"])
        self._steps[0] = state["steps"]
        failures = [failure for failure in self.call("restore_failure") if failure]
        if failures:
            raise NotRestored(failures[0])
        self.unrestored = sorted({what for missed in self.call("unrestored") for what in missed})
        self._current.update(trees.mapped(lambda x: x.cpu().numpy().copy(), state["observations"]))
        return trees.mapped(self._tensor, self._current)

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = seed

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._vector.close()
        super().close()
