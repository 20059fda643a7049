"""Checks for any environment: its results, its seed, its resets, and its way through a resume."""

import copy
from collections.abc import Callable, Iterator

import torch
from gymnasium import spaces

from truestep.components.envs.batched import BatchedEnv, NotRestored
from truestep.components.envs.checks.player import (
    Finding,
    Play,
    Player,
    all_copies_agree,
    first_difference,
    listed,
    note,
    ok,
    problem,
)
from truestep.components.envs.gymnasium.state import NO_WAY
from truestep.components.envs.spaces import Spaces, leaves, lookup

Make = Callable[[], BatchedEnv]

RESETS = 8
"""So many that starts which are drawn independently are hardly ever alike by chance."""


def check_results(make: Make, steps: int) -> Iterator[Finding]:
    """The environments themselves raise an error for a wrong shape or a NaN."""
    with Player(make) as player:
        start = copy.deepcopy(player.seen)
        play = player.play(steps)
    yield ok(f"{steps} steps with random actions gave finite results of the right shapes.")
    for name, agent in player.envs.groups.items():
        first, *own = [step[name] if name else step for step in [start, *play]]
        whose = f"the group {name!r}" if name else "the agent"
        yield from _outside_the_space(agent, [first, *own], whose)
        rewards = torch.stack([step["reward"] for step in own]).unique()
        if len(rewards) == 1:
            yield note(f"The reward of {whose} was always {float(rewards[0]):g}.")
    if all(step["done"].all() for step in play):
        yield note("Every episode ended at its first step.")


def _outside_the_space(agent: Spaces, play: Play, whose: str) -> Iterator[Finding]:
    for leaf in leaves(agent.observation):
        if not isinstance(leaf.space, spaces.Box):
            continue  # A choice outside its space is an error.
        values = torch.stack([lookup(step["observation"], leaf.key) for step in play])
        if "active" in play[0]:
            values = values[torch.stack([step["active"][..., 0] for step in play])]
        low, high = (torch.tensor(b).to(values.dtype) for b in (leaf.space.low, leaf.space.high))
        outside = (values < low) | (values > high)
        if outside.any():
            where = tuple(outside.nonzero()[0].tolist())
            element = where[len(where) - len(leaf.shape) :]
            yield problem(
                f"The {leaf.describe('observation')} of {whose} is outside its space: element "
                f"{list(element)} was {float(values[where]):g}, but its bounds are "
                f"{float(low[element]):g} and {float(high[element]):g}."
            )


def check_seed(make: Make, steps: int) -> Iterator[Finding]:
    def play(global_seed: int) -> Play:
        with Player(make, global_seed) as player:
            return player.play(steps)

    first = play(0)
    if first_difference(first, play(1)) is None:
        yield ok("The same seed and the same actions give the same episodes.")
    elif difference := first_difference(first, play(0)):
        yield problem(
            f"The same seed and the same actions do not give the same episodes ({difference}). "
            "Look for a generator that is made without the seed, for the clock, and for state in a "
            "global variable or in the class."
        )
    else:
        yield problem(
            "The seed does not decide the episodes, because the environment draws from the global "
            "generator of NumPy, Python or torch. Draw from one that reset seeds, such as "
            "self.np_random."
        )


def check_starts(make: Make, steps: int) -> Iterator[Finding]:
    with Player(make) as player:
        starts = []
        for _ in range(RESETS):
            player.restart()
            starts.append(copy.deepcopy(player.seen))
    if not any(first_difference(starts[:1], [start]) for start in starts):
        yield note(
            "Every episode began with the same observations. If starts are meant to be random, "
            "see that the reset does not seed a generator with a constant."
        )
    elif all(map(all_copies_agree, starts)):
        yield problem(
            "Starts are random, but all copies get the same one. Draw a row for each world of a "
            "scenario, and let any other environment draw from a generator that its reset seeds."
        )


def check_reset_is_whole(make: Make, steps: int) -> Iterator[Finding]:
    """A copy that has played must be like a new one after both are reset with one seed."""
    with Player(make) as used, Player(make) as new:
        used.play(steps, seed=1)
        used.restart()
        for one in (used, new):
            one.reseed()
            one.restart()
        if first_difference([used.seen], [new.seen]):
            difference: str | None = "its first observation"
        else:
            difference = first_difference(used.play(steps), new.play(steps))
    if difference is None:
        yield ok("After a reset, nothing is left of the episode before it.")
    else:
        yield problem(
            f"After a reset with a seed, an episode depends on what came before ({difference}). "
            "Set all of an episode's state in reset, and seed its generator there, as "
            "super().reset(seed=seed) does in Gymnasium."
        )


def check_resume(make: Make, steps: int, replaying: Make | None = None) -> Iterator[Finding]:
    """
    Args:
        replaying: Makes the same environments, which may be restored by a replay.
    """
    try:
        difference, missed = _resume(make, steps)
    except NotRestored as reason:
        if str(reason) == NO_WAY and replaying is not None:
            yield _without_state_dict(replaying, steps)
        else:
            yield problem(f"A resumed run would begin fresh episodes, because {reason}.")
        return
    remedy = "Keep all state in attributes, and all that a state_dict must cover in that."
    if difference is not None:
        lost = f" It loses {listed(missed)}." if missed else ""
        yield problem(f"A resumed run would differ ({difference}).{lost} {remedy}")
    elif missed:
        yield note(f"A resume loses {listed(missed)}, which changed nothing in {steps} steps.")
    else:
        yield ok("A run resumes exactly.")


def _without_state_dict(replaying: Make, steps: int) -> Finding:
    start = "A resumed run would begin fresh episodes. Give the environment a state_dict and a "
    try:
        is_exact = _resume(replaying, steps)[0] is None
    except NotRestored:
        is_exact = False
    if is_exact:
        return note(f"{start}load_state_dict, or train with --replay-episodes, which is exact.")
    return note(f"{start}load_state_dict, since replaying its episodes does not restore it.")


def _resume(make: Make, steps: int) -> tuple[str | None, list[str]]:
    """How a restored copy differs from the original, and what it says that it lacks."""
    with Player(make) as original:
        original.play(steps // 2 | 1)  # Odd, since episodes tend to end after round numbers.
        saved, random = original.envs.save_simulators(), original.random.state_dict()
        expected = original.play(steps, seed=1)
    with Player(make) as resumed:
        with resumed.random.active():
            resumed.seen = resumed.envs.restore_simulators(saved)
        resumed.random.load_state_dict(random)
        return first_difference(expected, resumed.play(steps, seed=1)), resumed.envs.unrestored
