"""QMIX (Rashid et al., 2018), with one learner for each agent group and one buffer for all."""

from collections.abc import Callable
from typing import Any

from gymnasium.spaces import Box
from torch import nn
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.modules import QMixer, VDNMixer

from truestep.components import (
    GroupPolicy,
    Preprocessor,
    QLoss,
    SequenceQLoss,
    SetupError,
    Spaces,
    Stepper,
    TeamMixer,
    TeamQLoss,
    make_collector,
    trainable_parameters,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Pipeline, Run, main, recipe
from truestep.pipelines.env_sources import groups_of, team_source
from truestep.pipelines.groups import JointState
from truestep.recipes import configs, mixed, parts
from truestep.recipes.parts.groups import PerGroup, swaps_by_group

MakeMixer = Callable[[int, int], nn.Module]
"""From the number of agents and the size of the state, makes a module like TorchRL's `QMixer`."""


class Config(configs.QMIX):
    """QMIX: the team's value is a monotonic mix of its agents' action values."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[[], Any] | None = None,
    actor: PerGroup[Callable[[Spaces], nn.Module]] = None,
    encoder: PerGroup[parts.Network] = None,
    mixer: PerGroup[MakeMixer] = None,
    optimizer: PerGroup[parts.MakeOptimizer] = None,
    extra_losses: PerGroup[parts.ExtraLosses] = None,
    buffer: ReplayBuffer | None = None,
) -> Pipeline:
    with Run(config) as run:
        envs = run.open_envs(team_source(config, env))
        groups = groups_of(envs)
        swaps = swaps_by_group(
            config,
            groups,
            acting={"actor": actor, "encoder": encoder},
            learning={"mixer": mixer, "optimizer": optimizer, "extra_losses": extra_losses},
        )
        roster = parts.Roster(groups, swaps)
        if config.has_other_recipes:
            return mixed.assemble(run, envs, roster, make_learner, buffer)
        if buffer is None:
            sampler = parts.make_sampler(config)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        for name in groups:
            parts.add_q_actor(run, config.for_group(name), name, roster)
        learners = {
            name: make_learner(run, config.for_group(name), name, roster, buffer) for name in groups
        }

        policy = GroupPolicy(roster.actors | roster.explorers)
        frames = run.local_frames(config.collection_frames)
        collector = make_collector(envs, policy, frames, compile=config.compile)
        return OffPolicyPipeline(run, collector, learners, roster.explorers)


def make_learner(
    run: Run, config: Config, name: str, roster: parts.Roster, buffer: ReplayBuffer
) -> Learner:
    actor, swaps = roster.actors[name], roster.swaps[name]
    if config.frozen:
        return Learner(actor=actor, init_from=config.init_from)
    # One loss trains all groups of a team, and the first of them holds it.
    learning = [name] if config.mixing == "independent" else parts.mixed_together(run, name, roster)
    if name != learning[0]:
        return Learner(actor=actor, trained_by=learning[0], init_from=config.init_from)

    agents = sum(roster.spaces[group].agents or 1 for group in learning)
    mixer = _mixer(config, agents, JointState(roster.spaces).space, swaps["mixer"])
    options = parts.q_loss_options(config)
    if mixer is not None:
        others = [group for group in config.team_of(name) if group != name]
        teammates = {group: roster.actors[group] if group in learning else None for group in others}
        loss = TeamQLoss(actor, mixer.to(run.device), teammates=teammates, **options)
    elif config.sequence_steps is not None:
        loss = SequenceQLoss(actor, **options)
    else:
        loss = QLoss(actor, **options)
    losses = parts.with_auxiliary_losses(run, config, {"q": loss}, actor, swaps["extra_losses"])

    optimizer = parts.make_optimizer(
        config, trainable_parameters(*losses.values()), swaps["optimizer"]
    )
    stepper = Stepper(
        losses,
        optimizer,
        accumulate=config.accumulate,
        micro_batch_size=config.micro_batch_rows,
        max_grad_norm=config.max_grad_norm,
        allow_unused=config.allow_unused,
        process_group=run.ranks.group,
        replicated=True,
    )
    stepper = parts.compile_if_asked(stepper, config)
    parts.schedule_rates(stepper, config)
    for group in learning:
        stepper.schedule(roster.explorers[group], "epsilon", config.epsilon)
    stepper.add_hook("targets", parts.make_target_update(config, loss, stepper))

    return Learner(
        actor=actor,
        critic=mixer,
        buffer=buffer,
        stepper=stepper,
        minibatch_size=config.in_rows(config.minibatch_size),
        init_from=config.init_from,
    )


def _mixer(config: Config, agents: int, states: Box, make: MakeMixer | None) -> TeamMixer | None:
    if make is not None and config.mixing != "monotonic":
        raise SetupError(f"a mixer was given, but mixing is {config.mixing!r}; use qmix")
    if isinstance(make, nn.Module):
        raise SetupError("mixer: pass a function of (agents, state_size) that makes the module")
    if config.mixing == "independent":
        return None
    if config.mixing == "sum":
        return TeamMixer(VDNMixer(agents, device="cpu"))
    state = Preprocessor(states, normalize=config.normalize_observations, key="state")
    (size,) = states.shape
    if make is not None:
        return TeamMixer(make(agents, size), state)
    return TeamMixer(QMixer((size,), config.mixer_size, agents, device="cpu"), state)


if __name__ == "__main__":
    main(Config, build)
