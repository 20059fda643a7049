"""Optimizers and the stepper, from the settings."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from truestep.components import (
    CompiledStepper,
    Schedule,
    SetupError,
    Stepper,
    Term,
    trainable_parameters,
)
from truestep.components.compile.effort import Effort, effort_for
from truestep.components.optim.gradients import held_by
from truestep.pipelines import Run
from truestep.pipelines.settings.loops import CriticSettings, LearningSettings

MakeOptimizer = Callable[..., torch.optim.Optimizer]
"""Called as `optimizer(parameters, lr=...)`, like the classes of `torch.optim`."""

OPTIMIZERS: dict[str, MakeOptimizer] = {
    "adam": partial(torch.optim.Adam, eps=1e-5, fused=True),
    "adamw": partial(torch.optim.AdamW, eps=1e-5, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, eps=1e-5, foreach=True),
    "sgd": partial(torch.optim.SGD, foreach=True),
}


def make_optimizer(
    config: LearningSettings, parameters: Iterable[nn.Parameter], make: MakeOptimizer | None
) -> torch.optim.Optimizer:
    """The optimizer that the settings name, or the user's, at the run's learning rate."""
    rate = _first_rate(config)
    if make is not None and not callable(make):
        raise SetupError(
            "optimizer: pass a class or function to call as optimizer(parameters, lr=)"
        )
    if make is not None and "optimizer" in config.chosen() and not Run.resuming.get():
        raise SetupError("optimizer was given both as a setting and to build; keep only one")
    optimizer = (make or OPTIMIZERS[config.optimizer])(list(parameters), lr=rate)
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
    filled = {"actor": rest} | {name: own for name, own in sets.items() if own}
    return {name: make_optimizer(config, own, make) for name, own in filled.items()}


def make_stepper(
    run: Run,
    config: LearningSettings,
    losses: Mapping[str, nn.Module | Term],
    optimizer: torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer],
    *,
    critic: Iterable[nn.Parameter] | None = None,
    **options: Any,
) -> Stepper:
    """A stepper with the run's accumulation, clipping, ranks and learning-rate schedules.

    `critic` is as in `schedule_rates`.
    """
    options = {
        "accumulate": config.accumulate,
        "micro_batch_size": config.micro_batch_size,
        "max_grad_norm": config.max_grad_norm,
        "allow_unused": config.allow_unused,
        "process_group": run.ranks.group,
        **options,
    }
    effort = effort_for(options.pop("compile", config.compile))
    kind = partial(CompiledStepper, patient=effort is Effort.PATIENT) if effort else Stepper
    stepper = kind(losses, optimizer, **options)
    schedule_rates(stepper, config, critic)
    return stepper


def compile_if_asked(stepper: Stepper, config: LearningSettings) -> Stepper:
    """The stepper, or where the setting `compile` says so, a compiled one in its place."""
    effort = effort_for(config.compile)
    return CompiledStepper.like(stepper, effort is Effort.PATIENT) if effort else stepper


def schedule_rates(
    stepper: Stepper, config: LearningSettings, critic: Iterable[nn.Parameter] | None = None
) -> None:
    """Hooks for `lr` and `critic_lr`. An optimizer that was made with a rate of its own keeps it.

    `critic_lr` applies to the parameters in `critic`, or else to the optimizer called "critic".
    """
    if critic is None and "critic" in stepper.optimizers:
        critic = held_by(stepper.optimizers["critic"])
    critics = set(critic or ())
    critic_lr = (
        config.critic_lr if critic is not None and isinstance(config, CriticSettings) else None
    )
    for optimizer in stepper.optimizers.values():
        if _keeps_its_rate(optimizer, config, is_split=critic_lr is not None):
            continue
        if critic_lr is None:
            stepper.schedule(optimizer, "lr", config.lr)
        else:
            _schedule_two_rates(stepper, optimizer, critics, config.lr, critic_lr)


def _keeps_its_rate(
    optimizer: torch.optim.Optimizer, config: LearningSettings, is_split: bool
) -> bool:
    rates = {
        float(g.get("initial_lr", g["lr"])) for g in optimizer.param_groups if "lr_scale" not in g
    }
    if rates <= {_first_rate(config)}:
        return False
    default = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", None)
    is_asked = is_split or "lr" in config.chosen()
    if rates != {default} and (is_asked or config.was_given("lr")) and not Run.resuming.get():
        raise SetupError(
            f"lr is set, but the recipe makes its optimizer with the rate {max(rates):g}. "
            "Leave one of them out, or give a group that needs another rate an 'lr_scale'."
        )
    return not is_asked


def _first_rate(config: LearningSettings) -> float:
    return config.lr(config.lr.warmup) if isinstance(config.lr, Schedule) else config.lr


def only_in(critic: nn.Module, actor: nn.Module) -> list[nn.Parameter]:
    """The critic's parameters, without those of an encoder that it shares with the actor."""
    if hasattr(critic, "own_parameters"):
        return list(critic.own_parameters())  # type: ignore[operator]
    shared = set(actor.parameters())
    return [parameter for parameter in critic.parameters() if parameter not in shared]


def _schedule_two_rates(
    stepper: Stepper,
    optimizer: torch.optim.Optimizer,
    critic: set[nn.Parameter],
    lr: float | Schedule,
    critic_lr: float | Schedule,
) -> None:
    """The critic gets groups in the same optimizer, so that both gradients are clipped together."""
    groups = []
    for group in optimizer.param_groups:
        others = [p for p in group["params"] if p not in critic]
        own = [p for p in group["params"] if p in critic]
        if others:
            groups.append(group | {"params": others})
            stepper.schedule(groups[-1], "lr", lr)
        if own:
            groups.append(group | {"params": own})
            stepper.schedule(groups[-1], "lr", critic_lr, name="critic_lr")
    optimizer.param_groups[:] = groups
