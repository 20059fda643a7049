"""Checks that the worlds of a VMAS scenario are separate, however many there are."""

from collections.abc import Iterator
from functools import partial

import torch

from truestep.components.envs.checks import general
from truestep.components.envs.checks.paired_envs import (
    MIDDLE,
    WORLDS,
    Make,
    drew_alike,
    holdings,
    only,
    shared_draws,
)
from truestep.components.envs.checks.player import (
    Finding,
    Player,
    first_difference,
    listed,
    note,
    ok,
    problem,
)
from truestep.components.errors import SetupError, TruestepError


def check_starts(make: Make, steps: int) -> Iterator[Finding]:
    """As for any environment, and for a start of which the worlds share only a part."""
    found = list(general.check_starts(make, steps))
    yield from found
    if not found and (names := drawn_for_all(make)):
        yield note(
            f"A reset of all worlds gives them the same random values in {listed(names)}, wholly "
            "or in part. If those are drawn, a draw for each world would make a batch more varied."
        )


def drawn_for_all(make: Make) -> list[str]:
    """What changes from one reset of all worlds to the next, but never from world to world."""
    starts = []
    with Player(make) as player:
        for _ in range(general.RESETS):
            player.restart()
            starts.append(holdings(player))
    return shared_draws(starts)


def check_worlds_are_separate(make: Make, steps: int) -> Iterator[Finding]:
    """A world must go on as before when the others get other states and other actions."""
    with Player(partial(make, seed=1)) as stranger:
        other_start = holdings(stranger)
    for world in (MIDDLE, 0):
        others = ~only(world)
        with Player(make) as player, Player(make) as paired:
            # Either way, attributes that were one tensor become two, so both must have that.
            other_start.copy_into(player.envs.scenario, torch.zeros(WORLDS, dtype=torch.bool))
            other_start.copy_into(paired.envs.scenario, others)
            expected = player.play(steps, restarts=False)
            found = paired.play(steps, restarts=False, astray=others)
        difference = first_difference(expected, found, ~others)
        if difference is None:
            continue
        if drew_alike(player, paired):
            yield problem(
                f"The results of world {world} depend on the other worlds ({difference}). Look for "
                "a mean, sum, min, any or norm without dim, which runs over all worlds, and for an "
                "index such as pos[0], which picks a world, where pos[:, 0] was meant."
            )
        else:
            yield note("The random numbers that a step draws for one world depend on the others.")
        return
    yield ok("What happens in one world does not reach another.")


def check_single_world(make: Make, steps: int) -> Iterator[Finding]:
    try:
        with Player(partial(make, num_envs=1)) as player:
            player.play(steps)
    except TruestepError as error:
        yield problem(
            f"It fails with a single world, which a video needs: {error}. Look for a squeeze() "
            "without dim, or a fixed number of worlds."
        )


def check_unused_arguments(make: Make, steps: int) -> Iterator[Finding]:
    try:
        make(more_kwargs={"no_such_argument": 0}).close()
    except SetupError:
        return
    yield note(
        "A misspelt entry of env_kwargs would be ignored. Pop each one in make_world, and then "
        "call ScenarioUtils.check_kwargs_consumed(kwargs)."
    )
