"""Checks of the other ways in which a VMAS scenario gets used."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from truestep.components.compile.cache import has_compiler
from truestep.components.envs.checks.findings import Finding, note, ok, problem
from truestep.components.envs.checks.paired_envs import Make
from truestep.components.envs.checks.player import Player
from truestep.components.errors import SetupError, TruestepError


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


def check_compiling(make: Make, steps: int) -> Iterator[Finding]:
    if not has_compiler():
        yield note("Compiling was not tried, because there is no C++ compiler.")
        return
    with _collecting_warnings() as warnings, Player(partial(make, compile=True)) as player:
        player.play(steps)
    step = player.envs.compiled_step
    assert step is not None
    yield from map(note, warnings)
    if step.compiled_steps and not step.given_up:
        yield ok(f"With --compile, {step.compiled_steps} of {steps} steps ran as a program.")


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """What Truestep would have logged goes into the list."""
    messages, logger = [], logging.getLogger("truestep")

    def collect(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage())
        return False

    logger.addFilter(collect)
    try:
        yield messages
    finally:
        logger.removeFilter(collect)
