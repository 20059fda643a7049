"""The actors, critics and stages of the policy-gradient recipes, from the settings."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, cast

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.objectives.value import GAE, ValueEstimatorBase

from truestep.components import Critic, SetupError, Spaces
from truestep.components.compile.advantages import CompiledAdvantages
from truestep.components.compile.effort import effort_for
from truestep.components.data.collector import initial_state
from truestep.components.envs.actions import ActionLayout
from truestep.components.networks.actor import Actor
from truestep.components.networks.agent_inputs import AllAgents
from truestep.components.networks.critic import AllGroupsEncoder
from truestep.components.networks.encoder import Encoder, Network
from truestep.components.networks.memory import Cell, default_cell
from truestep.components.networks.preprocessor import Preprocessor
from truestep.components.networks.two_headed import TwoHeadedActor
from truestep.components.notices import notice
from truestep.components.optim.schedules import Schedule
from truestep.components.policies.adapter import (
    example_inputs,
    names_read,
    not_given,
    require_some_input,
)
from truestep.components.policies.on_policy import has_exact_entropy, make_ready, require_repeatable
from truestep.components.stages.advantages import Advantages
from truestep.components.stages.sequences import CriticMemory, Sequences
from truestep.components.state.seeding import RandomStream
from truestep.pipelines import Run
from truestep.pipelines.groups import state_space
from truestep.pipelines.stages import Stage, flatten_time
from truestep.recipes.parts.groups import Roster
from truestep.recipes.parts.networks import (
    OwnActor,
    make_encoder,
    needs_head,
    own_module,
    usual_network,
    with_preprocessor,
)
from truestep.recipes.parts.players import make_player
from truestep.recipes.settings import OnPolicySettings, Settings
from truestep.recipes.settings.on_policy import SingleAgentSettings, VmasSettings
from truestep.recipes.settings.shared import TeamSettings


def make_actor(
    run: Run,
    config: OnPolicySettings,
    spaces: Spaces,
    encoder: Network | None,
    memory: Cell | None = None,
) -> Actor:
    """A stochastic actor, for a policy gradient."""
    actor = Actor(
        make_encoder(run, config, spaces, encoder),
        spaces,
        share_parameters=config.one_network_per_group,
        memory=actor_cell(config, memory),
        **_gaussian_options(config, spaces),
    )
    actor.to(run.device)
    return actor


def _gaussian_options(config: OnPolicySettings, spaces: Spaces) -> dict[str, Any]:
    if not ActionLayout(spaces.action).continuous:
        return {}
    return {"initial_std": config.initial_std, "squash": config.squash_actions}


def _two_headed_actor(
    run: Run, config: OnPolicySettings, spaces: Spaces, network: Network, others: Mapping[str, Any]
) -> Actor:
    for name, part in others.items():
        if part is not None:
            raise SetupError(f"network gives the policy and the value, so it cannot go with {name}")
    preprocessor, plain = with_preprocessor(run, config, spaces, network, "actor")
    actor = TwoHeadedActor(preprocessor, plain, spaces, **_gaussian_options(config, spaces))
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
    network: Network | None = None,
) -> Any:
    """The user's actor or two-headed network, or else the usual actor on their encoder."""
    if network is not None:
        others = {"actor": actor, "encoder": encoder, "memory": memory or config.memory}
        made: Any = _two_headed_actor(run, config, spaces, network, others)
    elif actor is None:
        made = make_actor(run, config, spaces, encoder, memory)
    else:
        made = _own_actor(run, config, spaces, own_module(actor, spaces, encoder), memory)
    if learns:
        example = example_inputs(spaces).update(initial_state(made, 2)).to(run.device)
        try:
            with RandomStream(run.seed("lazy layers")).active():
                _make_ready(config, made, example, is_own=actor is not None)
        except KeyError as error:
            if names_read(made) <= set(example.keys()):
                raise
            raise not_given(made, spaces, example.keys()) from error
    return made


def choose_group_actor(run: Run, config: VmasSettings, name: str, roster: Roster) -> Any:
    """A group's player, if others play it, and else what `choose_actor` makes of its parts."""
    spaces, swaps = roster.spaces[name], roster.swaps[name]
    return make_player(run, config, name, spaces) or choose_actor(
        run, config, spaces, swaps["actor"], swaps["encoder"], swaps["memory"], not config.frozen
    )


def _own_actor(
    run: Run, config: OnPolicySettings, spaces: Spaces, module: Any, memory: Cell | None
) -> nn.Module:
    if memory is not None or config.memory is not None:
        raise SetupError(
            "memory cannot be added to an actor of your own. Pass its layers as encoder= and its "
            "recurrent module as memory=."
        )
    if not isinstance(module, TensorDictModuleBase) and not hasattr(module, "in_keys"):
        raise SetupError(
            f"actor must be a TensorDict module, such as a ProbabilisticActor, but is a "
            f"{type(module).__name__}. A plain network goes in as encoder=."
        )
    if not hasattr(module, "spaces"):
        module.spaces = spaces
    return cast(nn.Module, module.to(run.device))


def _make_ready(
    config: OnPolicySettings, actor: Any, example: TensorDictBase, is_own: bool
) -> None:
    if is_own:
        require_some_input(actor, actor.spaces)
        make_ready(actor, example)
    if Run.resuming.get():
        return
    require_repeatable(actor, example)
    if is_own and config.entropy_coeff != 0 and not has_exact_entropy(actor, example):
        notice(
            "The actor's distribution has no entropy(), so TorchRL estimates it from draws, which "
            "differ with how the rows are split."
        )


def make_critic(
    run: Run,
    config: SingleAgentSettings,
    actor: Any,
    network: Network | None,
    memory: Cell | None = None,
) -> Critic:
    """A single agent's critic, on the actor's encoder or on one of its own."""
    same_inputs = config.actor_observations == config.critic_observations and network is None
    if isinstance(actor, TwoHeadedActor):
        if not same_inputs or config.share_encoder is False:
            raise SetupError("network gives the value, so there can be no critic apart from it")
        return actor.make_critic()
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


def _positions_by_group(run: Run, groups: Iterable[str]) -> dict[str, str | tuple[int, ...]] | None:
    """Where each group's own settings say that its positions are, if all of them say."""
    config = cast(Settings, run.config)
    given = {name: config.for_group(name).where_positions_are for name in groups}
    known = {name: where for name, where in given.items() if where is not None}
    return known if known == given else None


def actor_cell(config: OnPolicySettings, own: Cell | None) -> Cell | None:
    """The user's `own` cell, or else the one that the settings name, if any."""
    if own is not None:
        return own
    return None if config.memory is None else default_cell(config.memory, config.memory_size)


def critic_cell(config: OnPolicySettings, own: Cell | None) -> Cell | None:
    """A cell like the actor's. Only a learning group has one, so its settings are checked here."""
    cell = actor_cell(config, own)
    if cell is not None:
        _report_shortened_sequences(config)
    if own is not None:
        _refuse_miscounted_updates(config)
    return copy.deepcopy(cell) if isinstance(cell, nn.Module) else cell


def _report_shortened_sequences(config: OnPolicySettings) -> None:
    length = config.row_sizes(sequences=True).length
    if length < config.sequence_length and "sequence_length" in config.chosen():
        notice(
            f"sequence_length is {config.sequence_length}, but a rollout has only {length} steps, "
            "so no gradient reaches further back. Raise frames_per_batch, or lower num_envs."
        )


def _refuse_miscounted_updates(config: OnPolicySettings) -> None:
    """Durations were derived from the settings, which do not know of a cell given in Python."""
    assumed = config.length_in("updates")
    true = config.replace(memory="gru").length_in("updates")
    for name, value in config:
        in_updates = isinstance(value, Schedule) and value.clock == "updates"
        if in_updates and not Run.resuming.get() and assumed != true and value.duration == assumed:
            raise SetupError(
                f"The schedule of {name} lasts {assumed:,} updates, but with memory= the run makes "
                f"{true:,}. Give the schedule that duration."
            )


def make_stages(
    run: Run, config: OnPolicySettings, critic: Critic, count_masked: bool = False
) -> list[Stage]:
    """From a collected batch to rows with the advantages of GAE."""
    estimator = GAE(
        gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, vectorized=False
    )
    return stages_around(run, config, critic, estimator, count_masked)


def stages_around(
    run: Run,
    config: OnPolicySettings,
    critic: Critic,
    estimator: ValueEstimatorBase,
    count_masked: bool = False,
) -> list[Stage]:
    """`Advantages` by this estimator, and then rows: frames, or with memory sequences."""
    advantages = (CompiledAdvantages if effort_for(config.compile) else Advantages)(
        critic,
        estimator,
        standardize=config.standardize_advantages,
        normalize_rewards=config.normalize_rewards,
        chunk_size=config.micro_batch_size,
        ranks=run.ranks,
        count_masked=count_masked,
    )
    if critic.memory is None:
        return [advantages, flatten_time]
    length = config.row_sizes(sequences=True).length
    return [CriticMemory(critic, config.micro_batch_size), advantages, Sequences(length)]
