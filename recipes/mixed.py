"""A run whose groups have different recipes, as in `groups: {predators: {recipe: maddpg}}`.

Each recipe's own `make_learner` makes its groups' learners. Every off-policy one has a buffer of
its own, with all groups' entries in it.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from truestep.components import GroupPolicy, SetupError, make_collector
from truestep.pipelines import Learner, Pipeline, Run
from truestep.pipelines.runs.origin import load_recipe
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.pipelines.training.replay import Replay
from truestep.recipes import parts
from truestep.recipes.catalog import varied_by
from truestep.recipes.settings.off_policy import QLearningSettings, SACSettings
from truestep.recipes.settings.on_policy import OnPolicySettings, VmasSettings
from truestep.recipes.settings.shared import GroupNetworkSettings

_PARTS = ("actor", "encoder", "critic", "memory", "mixer", "optimizer", "extra_losses")


def assemble(
    run: Run,
    envs: EnvBase,
    roster: parts.Roster,
    make_learner: Callable[..., Learner],
    buffer: ReplayBuffer | None = None,
) -> Pipeline:
    """`make_learner` is that of the run's own recipe, for the groups that name no other."""
    if buffer is not None:
        raise SetupError("buffer: groups with different recipes each have one, from the settings")
    config = cast(GroupNetworkSettings, run.config)
    settings: dict[str, Any] = {name: config.for_group(name) for name in roster.spaces}
    makers = {name: _maker(config, name, roster) or make_learner for name in settings}
    roster.swaps = {name: {**dict.fromkeys(_PARTS), **own} for name, own in roster.swaps.items()}
    for name, own in settings.items():
        own.replace(members=None).require_trainable()
        _add_actor(run, own, name, roster)
    policy = GroupPolicy(roster.actors | roster.explorers)

    learners = {}
    for name, own in settings.items():
        if isinstance(own, OnPolicySettings):
            learners[name] = makers[name](run, own, name, roster)
        else:
            rows = parts.make_buffer(own, squared_errors=not isinstance(own, SACSettings))
            learners[name] = makers[name](run, own, name, roster, rows)
    replays = [
        _replay_for(run, name, learners, roster)
        for name in roster.explorers
        if learners[name].stepper is not None
    ]

    # An on-policy learner takes each iteration's frames at once, and the others then do too.
    frames = config.iteration_frames
    if not any(isinstance(own, OnPolicySettings) for own in (config, *settings.values())):
        frames = cast(OffPolicyLoopSettings, config).collection_frames
    collector = make_collector(envs, policy, run.local_frames(frames), compile=config.compile)
    return Pipeline(run, collector, learners, replays)


def _maker(config: GroupNetworkSettings, name: str, roster: parts.Roster) -> Any:
    recipe = config.recipe_of(name)
    if recipe is None:
        return None
    module = load_recipe(varied_by(recipe))
    taken = inspect.signature(load_recipe("mappo").build if recipe == "happo" else module.build)
    for argument, part in roster.swaps[name].items():
        if part is not None and argument not in taken.parameters:
            raise SetupError(
                f"{argument}: the group {name!r} has the recipe {recipe}, which takes none"
            )
    return module.make_learner


def _add_actor(run: Run, config: Any, name: str, roster: parts.Roster) -> None:
    if isinstance(config, VmasSettings):
        roster.actors[name] = parts.choose_group_actor(run, config, name, roster)
    elif isinstance(config, QLearningSettings):
        parts.add_q_actor(run, config, name, roster)
    else:
        own, stochastic = {name: roster.spaces[name]}, isinstance(config, SACSettings)
        actors = parts.make_off_policy_actors(run, config, own, roster.swaps, stochastic=stochastic)
        roster.actors |= actors
        roster.explorers |= {} if config.frozen else parts.make_explorers(run, actors)


def _replay_for(
    run: Run, name: str, learners: Mapping[str, Learner], roster: parts.Roster
) -> Replay:
    trained = [group for group, one in learners.items() if name in (group, one.trained_by)]
    # The other groups' entries are stored too, for a centralised critic or a mixer.
    stored = {
        group: one if group in trained else Learner(actor=one.actor)
        for group, one in learners.items()
    }
    return Replay(run, stored, {group: roster.explorers[group] for group in trained}, name)
