"""Encoders, actors and critics, from the settings."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast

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
from truestep.components.networks.agent_inputs import AllAgents
from truestep.components.networks.attention import AttentionNetwork
from truestep.components.networks.critic import AllGroupsEncoder
from truestep.components.networks.encoder import Network, default_network
from truestep.components.networks.memory import Cell
from truestep.components.networks.structured import KeepStructure, StructuredPreprocessor
from truestep.pipelines import Run
from truestep.pipelines.groups import state_space
from truestep.recipes.parts.memory import actor_cell, critic_cell
from truestep.recipes.parts.own_actor import OwnActor, make_own_actor
from truestep.recipes.settings import (
    NetworkSettings,
    OnPolicySettings,
    SingleAgentSettings,
    TeamSettings,
    VmasSettings,
)


def make_encoder(
    run: Run, config: NetworkSettings, spaces: Spaces, network: Network | None, role: str = "actor"
) -> Encoder:
    """An encoder of the observations that the "actor" or the "critic" is given."""
    structured = isinstance(network, KeepStructure)
    return Encoder(
        make_preprocessor(run, config, spaces, role, structured),
        network.network
        if isinstance(network, KeepStructure)
        else network or usual_network(config, role),
        agents=spaces.agents,
        share_parameters=config.one_network_per_group,
        positions=_positions_for(config, role, network),
    )


def _positions_for(
    config: NetworkSettings, role: str, network: Network | None
) -> str | tuple[int, ...] | None:
    if network is None and config.radius_of(role) is None:
        return None
    return config.where_positions_are


def _positions_by_group(run: Run, groups: Iterable[str]) -> dict[str, str | tuple[int, ...]] | None:
    """Where each group's own settings say that its positions are, if all of them say."""
    config = cast(NetworkSettings, run.config)
    given = {name: config.for_group(name).where_positions_are for name in groups}
    known = {name: where for name, where in given.items() if where is not None}
    return known if known == given else None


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
    run: Run,
    config: OnPolicySettings,
    spaces: Spaces,
    encoder: Network | None,
    memory: Cell | None = None,
) -> Actor:
    """A stochastic actor, for a policy gradient."""
    options: dict[str, Any] = {"share_parameters": config.one_network_per_group}
    options["memory"] = actor_cell(config, memory)
    if ActionLayout(spaces.action).continuous:
        options |= {"initial_std": config.initial_std, "squash": config.squash_actions}
        options["entropy_before_squash"] = config.behavior_version == 1
    actor = Actor(make_encoder(run, config, spaces, encoder), spaces, **options)
    actor.to(run.device)
    return actor


def choose_actor(
    run: Run,
    config: OnPolicySettings,
    spaces: Spaces,
    actor: OwnActor | None,
    encoder: Network | None,
    memory: Cell | None = None,
    learns: bool = True,
) -> nn.Module:
    """The user's actor, or else the usual one, on the user's encoder and memory."""
    if actor is None:
        return make_actor(run, config, spaces, encoder, memory)
    if encoder is not None:
        raise SetupError("actor and encoder were both given, but an actor brings its own encoder")
    if memory is not None or config.memory is not None:
        raise SetupError(
            "memory cannot be added to an actor of your own. Pass its layers as encoder= and its "
            "recurrent module as memory=."
        )
    return make_own_actor(run, config, spaces, actor, learns)


make_group_actor = choose_actor  # Its name in the first release.


def needs_head(config: NetworkSettings, network: Network | None) -> bool:
    """A user's network with one output gives the value itself. The default layers never do."""
    return network is None and config.behavior_version > 1


def make_critic(
    run: Run,
    config: SingleAgentSettings,
    actor: Any,
    network: Network | None,
    memory: Cell | None = None,
) -> Critic:
    """A single agent's critic, on the actor's encoder or on one of its own."""
    same_inputs = config.actor_observations == config.critic_observations and network is None
    if config.share_encoder and not same_inputs:
        raise SetupError("share_encoder: the critic has its own network or its own observations")
    has_encoder = isinstance(getattr(actor, "encoder", None), Encoder)
    if config.share_encoder and not has_encoder:
        raise SetupError("share_encoder: an actor of your own has no encoder to share")
    share = config.share_encoder
    if share is None:
        share = same_inputs and has_encoder and actor.encoder.preprocessor.has_images
    encoder = actor.encoder if share else make_encoder(run, config, actor.spaces, network, "critic")
    critic = Critic(
        encoder, always_head=needs_head(config, network), memory=critic_cell(config, memory)
    )
    critic.to(run.device)
    return critic


def make_group_critic(
    run: Run,
    config: VmasSettings,
    groups: Mapping[str, Spaces],
    name: str,
    network: Network | None,
    memory: Cell | None = None,
) -> Critic:
    """A group's critic, which reads each agent's observation or, if centralised, everyone's."""
    critic = Critic(
        _group_critic_encoder(run, config, groups, name, network),
        agents=groups[name].agents,
        share_parameters=config.share_parameters,
        always_head=needs_head(config, network),
        gives_each_value=config.behavior_version > 1,
        memory=critic_cell(config, memory),
    )
    critic.to(run.device)
    return critic


def _group_critic_encoder(
    run: Run, config: TeamSettings, groups: Mapping[str, Spaces], name: str, network: Network | None
) -> Encoder | AllGroupsEncoder:
    over_agents, share = config.critic_network == "attention", config.share_parameters
    if over_agents and not share:
        raise SetupError("critic_network: attention needs share_parameters: true")
    if not config.centralized_critic or (over_agents and len(groups) == 1):
        return make_encoder(run, config, groups[name], network, "critic")
    normalize = config.normalize_observations
    if over_agents:
        positions = None if network is None else _positions_by_group(run, groups)
        agents = AllAgents({name: groups[name], **groups}, normalize=normalize, positions=positions)
        return AllGroupsEncoder(agents, network or usual_network(config, "critic"))
    return Encoder(
        Preprocessor(state_space(groups), normalize=normalize, key="state"),
        network or usual_network(config, "critic"),
        agents=None if share else groups[name].agents,
        share_parameters=share,
    )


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
