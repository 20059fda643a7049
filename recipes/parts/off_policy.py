"""The actors of SAC, TD3 and DDPG, their exploration and their noise, from the settings."""

from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Box
from torch import nn

from truestep.components import (
    CategoricalActor,
    DeterministicActor,
    Explorer,
    Policy,
    RowNoise,
    Schedule,
    SetupError,
    Spaces,
    SquashedGaussianActor,
    Stepper,
)
from truestep.components.losses.other_groups import Acting, OtherActions
from truestep.components.networks.encoder import Network
from truestep.components.networks.off_policy import OffPolicyActor
from truestep.components.policies.module_actors import as_off_policy_actor
from truestep.pipelines import Run
from truestep.pipelines.env_sources.players import fixed_player
from truestep.recipes.parts.networks import make_encoder
from truestep.recipes.parts.own_actor import OwnActor
from truestep.recipes.settings import NetworkSettings, TeamSettings
from truestep.recipes.settings.off_policy import TD3Settings


def make_off_policy_actor(
    run: Run,
    config: NetworkSettings,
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
        made = as_off_policy_actor(_module(actor, spaces, encoder), spaces)
    if made.is_stochastic and not stochastic:
        raise SetupError("actor: TD3 and DDPG need a deterministic one, such as TorchRL's Actor")
    if stochastic and not made.is_stochastic:
        raise SetupError("actor: SAC needs a ProbabilisticActor with TanhNormal or a Categorical")
    made.to(run.device)
    return made


def _module(actor: OwnActor, spaces: Spaces, encoder: Network | None) -> nn.Module:
    if encoder is not None:
        raise SetupError("actor and encoder were both given, but an actor brings its own encoder")
    return actor if isinstance(actor, nn.Module) else actor(spaces)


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
        if player := fixed_player(own, spaces):
            actors[name] = player
        elif own.frozen and actor is not None:
            actors[name] = _frozen(_module(actor, spaces, encoder), spaces).to(run.device)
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
