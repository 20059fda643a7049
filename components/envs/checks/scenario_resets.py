"""Checks that a reset of a VMAS scenario is complete, and reaches only the worlds it is for."""

from collections.abc import Iterator

import torch

from truestep.components.envs.checks.paired_envs import (
    CANNOT_TELL,
    FIRST_STEPS,
    MIDDLE,
    WORLDS,
    Make,
    Worlds,
    calling,
    drew_alike,
    holdings,
    only,
)
from truestep.components.envs.checks.player import (
    Finding,
    Player,
    Verdict,
    first_difference,
    listed,
    note,
    ok,
    problem,
)
from truestep.components.envs.checks.scenario_worlds import drawn_for_all


def _reset(player: Worlds, world: int | None) -> None:
    with calling(player) as scenario:
        scenario.env_reset_world_at(world)


def _call_for_agents(player: Worlds, method: str) -> None:
    with calling(player) as scenario:
        for agent in scenario.world.policy_agents:
            getattr(scenario, method)(agent)


def _without(names: list[str], others: list[str]) -> list[str]:
    return [name for name in names if name not in others]


def _is_problem(finding: Finding | None) -> bool:
    return finding is not None and finding.verdict is Verdict.PROBLEM


def check_reset_of_one(make: Make, steps: int) -> Iterator[Finding]:
    """World 0 is the one that `if not env_index` gets wrong."""
    disturbance = _disturbance(make, 1, steps)
    of_world_0 = None if _is_problem(disturbance) else _disturbance(make, 0, steps)
    if of_world_0 is not None and (disturbance is None or _is_problem(of_world_0)):
        hint = "write `if env_index is None`, since `if not env_index` takes 0 too"
        disturbance = problem(f"{of_world_0.text} World 1 is fine: {hint}.")
    found = [one for one in (disturbance, _side_effect(make, steps)) if one is not None]
    yield from found or [ok("Resetting one world leaves the others alone.")]


def _disturbance(make: Make, world: int, steps: int) -> Finding | None:
    others = ~only(world)
    with Player(make) as player:
        at_the_start = holdings(player)
        player.play(FIRST_STEPS, restarts=False)
        before = holdings(player)
        _reset(player, world)
        after = holdings(player)
        changed, shared = before.rows_unlike(after, others), before.shared_unlike(after)
        if not (changed or shared):
            return None
        with Player(make) as paired:
            paired.play(FIRST_STEPS, restarts=False)
            shared = _without(shared, before.unlike(holdings(paired)))  # Such as the time of day.
            plays = [one.play(steps, seed=1, restarts=False) for one in (player, paired)]
            lasting = holdings(player).rows_unlike(holdings(paired), others)
        has_joints = bool(player.envs.scenario.world.joints)
    # What every step works out anew does no harm. A shared clock may do its harm much later.
    clocks = [name for name in shared if name in before.shared_unlike(at_the_start)]
    if not drew_alike(player, paired):
        names = listed([*changed, *shared])
        return note(f"Resetting world {world} changes {names} for all. {CANNOT_TELL}")
    if first_difference(plays[0], plays[1], others) is None:
        changed, shared = [name for name in changed if name in lasting], clocks
        if shared and not changed and before.are_histories(shared):
            found = f"Resetting world {world} changes {listed(shared)} for all"
            return note(f"{found}, to no effect in {steps} steps.")
    if not (changed or shared):
        return None
    if has_joints:
        changed = [x for x in changed if ".state." not in x and not x.endswith(".fixed_rotation")]
        if not (changed or shared):
            return note(
                "Resetting one world moves bodies in the others, as VMAS does where there are "
                "joints. Truestep puts them back."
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


def _side_effect(make: Make, steps: int) -> Finding | None:
    """After a reset of one world, VMAS calls `observation` and `info` once more, for all worlds."""
    with Player(make) as player, Player(make) as paired:
        for one in (player, paired):
            one.play(FIRST_STEPS, restarts=False)
        first = before = holdings(player)
        changes = {}
        for method in ("observation", "info"):
            _call_for_agents(player, method)
            after = holdings(player)
            changes[method], before = before.unlike(after), after
        plays = [one.play(steps, seed=1, restarts=False) for one in (player, paired)]
        lasting = holdings(player).unlike(holdings(paired))
    # What every step works out anew, such as a sensor's last reading, does no harm.
    causes = [
        f"{method}() changes {listed(kept)}"
        for method, names in changes.items()
        if (kept := [name for name in names if name in lasting])
    ]
    has_own_draws = first.generators != after.generators
    has_effect = first_difference(plays[0], plays[1]) is not None
    if not causes and (has_own_draws or not has_effect):
        return None
    cause = ", and ".join(causes) or "observation() or info() changes what later steps give"
    found = f"A reset of one world calls the scenario for all, and {cause}."
    if has_own_draws:
        return note(f"{found} {CANNOT_TELL}")
    if not has_effect and first.are_histories([x for x in first.unlike(after) if x in lasting]):
        return note(f"{found} That had no effect in {steps} steps.")
    if player.envs.batched_reset and causes and not first.shared_unlike(after):
        return note(f"{found} With batched_reset, Truestep puts that back in the other worlds.")
    return problem(
        f"{found} Change state in post_step instead, and do not edit a tensor of the state in "
        "place, as `pos -= ...` does."
    )


def check_reset_is_whole(make: Make, steps: int) -> Iterator[Finding]:
    """An env that has played must be like a new one after both are reset."""
    notes = []
    for world in (None, 0, MIDDLE):
        what = "all worlds" if world is None else f"world {world}"
        rows = torch.ones(WORLDS, dtype=torch.bool) if world is None else only(world)
        with Player(make) as player, Player(make) as paired:
            by_themselves = holdings(player).unlike(holdings(paired))  # Such as the time of day.
            player.play(steps, seed=1, restarts=False)
            for one in (player, paired):
                _reset(one, world)
                # As VMAS does. They may bring what the next step reads up to date.
                _call_for_agents(one, "observation")
                _call_for_agents(one, "info")
                one.reseed()
            kept = _without(_unlike(player, paired, world), by_themselves)
            plays = [one.play(steps, restarts=False) for one in (player, paired)]
            # What a step works out anew is no memory.
            kept = [name for name in _unlike(player, paired, world) if name in kept]
        difference = first_difference(plays[0], plays[1], rows)
        if kept and world is not None and not drew_alike(player, paired):
            notes.append(f"A reset of {what} keeps {listed(kept)}. {CANNOT_TELL}")
        elif difference is not None and (kept or world is None):
            cause = f" The reset keeps {listed(kept)}." if kept else ""
            yield problem(
                f"After a reset of {what}, an episode depends on what came before ({difference})."
                f"{cause} Set all of an episode's state in reset_world_at, for any env_index."
            )
            return
        elif kept:
            notes.append(f"A reset of {what} keeps {listed(kept)}, to no effect in {steps} steps.")
    yield (
        note(notes[0]) if notes else ok("After a reset, nothing is left of the episode before it.")
    )


def _unlike(player: Worlds, paired: Worlds, world: int | None) -> list[str]:
    own, other = holdings(player), holdings(paired)
    return own.unlike(other) if world is None else own.rows_unlike(other, only(world))


def check_batched_reset(make: Make, steps: int) -> Iterator[Finding]:
    others = ~only(0)
    with Player(make) as player, Player(make) as paired:
        is_used, player.envs.batched_reset = player.envs.batched_reset, True
        for one in (player, paired):
            one.play(FIRST_STEPS, restarts=False)
        before, shared = holdings(player), dict[str, None]()
        for _ in range(6):  # A goal that is drawn may happen to be the same one.
            player.restart(~others)
            shared |= dict.fromkeys(before.shared_unlike(holdings(player)))
        for one in (player, paired):
            one.reseed()
        plays = [one.play(steps, seed=1, restarts=False) for one in (player, paired)]
    difference = first_difference(plays[0], plays[1], others)
    cause = f"a reset of all worlds changes {listed(list(shared))}, which has no row for each"
    if not shared:
        cause = f"the others go on differently ({difference})"
    if difference is None and not shared:
        yield _safe_in_batches(make, steps, is_used)
    elif not (shared or drew_alike(player, paired)):
        yield note(f"If finished worlds are reset together, {cause}. {CANNOT_TELL}")
    elif not is_used:
        yield note(f"Finished worlds cannot be reset together, because {cause}.")
    elif difference is None:
        yield note(f"batched_reset is set, and {cause}. That changed nothing in {steps} steps.")
    else:
        yield problem(f"batched_reset is set, but is not safe: {cause}.")


def _safe_in_batches(make: Make, steps: int, is_used: bool) -> Finding:
    found = f"Resetting finished worlds together changed nothing in the others in {steps} steps."
    if is_used:
        return ok(found)
    if names := drawn_for_all(make):
        return note(f"Finished worlds that were reset together would share {listed(names)}.")
    return note(f"{found} It is faster: set batched_reset = True.")
