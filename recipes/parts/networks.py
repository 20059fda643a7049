"""Encoders, actors and critics, from the settings."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from truestep.components import (
    Actor,
    Advantages,
    Critic,
    Encoder,
    Preprocessor,
    SetupError,
    Spaces,
)
from truestep.components.networks.actions import ActionLayout
from truestep.components.networks.attention import AttentionNetwork
from truestep.components.networks.encoder import Network, default_network
from truestep.components.networks.structured import KeepStructure, StructuredPreprocessor
from truestep.pipelines import Run
from truestep.pipelines.groups import state_space
from truestep.recipes.settings import (
    NetworkSettings,
    OnPolicySettings,
    SingleAgentSettings,
    TeamSettings,
)


def make_encoder(
    run: Run, config: NetworkSettings, spaces: Spaces, network: Network | None, role: str = "actor"
) -> Encoder:
    """An encoder of the observations that the "actor" or the "critic" is given."""
    structured = isinstance(network, KeepStructure)
    has_use_for_positions = network is not None or config.radius_of(role) is not None
    return Encoder(
        make_preprocessor(run, config, spaces, role, structured),
        network.network
        if isinstance(network, KeepStructure)
        else network or usual_network(config, role),
        agents=spaces.agents,
        share_parameters=config.one_network_per_group,
        positions=config.where_positions_are if has_use_for_positions else None,
    )


def usual_network(config: NetworkSettings, role: str) -> Network:
    """The network that the settings give the "actor" or the "critic"."""
    radius = config.radius_of(role)
    if config.network_of(role) == "mlp":
        if radius is not None:
            raise SetupError("attention_radius needs actor_network: attention")
        return default_network(config.hidden_sizes, config.activation)
    if not config.one_network_per_group:
        raise SetupError(f"{role}_network: attention needs share_parameters: true")
    return partial(
        AttentionNetwork,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        radius=radius,
    )


def make_preprocessor(
    run: Run, config: NetworkSettings, spaces: Spaces, role: str, structured: bool = False
) -> Preprocessor:
    entries = config.observations_of(role)
    try:
        preprocessor = (
            StructuredPreprocessor(spaces.observation, entries=entries)
            if structured
            else Preprocessor(
                spaces.observation, normalize=config.normalize_observations, entries=entries
            )
        )
    except SetupError as error:
        raise SetupError(f"{role}_observations: {error}") from None
    if preprocessor.has_images:
        run.use_all_cores()
    return preprocessor


def make_actor(
    run: Run, config: OnPolicySettings, spaces: Spaces, encoder: Network | None
) -> Actor:
    """A stochastic actor, for a policy gradient."""
    options: dict[str, Any] = {"share_parameters": config.one_network_per_group}
    if ActionLayout(spaces.action).continuous:
        options |= {"initial_std": config.initial_std, "squash": config.squash_actions}
        options["entropy_before_squash"] = config.behavior_version == 1
    actor = Actor(make_encoder(run, config, spaces, encoder), spaces, **options)
    actor.to(run.device)
    return actor


def make_group_actor(
    run: Run,
    config: OnPolicySettings,
    spaces: Spaces,
    actor: Callable[[Spaces], nn.Module] | None,
    encoder: Network | None,
) -> nn.Module:
    """The user's actor for a group, or else the usual one on the user's encoder."""
    if actor is None:
        return make_actor(run, config, spaces, encoder)
    if encoder is not None:
        raise SetupError("actor and encoder were both given, but an actor brings its own encoder")
    return actor(spaces).to(run.device)


def needs_head(config: NetworkSettings, network: Network | None) -> bool:
    """A user's network with one output gives the value itself. The default layers never do."""
    return network is None and config.behavior_version > 1


def make_critic(
    run: Run, config: SingleAgentSettings, actor: Actor, network: Network | None
) -> Critic:
    """A single agent's critic, on the actor's encoder or on one of its own."""
    same_inputs = config.actor_observations == config.critic_observations and network is None
    if config.share_encoder and not same_inputs:
        raise SetupError("share_encoder: the critic has its own network or its own observations")
    share = config.share_encoder
    if share is None:
        share = same_inputs and actor.encoder.preprocessor.has_images
    encoder = actor.encoder if share else make_encoder(run, config, actor.spaces, network, "critic")
    critic = Critic(encoder, always_head=needs_head(config, network))
    critic.to(run.device)
    return critic


def make_group_critic(
    run: Run, config: TeamSettings, groups: Mapping[str, Spaces], name: str, network: Network | None
) -> Critic:
    """A group's critic, which reads each agent's observation or, if centralised, everyone's."""
    agents, share = groups[name].agents, config.share_parameters
    if config.centralized_critic:
        encoder = Encoder(
            Preprocessor(state_space(groups), normalize=config.normalize_observations, key="state"),
            network or default_network(config.hidden_sizes, config.activation),
            agents=None if share else agents,
            share_parameters=share,
        )
    else:
        encoder = make_encoder(run, config, groups[name], network, "critic")
    critic = Critic(
        encoder, agents=agents, share_parameters=share, always_head=needs_head(config, network)
    )
    critic.to(run.device)
    return critic


def make_advantages(
    run: Run, config: OnPolicySettings, critic: nn.Module, count_masked: bool = False
) -> Advantages:
    """The stage that estimates advantages with `critic`."""
    return Advantages(
        critic,
        gamma=config.gamma,
        gae_lambda=config.gae_lambda,
        standardize=config.standardize_advantages,
        normalize_rewards=config.normalize_rewards,
        chunk_size=config.micro_batch_size,
        ranks=run.ranks,
        clip_rewards=config.behavior_version == 1,
        count_masked=count_masked,
    )
