"""Copies of what a VMAS scenario holds, to name what differs between two moments or two twins."""

from typing import Any

from torch import Tensor

from truestep.components.checking.player import agree
from truestep.components.envs.vmas_state import state_roots
from truestep.components.envs.walk import Kind, walk


class Holdings:
    """A scenario's state by path, which is such as "agent_0.state.pos" or "scenario.timer".

    Attributes:
        by_world: The tensors that have a row for each world.
        shared: All other tensors, numbers and text, and which entity each reference leads to.
    """

    def __init__(self, scenario: Any) -> None:
        entities = scenario.world.entities
        self._names = {f"entities[{i}]": entity.name for i, entity in enumerate(entities)}
        known = {id(entity): entity.name for entity in entities}
        self.by_world: dict[str, Tensor] = {}
        self.shared: dict[str, Any] = {}
        for place in walk(state_roots(scenario)):
            value = place.value
            if isinstance(value, Tensor):
                has_rows = value.shape[:1] == (scenario.world.batch_dim,)
                (self.by_world if has_rows else self.shared)[place.path] = value.detach().clone()
            elif place.kind is Kind.ARRAY:
                self.shared[place.path] = value.tobytes()
            elif place.kind is Kind.PLAIN or id(value) in known:
                self.shared[place.path] = known.get(id(value), repr(value))

    def rows_unlike(self, other: "Holdings", worlds: Tensor) -> list[str]:
        """The tensors that both have, and that differ in these worlds."""
        return [
            self._readable(path)
            for path, tensor in self.by_world.items()
            if path in other.by_world and not agree(tensor[worlds], other.by_world[path][worlds])
        ]

    def shared_unlike(self, other: "Holdings") -> list[str]:
        return [
            self._readable(path)
            for path, value in self.shared.items()
            if path in other.shared and not _same(value, other.shared[path])
        ]

    def _readable(self, path: str) -> str:
        first, dot, rest = path.partition(".")
        return f"{self._names.get(first, first)}{dot}{rest}".replace("._", ".")


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return agree(first, second)
    return type(first) is type(second) and bool(first == second)
