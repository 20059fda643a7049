"""The checks of an environment, and for a VMAS scenario whether its step can be compiled."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from truestep.components.compile.effort import obstacle
from truestep.components.envs.checks.player import Finding, Player, note, ok
from truestep.components.envs.checks.suites import kind_to_check, run_checks
from truestep.components.envs.team_kinds import EnvKind


def check_env(
    env: str | Callable[..., Any],
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    steps: int = 50,
    continuous_actions: bool = True,
    compile: bool = True,
) -> Iterator[Finding]:
    """Play an environment with random actions, and yield what is right and wrong with it.

    Args:
        env: As the setting `env`, or a class or function, for VMAS, PettingZoo or Gymnasium.
        steps: How long each trial is. What happens only later in an episode is not seen.
        continuous_actions: For a VMAS scenario.
        compile: Whether to try compiling a VMAS scenario's step, which takes most of the time.

    Raises:
        SetupError: If there is no such environment, or it does not take these arguments.
    """
    kwargs, runs = dict(env_kwargs or {}), True
    for finding in run_checks(env, kwargs, steps, continuous_actions):
        runs = not finding.text.startswith("It fails:")
        yield finding
    if compile and runs and kind_to_check(env, kwargs) is EnvKind.VMAS:
        from truestep.components.compile.vmas.worlds import VmasWorlds  # It imports VMAS.

        options: dict[str, Any] = {
            "continuous_actions": continuous_actions,
            "scenario_kwargs": kwargs,
        }
        yield from _check_compiling(partial(VmasWorlds, env, 7, compile=True, **options), steps)


def _check_compiling(make: Callable[[], Any], steps: int) -> Iterator[Finding]:
    if reason := obstacle():
        yield note(f"Compiling was not tried, because {reason}.")
        return
    with _collecting_warnings() as warnings, Player(make) as player:
        player.play(steps)
    step = player.envs.compiled_step
    assert step is not None
    yield from map(note, warnings)
    if step.compiled_steps and not step.given_up:
        yield ok(f"Compiled, {step.compiled_steps} of {steps} steps ran as a program.")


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
