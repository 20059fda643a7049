"""Q networks, from the settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from truestep.components import Preprocessor, SetupError, Spaces
from truestep.components.networks.critic import Critic
from truestep.components.networks.encoder import Encoder, Network, default_network
from truestep.components.networks.q_value import (
    AttendedTeammates,
    JoinedTeammates,
    QValue,
    TeamContext,
)
from truestep.components.optim.copied_networks import refuse_shared_parameters
from truestep.pipelines import Run
from truestep.pipelines.groups import JointState
from truestep.recipes.parts.groups import counts_inactive
from truestep.recipes.parts.networks import make_preprocessor, needs_head
from truestep.recipes.settings import Settings, TeamSettings


def make_q_values(
    run: Run, config: Settings, actor: Any, network: Network | None, count: int, quantiles: int = 1
) -> list[QValue]:
    """Separately initialised Q networks: given only one, TorchRL would draw new weights for it."""
    preprocessor = make_preprocessor(run, config, actor.spaces, "critic")
    return _q_values(run, config, actor, network, preprocessor, [None] * count, quantiles)


def make_state_value(run: Run, config: Settings, q_value: QValue) -> Critic:
    """A network for "state_value" beside the Q networks, as TorchRL's `IQLLoss` takes."""
    layers = default_network(config.hidden_sizes, config.activation)
    # With the Q networks' own preprocessor, whose statistics the run keeps up to date.
    critic = Critic(Encoder(q_value.preprocessor, layers), always_head=True)
    critic.to(run.device)
    return critic


def make_group_q_values(
    run: Run,
    config: TeamSettings,
    groups: Mapping[str, Spaces],
    name: str,
    actor: Any,
    network: Network | None,
    count: int,
) -> list[QValue]:
    """A group's Q networks, which value each agent by itself or, if centralised, among all."""
    preprocessor = make_preprocessor(run, config, groups[name], "critic")
    contexts = [_context(config, groups, name, preprocessor) for _ in range(count)]
    return _q_values(run, config, actor, network, preprocessor, contexts)


def _context(
    config: TeamSettings, groups: Mapping[str, Spaces], name: str, observation: Preprocessor
) -> TeamContext | None:
    own, others = groups[name], [group for other, group in groups.items() if other != name]
    space = JointState(groups).space
    state = Preprocessor(space, normalize=config.normalize_observations, key="state")
    if config.critic_network == "mlp":
        return (
            TeamContext(JoinedTeammates(own), state, others) if config.centralized_critic else None
        )
    if not config.share_parameters:
        raise SetupError("critic_network: attention needs share_parameters: true")
    width = config.hidden_sizes[0] if config.hidden_sizes else 64
    teammates = AttendedTeammates(
        own, observation, width, config.activation, sees_actions=config.centralized_critic
    )
    if config.centralized_critic and (others or own.state is not None):
        return TeamContext(teammates, state, others)
    return TeamContext(teammates, None)


def _q_values(
    run: Run,
    config: Settings,
    actor: Any,
    network: Network | None,
    preprocessor: Preprocessor,
    contexts: list[TeamContext | None],
    quantiles: int = 1,
) -> list[QValue]:
    if len(contexts) > 1 and isinstance(network, nn.Module):
        raise SetupError("critic: pass a function that makes the network, since there are several")
    q_values = [
        QValue(
            preprocessor,
            actor.layout,
            network or default_network(config.hidden_sizes, config.activation),
            always_head=needs_head(config, network),
            copy_network=False,
            agents=actor.spaces.agents,
            share_parameters=config.one_network_per_group,
            context=context,
            quantiles=quantiles,
            values_inactive=actor.spaces.marks_active and counts_inactive(config),
        )
        for context in contexts
    ]
    refuse_shared_parameters(actor, q_values)
    return [q_value.to(run.device) for q_value in q_values]
