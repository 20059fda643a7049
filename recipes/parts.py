"""Parts that several recipes make in the same way from their settings."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrl.data import LazyMemmapStorage, LazyTensorStorage

from truestep.components import (
    Actor,
    Advantages,
    CompiledStepper,
    Critic,
    Encoder,
    InverseDynamicsLoss,
    Preprocessor,
    QValue,
    RowStorage,
    Schedule,
    SetupError,
    Spaces,
    Stepper,
    Term,
    trainable_parameters,
)
from truestep.components.disk_storage import DiskStorage
from truestep.components.networks.actions import ActionLayout
from truestep.components.networks.encoder import Network as Network
from truestep.components.networks.encoder import default_network
from truestep.components.optim.copied_networks import CopiedNetworks, refuse_shared_parameters
from truestep.pipelines import Run
from truestep.pipelines.groups import state_space
from truestep.pipelines.settings.loops import LearningSettings, OffPolicyLoopSettings
from truestep.recipes.settings import (
    NetworkSettings,
    OnPolicySettings,
    Settings,
    SingleAgentSettings,
    TeamSettings,
)

ExtraLosses = Callable[[Any], Mapping[str, nn.Module | Term]]
"""Makes losses by name from the actor, whose `encoder` they can share."""
MakeOptimizer = Callable[..., torch.optim.Optimizer]
"""Called as `optimizer(parameters, lr=...)`, like the classes of `torch.optim`."""

# TorchRL's default for the critic is smooth L1, where the papers use the squared error. Its
# functional mode and its explained variance only cost time here.
PPO_OPTIONS = {"loss_critic_type": "l2", "functional": False, "log_explained_variance": False}

_OPTIMIZERS: dict[str, MakeOptimizer] = {
    "adam": partial(torch.optim.Adam, eps=1e-5, fused=True),
    "adamw": partial(torch.optim.AdamW, eps=1e-5, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, eps=1e-5, foreach=True),
    "sgd": partial(torch.optim.SGD, foreach=True),
}


def make_encoder(
    run: Run, config: NetworkSettings, spaces: Spaces, network: Network | None, role: str = "actor"
) -> Encoder:
    """An encoder of the observations that the "actor" or the "critic" is given."""
    return Encoder(
        _preprocessor(run, config, spaces, role),
        network or default_network(config.hidden_sizes, config.activation),
        agents=spaces.agents,
        share_parameters=config.one_network_per_group,
    )


def _preprocessor(run: Run, config: NetworkSettings, spaces: Spaces, role: str) -> Preprocessor:
    try:
        preprocessor = Preprocessor(
            spaces.observation,
            normalize=config.normalize_observations,
            entries=config.observations_of(role),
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


def refuse_parts_for_frozen_groups(config: TeamSettings, **parts: Any) -> None:
    """Parts that only learning uses cannot be given by name to a group that does not learn."""
    for argument, by_group in parts.items():
        if isinstance(by_group, dict):
            for group, part in by_group.items():
                if part is not None and config.for_group(group).frozen:
                    raise SetupError(f"{argument}: the group {group!r} is frozen, and needs none")


def _needs_head(config: NetworkSettings, network: Network | None) -> bool:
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
    critic = Critic(encoder, always_head=_needs_head(config, network))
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
        encoder, agents=agents, share_parameters=share, always_head=_needs_head(config, network)
    )
    critic.to(run.device)
    return critic


def make_q_values(
    run: Run, config: NetworkSettings, actor: Any, network: Network | None, count: int
) -> list[QValue]:
    """Separately initialised Q networks: given only one, TorchRL would draw new weights for it."""
    if count > 1 and isinstance(network, nn.Module):
        raise SetupError("critic: pass a function that makes the network, since there are several")
    preprocessor = _preprocessor(run, config, actor.spaces, "critic")
    head = _needs_head(config, network)
    network = network or default_network(config.hidden_sizes, config.activation)
    q_values = [
        QValue(preprocessor, actor.layout, network, always_head=head, copy_network=False)
        for _ in range(count)
    ]
    refuse_shared_parameters(actor, q_values)
    return [q_value.to(run.device) for q_value in q_values]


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


def with_auxiliary_losses(
    run: Run,
    config: Settings,
    losses: Mapping[str, nn.Module | Term],
    actor: Any,
    extra: ExtraLosses | None,
    actor_every: int = 1,
) -> dict[str, nn.Module | Term]:
    """The recipe's losses, then inverse dynamics if it has a weight, then the user's own.

    Inverse dynamics trains the actor's encoder, so it takes part in every `actor_every`-th update.
    """
    terms = {}
    if config.inverse_dynamics_weight != 0:
        if not hasattr(actor, "encoder"):
            raise SetupError("inverse_dynamics_weight needs an actor with an `encoder` attribute")
        inverse = InverseDynamicsLoss(actor.encoder, actor.spaces.action)
        if isinstance(config, OffPolicyLoopSettings) and config.n_step > 1:
            inverse.set_keys(next_observation="successor")
        terms["inverse_dynamics"] = Term(inverse, config.inverse_dynamics_weight, every=actor_every)
    for name, loss in _extra_losses(extra, actor).items():
        if name in (*losses, *terms):
            raise SetupError(f"extra_losses: the name {name!r} is taken by one of the recipe's")
        term = terms[name] = loss if isinstance(loss, Term) else Term(loss)
        term.weight = config.with_duration(f"the weight of {name!r}", term.weight)
    for term in terms.values():
        term.loss.to(run.device)
    return {**losses, **terms}


def _extra_losses(make: ExtraLosses | None, actor: Any) -> Mapping[str, nn.Module | Term]:
    if make is None:
        return {}
    made = make(actor) if callable(make) else None
    if not isinstance(made, Mapping):
        raise SetupError("extra_losses must be a function like lambda actor: {'name': loss}")
    return made


def make_optimizer(
    config: LearningSettings, parameters: Iterable[nn.Parameter], make: MakeOptimizer | None
) -> torch.optim.Optimizer:
    """The optimizer that the settings name, or the user's, at the run's learning rate."""
    rate = config.lr(config.lr.warmup) if isinstance(config.lr, Schedule) else config.lr
    if make is not None and not callable(make):
        raise SetupError(
            "optimizer: pass a class or function to call as optimizer(parameters, lr=)"
        )
    if make is not None and "optimizer" in config.chosen() and not Run.resuming.get():
        raise SetupError("optimizer was given both as a setting and to build; keep only one")
    optimizer = (make or _OPTIMIZERS[config.optimizer])(list(parameters), lr=rate)
    rates = [
        getattr(make, "keywords", {}).get("lr", rate),
        *(g["lr"] for g in optimizer.param_groups),
    ]
    if any(own != rate for own in rates):
        raise SetupError(
            "optimizer: it sets a learning rate of its own, which the setting lr would replace. "
            "Set lr in the Config; for a group that needs another rate, give it an 'lr_scale'."
        )
    return optimizer


def make_optimizers(
    config: LearningSettings,
    losses: Mapping[str, nn.Module | Term],
    make: MakeOptimizer | None,
    **named: Iterable[nn.Parameter],
) -> dict[str, torch.optim.Optimizer]:
    """An optimizer for each named set of parameters, and one called "actor" for all the others."""
    sets = {name: [p for p in found if p.requires_grad] for name, found in named.items()}
    taken = {parameter for parameters in sets.values() for parameter in parameters}
    rest = [p for p in trainable_parameters(*losses.values()) if p not in taken]
    return {
        name: make_optimizer(config, own, make) for name, own in {"actor": rest, **sets}.items()
    }


def make_stepper(
    run: Run,
    config: LearningSettings,
    losses: Mapping[str, nn.Module | Term],
    optimizer: torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer],
    **options: Any,
) -> Stepper:
    """A stepper with the run's accumulation, clipping, ranks and learning-rate schedule."""
    options = {
        "accumulate": config.accumulate,
        "micro_batch_size": config.micro_batch_size,
        "max_grad_norm": config.max_grad_norm,
        "compile": config.compile,
        "process_group": run.ranks.group,
        **options,
    }
    kind = CompiledStepper if options["compile"] else Stepper
    stepper = kind(losses, optimizer, **options)
    copies = CopiedNetworks(term.loss for term in stepper.terms.values())
    if copies.pairs:
        stepper.add_hook("copied_networks", copies, before=True)
    for each in stepper.optimizers.values():
        stepper.schedule(each, "lr", config.lr)
    return stepper


def make_storage(config: OffPolicyLoopSettings) -> LazyTensorStorage:
    """Room for raw transitions: in memory, or in files that go when the storage does."""
    if config.buffer_dir is None or Run.playing.get():
        return RowStorage(config.buffer_size)
    return DiskStorage(config.buffer_size, config.buffer_dir)


def require_fitting_buffer(config: OffPolicyLoopSettings, buffer: Any) -> None:
    """A user's buffer must not contradict the settings that were chosen for it."""
    if Run.resuming.get():
        return
    storage = buffer.storage
    if "buffer_size" in config.chosen() and config.buffer_size != storage.max_size:
        raise SetupError(
            f"buffer_size is {config.buffer_size:,}, but the buffer holds {storage.max_size:,}"
        )
    if config.buffer_dir is not None and not isinstance(storage, LazyMemmapStorage):
        raise SetupError("buffer_dir is set, but the given buffer is not kept on disk")
