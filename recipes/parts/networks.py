"""Encoders, from the settings."""

from collections.abc import Callable
from functools import partial

from torch import nn

from truestep.components import (
    Encoder,
    Preprocessor,
    SetupError,
    Spaces,
)
from truestep.components.networks.attention import AttentionNetwork
from truestep.components.networks.encoder import Network, default_network
from truestep.components.networks.preprocessor import KeepStructure, StructuredPreprocessor
from truestep.pipelines import Run
from truestep.recipes.settings import (
    Settings,
)
from truestep.recipes.settings.shared import GroupNetworkSettings


def make_encoder(
    run: Run, config: Settings, spaces: Spaces, network: Network | None, role: str = "actor"
) -> Encoder:
    """An encoder of the observations that the "actor" or the "critic" is given."""
    return Encoder(
        *with_preprocessor(run, config, spaces, network, role),
        agents=spaces.agents,
        share_parameters=config.one_network_per_group,
        positions=_positions_for(config, role, network),
    )


def with_preprocessor(
    run: Run, config: Settings, spaces: Spaces, network: Network | None, role: str
) -> tuple[Preprocessor, Network]:
    """The preprocessor that goes before the user's network or the usual one, and that network."""
    if role == "actor" and not Run.resuming.get():
        _refuse_unread_entries(run)
    if isinstance(network, KeepStructure):
        return make_preprocessor(run, config, spaces, role, structured=True), network.network
    return make_preprocessor(run, config, spaces, role), network or usual_network(config, role)


def _refuse_unread_entries(run: Run) -> None:
    unread = getattr(run.envs, "unread", None)
    if unread and getattr(run.config, "unread_entries", "ignore") == "refuse":
        raise SetupError(
            f'the environment gives {unread} beside "observation", which is all that the networks '
            "read. Join them with CatTensors, or if the policy can do without them, set "
            "unread_entries: ignore."
        )


def _positions_for(
    config: Settings, role: str, network: Network | None
) -> str | tuple[int, ...] | None:
    if network is None and config.radius_of(role) is None:
        return None
    return config.where_positions_are


def usual_network(config: Settings, role: str) -> Network:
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
    run: Run, config: Settings, spaces: Spaces, role: str, structured: bool = False
) -> Preprocessor:
    entries = config.observations_of(role)
    has_ids = (
        isinstance(config, GroupNetworkSettings) and config.share_parameters and config.agent_ids
    )
    if has_ids and structured:
        raise SetupError("agent_ids follow a vector, which KeepStructure does not make")
    try:
        preprocessor = (
            StructuredPreprocessor(spaces.observation, entries=entries)
            if structured
            else Preprocessor(
                spaces.observation,
                normalize=config.normalize_observations,
                entries=entries,
                agent_ids=(spaces.agents or 0) if has_ids else 0,
            )
        )
    except SetupError as error:
        raise SetupError(f"{role}_observations: {error}") from None
    if preprocessor.has_images:
        run.use_all_cores()
    return preprocessor


def needs_head(config: Settings, network: Network | None) -> bool:
    """A user's network with one output gives the value itself. The default layers never do."""
    return network is None and config.behavior_version > 1


OwnActor = nn.Module | Callable[[Spaces], nn.Module]
"""A TorchRL actor, or a function that makes one from an agent's spaces."""


def own_module(actor: OwnActor, spaces: Spaces, encoder: Network | None) -> nn.Module:
    if encoder is not None:
        raise SetupError("actor and encoder were both given, but an actor brings its own encoder")
    return actor if isinstance(actor, nn.Module) else actor(spaces)
