"""Checks that the worlds of a VMAS scenario are independent.

They compare twins: two batches with the same seed, to one of which something is done.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.components.checking.findings import Finding, listed, note, ok, problem
from truestep.components.checking.player import Player, first_difference
from truestep.components.checking.scenario_state import Holdings
from truestep.components.envs.vmas_envs import VmasWorlds
from truestep.components.envs.vmas_scenario import explain
from truestep.components.errors import EnvError
from truestep.components.seeding import RandomStream

WORLDS = 7
"""An unusual number, so that only tensors with a row for each world begin with it."""

Make = Callable[..., VmasWorlds]
Worlds = Player[VmasWorlds]

_FIRST_STEPS = 3
_CANNOT_TELL = "Whether that does harm cannot be told, since a step's draws depend on all worlds."


def make_worlds(
    scenario: str | Callable[[], Any],
    kwargs: Mapping[str, Any],
    continuous_actions: bool,
    num_envs: int = WORLDS,
    more_kwargs: Mapping[str, Any] | None = None,
    compile: bool = False,
) -> VmasWorlds:
    return VmasWorlds(
        scenario,
        num_envs,
        continuous_actions=continuous_actions,
        scenario_kwargs={**kwargs, **(more_kwargs or {})},
        compile=compile,
    )


def _only(world: int) -> Tensor:
    return torch.arange(WORLDS) == world


def _holdings(player: Worlds) -> Holdings:
    return Holdings(player.envs.scenario)


def _drew_alike(player: Worlds, twin: Worlds) -> bool:
    """If a step's draws depend on all worlds, twins differ in every world without any fault."""
    return player.envs.random_state() == twin.envs.random_state()


def _reset(player: Worlds, world: int | None) -> None:
    """As VMAS does it, with the same draws each time, and none from the worlds' own stream."""
    scenario = player.envs.scenario
    with RandomStream(1).active():
        try:
            scenario.env_reset_world_at(world)
        except Exception as error:
            raise EnvError(f"resetting world {world}: {explain(error, scenario)}") from error


def check_reset_of_one(make: Make, steps: int) -> Iterator[Finding]:
    """World 0 is the one that `if not env_index` gets wrong."""
    disturbances = {world: _disturbance(make, world, steps) for world in (1, 0)}
    if disturbances[1] is not None:
        yield disturbances[1]
    elif disturbances[0] is not None:
        hint = (
            "World 1 is fine: write `if env_index is None`, since `if not env_index` takes 0 too."
        )
        yield problem(f"{disturbances[0].text} {hint}")
    else:
        yield ok("Resetting one world leaves the others alone.")


def _disturbance(make: Make, world: int, steps: int) -> Finding | None:
    others = ~_only(world)
    with Player(make) as player:
        at_the_start = _holdings(player)
        player.play(_FIRST_STEPS, restarts=False)
        before = _holdings(player)
        _reset(player, world)
        after = _holdings(player)
        changed, shared = before.rows_unlike(after, others), before.shared_unlike(after)
        if not (changed or shared):
            return None
        with Player(make) as twin:
            twin.play(_FIRST_STEPS, restarts=False)
            plays = [one.play(steps, seed=1, restarts=False) for one in (player, twin)]
            lasting = _holdings(player).rows_unlike(_holdings(twin), others)
        has_joints = bool(player.envs.scenario.world.joints)
    # What every step works out anew does no harm. A shared clock may do its harm much later.
    clocks = [name for name in shared if name in before.shared_unlike(at_the_start)]
    if not _drew_alike(player, twin):
        names = listed([*changed, *shared])
        return note(f"Resetting world {world} changes {names} for all. {_CANNOT_TELL}")
    if first_difference(plays[0], plays[1], others) is None:
        changed, shared = [name for name in changed if name in lasting], clocks
    if not (changed or shared):
        return None
    if has_joints and not shared and all(".state." in name for name in changed):
        return note(
            "Resetting one world moves bodies in the others, as VMAS does where there are joints. "
            "Truestep puts them back."
        )
    if not changed:
        return problem(
            f"Resetting world {world} changes {listed(shared)}, which all worlds share. Keep it in "
            "a tensor with a row for each world, and set only the row env_index."
        )
    return problem(
        f"Resetting world {world} changes {listed(changed)} in the other worlds. Set only the row "
        "env_index, unless that is None."
    )


def check_reset_is_whole(make: Make, steps: int) -> Iterator[Finding]:
    """Twins with different pasts must be alike after a reset."""
    for world, what in [(None, "all worlds"), (0, "world 0")]:
        rows = torch.ones(WORLDS, dtype=torch.bool) if world is None else _only(world)
        with Player(make) as player, Player(make) as twin:
            player.play(_FIRST_STEPS, seed=1, restarts=False)
            twin.play(_FIRST_STEPS + 2, seed=2, restarts=False)
            for one in (player, twin):
                _reset(one, world)
                one.envs.set_seed(1)
            kept = _holdings(player).rows_unlike(_holdings(twin), rows)
            plays = [one.play(steps, restarts=False) for one in (player, twin)]
            # What a step works out anew is no memory.
            kept = [x for x in _holdings(player).rows_unlike(_holdings(twin), rows) if x in kept]
            if world is None:
                kept += _holdings(player).shared_unlike(_holdings(twin))
        difference = first_difference(plays[0], plays[1], rows)
        if kept and world is not None and not _drew_alike(player, twin):
            yield note(f"A reset of {what} keeps {listed(kept)}. {_CANNOT_TELL}")
            return
        if difference is not None and (kept or world is None):
            cause = f", because it keeps {listed(kept)}" if kept else ""
            yield problem(
                f"After a reset of {what}, an episode depends on the one before it ({difference})"
                f"{cause}. Set all of an episode's state in reset_world_at, for any env_index."
            )
            return
        if kept:
            yield note(f"A reset of {what} keeps {listed(kept)}, to no effect in {steps} steps.")
            return
    yield ok("After a reset, nothing is left of the episode before it.")


def check_worlds_are_separate(make: Make, steps: int) -> Iterator[Finding]:
    watched = _only(0)
    with Player(make) as player, Player(make) as twin:
        expected = player.play(steps, restarts=False)
        found = twin.play(steps, restarts=False, astray=~watched)
    difference = first_difference(expected, found, watched)
    if difference is None:
        yield ok("What happens in one world does not reach another.")
    elif not _drew_alike(player, twin):
        yield note("The random numbers that a step draws for one world depend on the others.")
    else:
        yield problem(
            f"One world's results depend on the actions in others ({difference}). Look for a mean, "
            "sum, min, any or norm without dim, which runs over all worlds."
        )


def check_batched_reset(make: Make, steps: int) -> Iterator[Finding]:
    others = ~_only(0)
    with Player(make) as player, Player(make) as twin:
        is_used, player.envs.batched_reset = player.envs.batched_reset, True
        for one in (player, twin):
            one.play(_FIRST_STEPS, restarts=False)
        before, shared = _holdings(player), dict[str, None]()
        for _ in range(6):  # A goal that is drawn may happen to be the same one.
            player.restart(~others)
            shared |= dict.fromkeys(before.shared_unlike(_holdings(player)))
        for one in (player, twin):
            one.envs.set_seed(1)
        plays = [one.play(steps, seed=1, restarts=False) for one in (player, twin)]
    difference = first_difference(plays[0], plays[1], others)
    cause = f"a reset of all worlds changes {listed(list(shared))}, which has no row for each"
    if not shared:
        cause = f"the others go on differently ({difference})"
    if difference is None and not shared:
        found = (
            f"Resetting finished worlds together changed nothing in the others in {steps} steps."
        )
        yield ok(found) if is_used else note(f"{found} It is faster: set batched_reset = True.")
    elif not (shared or _drew_alike(player, twin)):
        yield note(f"If finished worlds are reset together, {cause}. {_CANNOT_TELL}")
    elif not is_used:
        yield note(f"Finished worlds cannot be reset together, because {cause}.")
    elif difference is None:
        yield note(f"batched_reset is set, and {cause}. That changed nothing in {steps} steps.")
    else:
        yield problem(f"batched_reset is set, but is not safe: {cause}.")
