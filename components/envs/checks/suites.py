"""The checks that each kind of environment gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from truestep.components.envs.checks import general
from truestep.components.envs.checks.player import Finding, Verdict, note, problem
from truestep.components.envs.gymnasium.envs import GymEnvs
from truestep.components.envs.gymnasium.factory import make_gym_env
from truestep.components.envs.pettingzoo.envs import PettingZooEnvs
from truestep.components.envs.team_kinds import EnvKind, kind_of_env
from truestep.components.errors import SetupError, TruestepError

Source = str | Callable[..., Any]
Check = Callable[[Any, int], Iterable[Finding]]

_FEWEST_STEPS, _MOST_STEPS = 2, 10_000
_COPIES = 4


class _Suite(NamedTuple):
    """
    Attributes:
        make: Makes a batch of the environment.
        of_one: The checks that look at one batch.
        of_pairs: Those that compare two batches with the same seed.
    """

    make: Callable[..., Any]
    of_one: list[Check]
    of_pairs: list[Check]


def run_checks(
    env: Source, kwargs: dict[str, Any], steps: int, continuous_actions: bool
) -> Iterator[Finding]:
    """What `check_env` finds without compiling."""
    if not _FEWEST_STEPS <= steps <= _MOST_STEPS:
        raise SetupError(f"steps must be from {_FEWEST_STEPS} to {_MOST_STEPS:,}, but got {steps}")
    suite = _suite(env, kwargs, continuous_actions)
    try:
        yield from _findings(suite, steps)
    except TruestepError as error:
        # A bare name is a library's, and an error without a cause did not arise in a user's code.
        is_name = isinstance(env, str) and ":" not in env
        if isinstance(error, SetupError) and (is_name or error.__cause__ is None):
            raise
        yield problem(f"It fails: {error}")  # The other checks would only say the same.


def _findings(suite: _Suite, steps: int) -> Iterator[Finding]:
    yield from general.check_results(suite.make, steps)
    (seed,) = general.check_seed(suite.make, steps)
    yield seed
    if seed.verdict is Verdict.OK:
        for check in suite.of_pairs:
            yield from check(suite.make, steps)
    else:
        yield note("Until a seed repeats, resets and resuming cannot be checked.")
    for check in suite.of_one:
        yield from check(suite.make, steps)


def _suite(env: Source, kwargs: dict[str, Any], continuous_actions: bool) -> _Suite:
    kind = kind_to_check(env, kwargs)
    if kind is EnvKind.VMAS:
        return _scenario_suite(env, kwargs, continuous_actions)
    make: Callable[..., Any]
    if kind is EnvKind.GYMNASIUM:
        name = getattr(env, "__name__", str(env))
        make = partial(GymEnvs, partial(make_gym_env, env, kwargs), _COPIES, name=name)
    elif kind in (EnvKind.PETTINGZOO, EnvKind.FARAMA):
        replays = kind is EnvKind.FARAMA
        make = partial(PettingZooEnvs, env, _COPIES, env_kwargs=kwargs, replay_episodes=replays)
    else:
        raise SetupError(f"{kind.value} is for TorchRL's check_env_specs to check")
    resume = partial(general.check_resume, replaying=partial(make, replay_episodes=True))
    return _Suite(make, [general.check_starts], [resume, general.check_reset_is_whole])


def _scenario_suite(scenario: Source, kwargs: dict[str, Any], continuous_actions: bool) -> _Suite:
    # These import VMAS.
    from truestep.components.envs.checks import (
        paired_envs,
        scenario_resets,
        scenario_worlds,
    )

    of_one: list[Check] = [
        scenario_worlds.check_starts,
        scenario_worlds.check_single_world,
        scenario_worlds.check_unused_arguments,
    ]
    of_pairs: list[Check] = [
        general.check_resume,
        scenario_resets.check_reset_of_one,
        scenario_resets.check_reset_is_whole,
        scenario_worlds.check_worlds_are_separate,
        scenario_resets.check_batched_reset,
    ]
    return _Suite(
        partial(paired_envs.make_worlds, scenario, kwargs, continuous_actions), of_one, of_pairs
    )


def kind_to_check(env: Source, kwargs: Mapping[str, Any]) -> EnvKind:
    """Gymnasium's ids end in a version, as ale_py:ALE/Pong-v5 does, but users may omit it."""
    if isinstance(env, str) and ".py:" not in env:
        names = {spec.name.casefold() for spec in gymnasium.registry.values()}
        if "-" in env or env in gymnasium.registry or env.casefold() in names:
            return EnvKind.GYMNASIUM
    return kind_of_env(env, kwargs)
