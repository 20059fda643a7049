"""The quick checks of a user's scenario, which leave no trace in the run that follows."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from truestep.components.envs.checks import general, paired_envs, scenario_resets
from truestep.components.envs.checks.player import Finding, Verdict
from truestep.components.envs.vmas.scenario import BUNDLED_SCENARIOS
from truestep.components.errors import SetupError, TruestepError
from truestep.components.notices import notice
from truestep.components.state import packing
from truestep.components.state.places import is_library
from truestep.components.state.seeding import RandomStream
from truestep.components.state.walk import Kind, kind_of
from truestep.components.user_code import load_reference

_STEPS = 2


def refuse_faulty_scenario(
    scenario: str | Callable[[], Any], kwargs: Mapping[str, Any], continuous_actions: bool
) -> None:
    """A scenario that fails outright is left to the run, which says why."""
    if scenario in BUNDLED_SCENARIOS:
        return
    try:
        factory = load_reference(scenario) if isinstance(scenario, str) else scenario
        with RandomStream(0).active(), _variables_put_back(factory):
            findings = list(_quick_checks(factory, kwargs, continuous_actions))
    except TruestepError:
        return
    name = getattr(factory, "__name__", scenario)
    for finding in findings:
        if finding.verdict is not Verdict.PROBLEM:
            continue
        text = f"The scenario {name} has a problem. {finding.text} `truestep check` tests more."
        if finding is findings[0]:  # A seed that does not repeat leaves what is learnt right.
            notice(text)
        else:
            raise SetupError(f"{text} If this is intended, set check_scenario: false.")


def _quick_checks(
    factory: Callable[[], Any], kwargs: Mapping[str, Any], continuous_actions: bool
) -> Iterator[Finding]:
    make = partial(paired_envs.make_worlds, factory, kwargs, continuous_actions)
    first, second = make(), make()
    if first.scenario is second.scenario:
        return  # There can be no paired envs.
    seed = list(general.check_seed(make, _STEPS))
    yield from seed
    if seed[0].verdict is Verdict.OK:  # Otherwise paired envs differ by themselves.
        yield from scenario_resets.check_reset_of_one(make, _STEPS)
        if first.batched_reset:
            yield from scenario_resets.check_batched_reset(make, _STEPS)


@contextmanager
def _variables_put_back(factory: Any) -> Iterator[None]:
    """A scenario may count, or draw from a generator, in a variable of its module or class."""
    owners = [x for x in getattr(factory, "__mro__", [factory]) if not is_library(x.__module__)]
    owners += [sys.modules[x.__module__] for x in owners if x.__module__ in sys.modules]
    held = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
    generators = [value for _, _, value in held if kind_of(value) is Kind.GENERATOR]
    states = [packing.generator_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            packing.set_generator_state(generator, state)
        for owner, name, value in held:
            if vars(owner).get(name) is not value:
                setattr(owner, name, value)
