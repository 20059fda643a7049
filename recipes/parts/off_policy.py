"""The actors, explorers and buffers of the off-policy recipes, from the settings."""

import warnings
from collections.abc import Mapping
from typing import Any, cast

from gymnasium.spaces import Box
from torch import nn
from torchrl.data import LazyTensorStorage, RandomSampler, ReplayBuffer, TensorDictReplayBuffer
from torchrl.data.replay_buffers.samplers import Sampler
from torchrl.objectives import LossModule

from truestep.components import (
    CategoricalActor,
    DeterministicActor,
    Every,
    Explorer,
    LeanSoftUpdate,
    Policy,
    RowNoise,
    RowStorage,
    Schedule,
    SetupError,
    Spaces,
    SquashedGaussianActor,
    Stepper,
)
from truestep.components.data.priorities import PrioritySampler
from truestep.components.data.storage import DiskStorage
from truestep.components.losses.other_groups import Acting, OtherActions
from truestep.components.networks.action_values import EpsilonGreedy, GreedyActor, QActor
from truestep.components.networks.encoder import Network
from truestep.components.networks.memory import default_cell
from truestep.components.networks.off_policy import OffPolicyActor
from truestep.components.policies.off_policy import ModuleQActor, as_off_policy_actor
from truestep.pipelines import Run
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.recipes.parts.groups import Roster, counts_inactive
from truestep.recipes.parts.networks import OwnActor, make_encoder, own_module
from truestep.recipes.parts.players import make_player
from truestep.recipes.settings import Settings, TeamSettings
from truestep.recipes.settings.off_policy import QLearningSettings, TD3Settings
from truestep.recipes.settings.shared import GroupNetworkSettings


def make_off_policy_actor(
    run: Run,
    config: Settings,
    spaces: Spaces,
    actor: OwnActor | None,
    encoder: Network | None,
    *,
    stochastic: bool,
) -> OffPolicyActor:
    """The user's actor, or else the usual one on an encoder. SAC's is `stochastic`."""
    if actor is None:
        kind: type[OffPolicyActor] = DeterministicActor
        if stochastic:
            kind = SquashedGaussianActor if isinstance(spaces.action, Box) else CategoricalActor
        features = make_encoder(run, config, spaces, encoder)
        made = kind(features, spaces, share_parameters=config.one_network_per_group)
    else:
        made = as_off_policy_actor(own_module(actor, spaces, encoder), spaces)
    if made.is_stochastic and not stochastic:
        raise SetupError("actor: TD3 and DDPG need a deterministic one, such as TorchRL's Actor")
    if stochastic and not made.is_stochastic:
        raise SetupError("actor: SAC needs a ProbabilisticActor with TanhNormal or a Categorical")
    made.to(run.device)
    return made


def make_off_policy_actors(
    run: Run,
    config: TeamSettings,
    groups: Mapping[str, Spaces],
    swaps: Mapping[str, Mapping[str, Any]],
    *,
    stochastic: bool,
) -> dict[str, Any]:
    """Each group's actor, from its "actor" and "encoder". A frozen group's may be of any kind."""
    actors: dict[str, Any] = {}
    for name, spaces in groups.items():
        own, actor, encoder = config.for_group(name), swaps[name]["actor"], swaps[name]["encoder"]
        if player := make_player(run, own, name, spaces):
            actors[name] = player
        elif own.frozen and actor is not None:
            actors[name] = _frozen(own_module(actor, spaces, encoder), spaces).to(run.device)
        else:
            actors[name] = make_off_policy_actor(
                run, own, spaces, actor, encoder, stochastic=stochastic
            )
    return actors


def _frozen(module: nn.Module, spaces: Spaces) -> nn.Module:
    """One with weights is wrapped as if it learnt, so that `init_from` finds their names."""
    if isinstance(module, Policy) or not list(module.parameters()):
        return module
    return as_off_policy_actor(module, spaces)


def make_explorers(run: Run, actors: Mapping[str, nn.Module]) -> dict[str, Explorer]:
    """For the groups whose actors take noise. A deterministic one gets none until it is set."""
    return {
        name: Explorer(
            actor,
            noise_std=1.0 if actor.is_stochastic else 0.0,
            seed=run.seed("exploration", name, run.ranks.rank),
        )
        for name, actor in actors.items()
        if isinstance(actor, OffPolicyActor)
    }


def set_exploration_noise(config: TD3Settings, explorer: Explorer, stepper: Stepper) -> None:
    """Give the explorer `exploration_noise`, which the stepper sets anew if it is a schedule."""
    if isinstance(config.exploration_noise, Schedule):
        stepper.schedule(explorer, "noise_std", config.exploration_noise, name="exploration_noise")
    else:
        explorer.noise_std.fill_(config.exploration_noise)


def with_other_groups(
    run: Run,
    config: TeamSettings,
    noise: RowNoise,
    groups: Mapping[str, Spaces],
    name: str,
    policies: Mapping[str, Acting],
) -> RowNoise | OtherActions:
    """A term's `prepare`: its noise, and for a centralised critic the other groups' actions."""
    others = {other: spaces for other, spaces in groups.items() if other != name}
    if not (others and config.centralized_critic):
        return noise
    seed = run.seed("noise of other groups", name)
    return OtherActions(noise, others, policies, seed=seed, device=run.device)


def make_q_actor(
    run: Run,
    config: Settings,
    spaces: Spaces,
    actor: OwnActor | None = None,
    encoder: Network | None = None,
) -> GreedyActor:
    """The user's actor, such as TorchRL's `QValueActor`, or else the usual one on an encoder."""
    cell = None
    if isinstance(config, QLearningSettings) and config.memory is not None:
        cell = default_cell(config.memory, config.memory_size)
    if actor is None:
        features, share = make_encoder(run, config, spaces, encoder), config.one_network_per_group
        module: nn.Module = QActor(features, spaces, share_parameters=share, memory=cell)
    elif cell is not None:
        raise SetupError(
            "memory cannot be added to an actor of your own. Pass its layers as encoder=."
        )
    else:
        module = own_module(actor, spaces, encoder)
    greedy = module if isinstance(module, GreedyActor) else ModuleQActor(module, spaces)
    greedy.to(run.device)
    return greedy


def add_q_actor(run: Run, config: Any, name: str, roster: Roster) -> None:
    """Give a group its player or its Q actor, and if it learns an explorer."""
    spaces, swaps = roster.spaces[name], roster.swaps[name]
    roster.actors[name] = actor = make_player(run, config, name, spaces) or make_q_actor(
        run, config, spaces, swaps["actor"], swaps["encoder"]
    )
    if not config.frozen:
        seed = run.seed("exploration", name, run.ranks.rank)
        roster.explorers[name] = EpsilonGreedy(actor, seed=seed)


def mixed_together(run: Run, name: str, roster: Roster) -> list[str]:
    """The groups of this group's team that learn through a mixer."""
    config = cast(GroupNetworkSettings, run.config)
    settings: dict[str, Any] = {group: config.for_group(group) for group in roster.spaces}
    learning = [
        group
        for group, own in settings.items()
        if getattr(own, "mixing", "independent") != "independent" and not own.frozen
    ]
    groups = [group for group in config.team_of(name) if group in learning]
    for setting in ("mixing", "gamma", "n_step", "sequence_steps"):
        if len(values := {getattr(settings[group], setting) for group in groups}) > 1:
            raise SetupError(f"teams: {groups} have one mixer, but differ in {setting}: {values}")
    are_alone = all(roster.spaces[group].agents == 1 for group in learning)
    if len(learning) > 1 and are_alone and not (config.teams or Run.resuming.get()):
        raise SetupError(
            f"each of the groups {learning} has one agent, so nothing would be mixed. If they "
            f"cooperate, set teams: {{all: [{', '.join(learning)}]}}. Otherwise use iql."
        )
    for group in groups[1:]:
        swaps, own = roster.swaps[group], config.for_group(group)
        if swaps["extra_losses"] is not None or own.inverse_dynamics_weight != 0:
            raise SetupError(
                f"teams: the stepper of {groups[0]!r} trains {group!r}, so only the former can "
                "have extra_losses or an inverse_dynamics_weight"
            )
    return groups


def q_loss_options(config: QLearningSettings) -> dict[str, Any]:
    """The arguments of `QLoss`, `SequenceQLoss` and `TeamQLoss`."""
    function = {"huber": "smooth_l1", "squared": "l2"}[config.td_loss]
    options = {"gamma": config.gamma, "double": config.double_q, "loss_function": function}
    if config.sequence_steps is not None:
        options["td_lambda"] = config.td_lambda
    return options | {"count_inactive": counts_inactive(config)}


def make_target_update(config: QLearningSettings, loss: LossModule, stepper: Stepper) -> Every:
    """A hook that moves the loss's target networks by `tau`, at every n-th update."""
    with warnings.catch_warnings():
        # TorchRL takes a large tau for a mistake. Here it is how a hard copy is asked for.
        warnings.filterwarnings("ignore", "Found an eps value")
        targets = LeanSoftUpdate(loss, tau=config.tau)
    return Every(config.target_update_every, targets.step, stepper.clocks)


def make_buffer(
    config: OffPolicyLoopSettings, given: ReplayBuffer | None = None, *, squared_errors: bool = True
) -> ReplayBuffer:
    """The user's replay buffer, or else the one that the settings describe."""
    if given is not None:
        return given
    sampler = make_sampler(config, squared_errors=squared_errors)
    return TensorDictReplayBuffer(storage=make_storage(config), sampler=sampler)


def make_sampler(config: OffPolicyLoopSettings, *, squared_errors: bool = True) -> Sampler:
    """A uniform sampler, or with `prioritized_replay` a `PrioritySampler`.

    `squared_errors` says what the loss writes to "td_error". Of TorchRL's losses, SAC's write
    absolute values and the others squares.
    """
    if not config.prioritized_replay:
        return RandomSampler()
    return PrioritySampler(
        config.in_rows(config.buffer_size),
        alpha=config.priority_exponent,
        beta=config.importance_exponent,
        squared_errors=squared_errors,
    )


def make_storage(config: OffPolicyLoopSettings) -> LazyTensorStorage:
    """Room for raw transitions: in memory, or in files that go when the storage does."""
    rows = config.in_rows(config.buffer_size)
    if config.buffer_dir is None or Run.playing.get():
        return RowStorage(rows)
    return DiskStorage(rows, config.buffer_dir)
