"""The checks that each kind of environment gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium

from truestep.components.checking import general
from truestep.components.checking.findings import Finding, problem
from truestep.components.envs.gym_envs import GymEnvs
from truestep.components.envs.gym_factory import make_gym_env
from truestep.components.envs.team_kinds import EnvKind, kind_of_env
from truestep.components.envs.zoo_envs import PettingZooEnvs
from truestep.components.errors import SetupError, TruestepError

Source = str | Callable[..., Any]
Check = Callable[[Any, int], Iterable[Finding]]

_FEWEST_STEPS, _MOST_STEPS = 2, 10_000


def check_env(
    env: Source,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    steps: int = 50,
    continuous_actions: bool = True,
) -> Iterator[Finding]:
    """Play an environment with random actions, and yield what is right and wrong with it.

    Args:
        env: As the setting `env`, or a class or function, for VMAS, PettingZoo or Gymnasium.
        steps: How long each trial is. What happens only later in an episode is not seen.
        continuous_actions: For a VMAS scenario.
    """
    if not _FEWEST_STEPS <= steps <= _MOST_STEPS:
        raise SetupError(f"steps must be from {_FEWEST_STEPS} to {_MOST_STEPS:,}, but got {steps}")
    make, checks = _suite(env, dict(env_kwargs or {}), continuous_actions)
    for check in (general.check_results, general.check_seed, general.check_starts, *checks):
        try:
            yield from check(make, steps)
        except TruestepError as error:
            yield problem(f"It fails: {error}")
            return  # The other checks would only say the same.


def _suite(
    env: Source, kwargs: dict[str, Any], continuous_actions: bool
) -> tuple[Callable[..., Any], list[Check]]:
    kind = _kind(env, kwargs)
    if kind is EnvKind.VMAS:
        from truestep.components.checking import scenario_uses, scenarios

        return partial(scenarios.make_worlds, env, kwargs, continuous_actions), [
            general.check_resume,
            scenarios.check_reset_of_one,
            scenarios.check_reset_is_whole,
            scenarios.check_worlds_are_separate,
            scenarios.check_batched_reset,
            scenario_uses.check_single_world,
            scenario_uses.check_unused_arguments,
            scenario_uses.check_compiling,
        ]
    make: Callable[..., Any]
    if kind is EnvKind.GYMNASIUM:
        name = getattr(env, "__name__", str(env))
        make = partial(GymEnvs, partial(make_gym_env, env, kwargs), 2, name=name)
    elif kind in (EnvKind.PETTINGZOO, EnvKind.FARAMA):
        replays = kind is EnvKind.FARAMA
        make = partial(PettingZooEnvs, env, 2, env_kwargs=kwargs, replay_episodes=replays)
    else:
        raise SetupError(f"{kind.value} is for TorchRL's check_env_specs to check")
    return make, [partial(general.check_resume, replaying=partial(make, replay_episodes=True))]


def _kind(env: Source, kwargs: Mapping[str, Any]) -> EnvKind:
    """Gymnasium's ids end in a version, as in CartPole-v1 and ale_py:ALE/Pong-v5."""
    is_id = isinstance(env, str) and ".py:" not in env and ("-" in env or env in gymnasium.registry)
    return EnvKind.GYMNASIUM if is_id else kind_of_env(env, kwargs)
