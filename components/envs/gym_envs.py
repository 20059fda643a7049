"""Gymnasium environments as one TorchRL environment."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.envs.gym_factory import Env
from truestep.components.envs.gym_monitor import monitored
from truestep.components.envs.gym_vectors import InProcess, Workers
from truestep.components.envs.spaces import Leaf, Spaces, Tree, leaves, lookup, nest, unnest
from truestep.components.envs.specs import observation_dtype
from truestep.components.errors import EnvError, TruestepError


class GymEnvs(BatchedEnv):
    """Copies of a Gymnasium environment, stepped together.

    Gymnasium's automatic reset is off, so `("next", "observation")` is always the true successor.

    Args:
        make_env: Makes one environment.
        num_envs: How many to make.
        seed: Copy `i` is first reset with `seed + i`, which also seeds its other sources of chance.
        first_index: The number of the first copy, where other ranks have the earlier ones.
        name: What error messages call the environment.
        workers: Whether each copy runs in a process of its own.
        action_masks: Whether to pass on an `action_mask` from the info or the observation.
        replay_episodes: Whether a saved episode may be restored by repeating its actions. By
            default only Gymnasium's own simulators are, since another env may be a real robot.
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
    ) -> None:
        self._reward_dtype = _in_numpy(torch.get_default_dtype())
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
        self._steps = [0]  # In a list, because setting a module's attribute is slow.
        try:
            observation_space = self._vector.single_observation_space
            action_space = self._vector.single_action_space
            self._observation_leaves = leaves(observation_space, "observation")
            self._action_leaves = leaves(action_space, "action")
            # Only a reset shows whether there is an action mask. Its result is kept for later.
            with self._faults():
                self._unused_reset: Any = self._vector.reset(seed=seed + first_index)
            agent = Spaces(observation_space, action_space, bool(self._unused_reset[1]))
            super().__init__({"": agent}, num_envs, device, self.call("time_limit")[0])
        except BaseException:
            self._vector.close()
            raise
        self._dtypes = [_in_numpy(observation_dtype(leaf)) for leaf in self._observation_leaves]
        self._device_or_none = None if self.device.type == "cpu" else self.device
        self._first_seed = seed + first_index
        self._next_seed: int | None = None
        self._current: dict[str, Any] = {}

    @property
    def steps_arrays(self) -> bool:
        cls = type(self)
        is_overridden = (cls.advance, cls.restart) != (GymEnvs.advance, GymEnvs.restart)
        return self._device_or_none is None and not is_overridden

    def advance(self, actions: Tree) -> dict[str, Any]:
        values = [
            lookup(actions["action"], leaf.key).numpy(force=True) for leaf in self._action_leaves
        ]
        return trees.mapped(
            self._tensor, self.advance_arrays({"action": nest(self._action_leaves, values)})
        )

    def restart(self, finished: Tensor | None = None) -> dict[str, Any]:
        flags = None if finished is None else finished.numpy(force=True)
        return trees.mapped(self._tensor, self.restart_arrays(flags))

    def advance_arrays(self, actions: Tree) -> dict[str, Any]:
        # Copies, since some environments edit their action in place.
        arrays = [
            lookup(actions["action"], p.key).astype(p.space.dtype) for p in self._action_leaves
        ]
        self._steps[0] += 1
        with self._faults():
            observation, reward, terminated, truncated, info = self._vector.step(
                unnest(self._vector.single_action_space, nest(self._action_leaves, arrays))
            )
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
        values = []
        for leaf, dtype in zip(self._observation_leaves, self._dtypes, strict=True):
            array = lookup(observation, leaf.path)
            self._check_values(leaf, array, dtype)
            values.append(array.astype(dtype))
        seen = {"observation": nest(self._observation_leaves, values)}
        if self.spaces.masked:
            mask = info["action_mask"]
            if not info["_action_mask"].all():
                mask = np.where(info["_action_mask"][:, None], mask, self._current["action_mask"])
            seen["action_mask"] = mask
        self._current.update(seen)
        return seen

    def _check_values(self, leaf: Leaf, array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> None:
        if not isinstance(leaf.space, spaces.Box):
            sizes, starts = (np.reshape(values, leaf.shape) for values in leaf.choices())
            good = (array >= starts) & (array < starts + sizes)
        elif array.dtype.kind != "f":
            return
        elif array.itemsize > dtype.itemsize:
            good = np.abs(array) <= np.finfo(dtype).max
        else:
            good = np.isfinite(array)
        if good.all():
            return
        where = tuple(np.argwhere(~good)[0])
        if not isinstance(leaf.space, spaces.Box):
            cause = f"is not in {leaf.space}"
        elif np.isfinite(array[where]):
            cause = f"holds {array[where]}, which is too large for the {dtype} that it is stored in"
        else:  # It may have overflowed already, on its way into the dtype of its space.
            cause = f"contains NaN or infinity, or a number that is too large for {array.dtype}"
        raise EnvError(
            f"{self._name} (copy {self._first_index + where[0]}), step {self._steps[0]}: "
            f"{leaf.describe('observation')} {cause}"
        )

    def _tensor(self, array: np.ndarray[Any, Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device_or_none is None else tensor.to(self._device_or_none)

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

    def wrappers_checksums(self) -> tuple[int | None, ...]:
        """One for each copy, which changes with what its wrappers keep."""
        return self.call("wrappers_checksum")

    def pop_info(self) -> dict[str, tuple[float, float]]:
        sums: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for info in self.call("pop_info"):
            for key, (total, count) in info.items():
                sums[key] += total
                counts[key] += count
        return {key: (sums[key], counts[key]) for key in counts}

    def frame(self) -> np.ndarray[Any, Any]:
        frames = self._vector.render()
        if not frames or frames[0] is None:
            raise EnvError(f"{self._name} draws nothing with render_mode='rgb_array'")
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


def _in_numpy(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.zeros(0, dtype=dtype).numpy().dtype
