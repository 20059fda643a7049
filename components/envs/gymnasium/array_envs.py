"""What the environments that compute in NumPy have in common."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from truestep.components.envs import trees
from truestep.components.envs.batched import BatchedEnv
from truestep.components.envs.spaces import Leaf, Spaces, Tree, leaves, lookup, nest, unnest
from truestep.components.envs.specs import observation_dtype
from truestep.components.errors import EnvError

Array = np.ndarray[Any, Any]


class ArrayEnvs(BatchedEnv):
    """A single-agent batch that is stepped through `advance_arrays` and `restart_arrays`.

    A subclass sets `_name`, `_first_index` and `_steps`, which error messages give.
    """

    _name: str
    _first_index: int
    _steps: list[int]  # In a list, because setting a module's attribute is slow.

    def __init__(
        self, agent: Spaces, num_envs: int, device: torch.device | str, time_limit: int | None
    ) -> None:
        super().__init__({"": agent}, num_envs, device, time_limit)
        self._observation_leaves = leaves(agent.observation, "observation")
        self._action_leaves = leaves(agent.action, "action")
        self._dtypes = [
            in_numpy(observation_dtype(leaf, agent.float64)) for leaf in self._observation_leaves
        ]
        self._device_or_none = None if self.device.type == "cpu" else self.device

    def advance_arrays(self, actions: Tree) -> dict[str, Any]:
        raise NotImplementedError

    def restart_arrays(self, finished: Array | None = None) -> dict[str, Any]:
        raise NotImplementedError

    def _to_send(self, actions: Tree) -> Any:
        """In the environment's own form, and as copies, since some edit their action in place."""
        parts = self._action_leaves
        arrays = [lookup(actions["action"], p.key).astype(p.space.dtype) for p in parts]
        return unnest(self.spaces.action, nest(parts, arrays)) if parts[0].path else arrays[0]

    def _stored(self, observation: Any) -> Tree:
        """A batch of observations, checked, as new arrays of the types that they are stored in."""
        values = []
        for leaf, dtype in zip(self._observation_leaves, self._dtypes, strict=True):
            array = lookup(observation, leaf.path)
            self._check_values(leaf, array, dtype)
            values.append(array.astype(dtype))
        return nest(self._observation_leaves, values)

    @property
    def steps_arrays(self) -> bool:
        cls = type(self)
        is_overridden = (cls.advance, cls.restart) != (ArrayEnvs.advance, ArrayEnvs.restart)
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


def in_numpy(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.zeros(0, dtype=dtype).numpy().dtype
