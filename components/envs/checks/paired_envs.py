"""Two batches of a VMAS scenario with one seed, and naming what differs between them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from truestep.components.envs.checks.player import Player, agree
from truestep.components.envs.trees import choose_rows
from truestep.components.envs.vmas.envs import EagerWorlds
from truestep.components.envs.vmas.scenario import explain
from truestep.components.envs.vmas.state import state_roots, world_tensors
from truestep.components.errors import EnvError
from truestep.components.state.checksums import checksum
from truestep.components.state.seeding import RandomStream
from truestep.components.state.walk import Kind, walk


class Holdings:
    """A scenario's state by path, which is such as "agent_0.state.pos" or "scenario.timer".

    Attributes:
        by_world: The tensors that have a row for each world.
        shared: All other tensors, numbers and text, and which entity each reference leads to.
        generators: A checksum for each random generator of the scenario's own.
    """

    def __init__(self, scenario: Any) -> None:
        entities = scenario.world.entities
        self._names = {f"entities[{i}]": entity.name for i, entity in enumerate(entities)}
        known = {id(entity): entity.name for entity in entities}
        self._worlds: int = scenario.world.batch_dim
        self.by_world: dict[str, Tensor] = {}
        self.shared: dict[str, Any] = {}
        self.generators: dict[str, int | None] = {}
        for place in walk(state_roots(scenario)):
            value = place.value
            if isinstance(value, Tensor):
                has_rows = value.shape[:1] == (scenario.world.batch_dim,)
                (self.by_world if has_rows else self.shared)[place.path] = value.detach().clone()
            elif place.kind is Kind.ARRAY:
                self.shared[place.path] = value.tobytes()
            elif place.kind is Kind.GENERATOR:
                self.generators[place.path] = checksum(value)
            elif place.kind is Kind.PLAIN or id(value) in known:
                self.shared[place.path] = known.get(id(value), repr(value))

    def copy_into(self, scenario: Any, worlds: Tensor) -> None:
        """Give these worlds of another batch the rows that they have here."""
        for place in world_tensors(state_roots(scenario), len(worlds)):
            own = self.by_world.get(place.path)
            if own is not None and own.shape == place.value.shape:
                place.set(choose_rows(worlds, own.to(place.value.dtype), place.value))

    def unlike(self, other: "Holdings") -> list[str]:
        return self.rows_unlike(other, slice(None)) + self.shared_unlike(other)

    def rows_unlike(self, other: "Holdings", worlds: Tensor | slice) -> list[str]:
        """The tensors that both have, and that differ in these worlds."""
        return [
            self.readable(path)
            for path, tensor in self.by_world.items()
            if (found := other._rows(path, tensor.shape)) is not None
            and not agree(tensor[worlds], found[worlds])
        ]

    def _rows(self, path: str, shape: torch.Size) -> Tensor | None:
        """`self.x = ...` in place of `self.x[env_index] = ...` leaves one row for all to use."""
        if isinstance(one_row := self.shared.get(path), Tensor):
            with contextlib.suppress(RuntimeError):
                return one_row.broadcast_to(shape)
        return self.by_world.get(path)

    def shared_unlike(self, other: "Holdings") -> list[str]:
        return [
            self.readable(path)
            for path, value in self.shared.items()
            if path in other.shared and not _same(value, other.shared[path])
        ]

    def are_histories(self, names: Sequence[str]) -> bool:
        """Whether all are tensors of the shape [steps, worlds, ...], or in objects that hold one.

        A change to a history shows in the next results or never, while a clock's may show late.
        """
        tensors = {
            self.readable(path)
            for path, value in self.shared.items()
            if isinstance(value, Tensor) and value.shape[1:2] == (self._worlds,)
        }
        holders = {name.rpartition(".")[0] for name in tensors if name.count(".") > 1}
        return all(name in tensors or name.rpartition(".")[0] in holders for name in names)

    def readable(self, path: str) -> str:
        first, dot, rest = path.partition(".")
        return f"{self._names.get(first, first)}{dot}{rest}".replace("._", ".")


def shared_draws(starts: Sequence[Holdings]) -> list[str]:
    """The tensors with an element that differs between the starts, but never between worlds."""
    names = []
    for path, first in starts[0].by_world.items():
        tensors = [start.by_world.get(path, first) for start in starts]
        if all(tensor.shape == first.shape for tensor in tensors):
            values = torch.stack(tensors).double().nan_to_num()  # [starts, worlds, ...]
            is_shared = (values == values[:, :1]).all(1).all(0)
            varies = (values != values[:1]).any(1).any(0)
            if (is_shared & varies).any():
                names.append(starts[0].readable(path))
    return names


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return agree(first, second)
    return type(first) is type(second) and bool(first == second)


WORLDS = 7
"""An unusual number, so that only tensors with a row for each world begin with it."""
MIDDLE = 3
"""A world that neither a stray [0] nor a stray [-1] happens to be right for."""
FIRST_STEPS = 3
CANNOT_TELL = "Whether that does harm cannot be told, since it changes the random numbers of all."

Make = Callable[..., EagerWorlds]
Worlds = Player[EagerWorlds]


def make_worlds(
    scenario: str | Callable[[], Any],
    kwargs: Mapping[str, Any],
    continuous_actions: bool,
    num_envs: int = WORLDS,
    more_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> EagerWorlds:
    return EagerWorlds(
        scenario,
        num_envs,
        max_episode_steps=None,  # A limit would end episodes that a check has to play on.
        continuous_actions=continuous_actions,
        scenario_kwargs={**kwargs, **(more_kwargs or {})},
        **options,
    )


def only(world: int) -> Tensor:
    return torch.arange(WORLDS) == world


def holdings(player: Worlds) -> Holdings:
    return Holdings(player.envs.scenario)


def drew_alike(player: Worlds, paired: Worlds) -> bool:
    """If a step's draws depend on all worlds, the pair differs in every world without any fault."""
    return player.envs.random_state() == paired.envs.random_state()


@contextmanager
def calling(player: Worlds) -> Iterator[Any]:
    """Gives the scenario, which gets the same draws each time, and none from the worlds' stream."""
    scenario = player.envs.scenario
    with RandomStream(1).active():
        try:
            yield scenario
        except Exception as error:
            raise EnvError(explain(error, scenario)) from error
