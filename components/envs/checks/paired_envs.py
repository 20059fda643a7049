"""Twins are two batches of a VMAS scenario with one seed, to one of which something is done."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from truestep.components.envs.checks.player import Player
from truestep.components.envs.checks.scenario_state import Holdings
from truestep.components.envs.vmas.envs import VmasWorlds
from truestep.components.envs.vmas.scenario import explain
from truestep.components.errors import EnvError
from truestep.components.state.seeding import RandomStream

WORLDS = 7
"""An unusual number, so that only tensors with a row for each world begin with it."""
MIDDLE = 3
"""A world that neither a stray [0] nor a stray [-1] happens to be right for."""
FIRST_STEPS = 3
CANNOT_TELL = "Whether that does harm cannot be told, since it changes the random numbers of all."

Make = Callable[..., VmasWorlds]
Worlds = Player[VmasWorlds]


def make_worlds(
    scenario: str | Callable[[], Any],
    kwargs: Mapping[str, Any],
    continuous_actions: bool,
    num_envs: int = WORLDS,
    more_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> VmasWorlds:
    return VmasWorlds(
        scenario,
        num_envs,
        continuous_actions=continuous_actions,
        scenario_kwargs={**kwargs, **(more_kwargs or {})},
        **options,
    )


def only(world: int) -> Tensor:
    return torch.arange(WORLDS) == world


def holdings(player: Worlds) -> Holdings:
    return Holdings(player.envs.scenario)


def drew_alike(player: Worlds, twin: Worlds) -> bool:
    """If a step's draws depend on all worlds, twins differ in every world without any fault."""
    return player.envs.random_state() == twin.envs.random_state()


@contextmanager
def calling(player: Worlds) -> Iterator[Any]:
    """Gives the scenario, which gets the same draws each time, and none from the worlds' stream."""
    scenario = player.envs.scenario
    with RandomStream(1).active():
        try:
            yield scenario
        except Exception as error:
            raise EnvError(explain(error, scenario)) from error
