"""The losses that a recipe adds to its own."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn
from torchrl.objectives import A2CLoss, ClipPPOLoss

from truestep.components import (
    Actor,
    InverseDynamicsLoss,
    SetupError,
    Term,
)
from truestep.components.networks.actor import SHARED_FEATURES
from truestep.pipelines import Run
from truestep.pipelines.settings.loops import OffPolicyLoopSettings
from truestep.recipes.settings import (
    Settings,
)

ExtraLosses = Callable[[Any], Mapping[str, nn.Module | Term]]
"""Makes losses by name from the actor, whose `encoder` they can share."""

# TorchRL's default for the critic is smooth L1, where the papers use the squared error. Its
# functional mode and its explained variance only cost time here. Advantages are standardised
# once for the whole batch.
PPO_OPTIONS = {
    "loss_critic_type": "l2",
    "functional": False,
    "log_explained_variance": False,
    "normalize_advantage": False,
}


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
    joined = dict(losses)
    if config.inverse_dynamics_weight != 0:
        inverse = InverseDynamicsLoss(encoder_of(actor), actor.spaces.action, allow_one_hot=True)
        if isinstance(config, OffPolicyLoopSettings) and config.n_step > 1:
            inverse.set_keys(next_observation="successor")
        joined["inverse_dynamics"] = Term(
            inverse.to(run.device), config.inverse_dynamics_weight, every=actor_every
        )
        if isinstance(actor, Actor):
            terms = {name: x if isinstance(x, Term) else Term(x) for name, x in joined.items()}
            encode_once(actor, terms.values())
            joined = dict(terms)
    return with_extra_losses(run, config, joined, actor, extra)


def encoder_of(actor: Any) -> Any:
    """The encoder that inverse dynamics trains."""
    if not hasattr(actor, "encoder"):
        raise SetupError("inverse_dynamics_weight needs an actor with an `encoder` attribute")
    if getattr(actor.encoder, "out_features", None) == 0:
        raise SetupError("inverse dynamics trains a trunk, but the network's heads share no layer")
    return actor.encoder


def encode_once(actor: nn.Module, terms: Collection[Term]) -> None:
    """Let the policy's loss and inverse dynamics share one pass of the actor's encoder.

    That holds only for losses which are known to run no other actor, and this one on no other
    input.
    """
    if not isinstance(actor, Actor):
        return
    *_, inverse = (term.loss for term in terms if isinstance(term.loss, InverseDynamicsLoss))
    for term in terms:
        is_known = type(term.loss) in (ClipPPOLoss, A2CLoss) and term.loss.actor_network is actor
        if term.shared is None and (is_known or term.loss is inverse):
            term.shared = inverse.add_features
            # TorchRL's A2C loss hands the actor only its in_keys.
            if isinstance(term.loss, A2CLoss) and SHARED_FEATURES not in actor.in_keys:
                actor.in_keys = [*actor.in_keys, SHARED_FEATURES]


def with_extra_losses(
    run: Run,
    config: Settings,
    losses: Mapping[str, nn.Module | Term],
    actor: Any,
    extra: ExtraLosses | None,
) -> dict[str, nn.Module | Term]:
    """The recipe's losses, and then those that the user's `extra` makes from the actor."""
    joined = dict(losses)
    for name, loss in _extra_losses(extra, actor).items():
        if name in losses:
            raise SetupError(f"extra_losses: the name {name!r} is taken by one of the recipe's")
        term = joined[name] = loss if isinstance(loss, Term) else Term(loss)
        term.weight = config.with_duration(f"the weight of {name!r}", term.weight)
        term.loss.to(run.device)
    return joined


def _extra_losses(make: ExtraLosses | None, actor: Any) -> Mapping[str, nn.Module | Term]:
    if make is None:
        return {}
    made = make(actor) if callable(make) else None
    if not isinstance(made, Mapping):
        raise SetupError("extra_losses must be a function like lambda actor: {'name': loss}")
    return made
