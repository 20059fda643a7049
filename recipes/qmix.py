"""QMIX (Rashid et al., 2018), with one learner for each agent group and one buffer for all."""

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.spaces import Box
from torch import nn
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.modules import QMixer, VDNMixer

from truestep.components import (
    EpsilonGreedy,
    GroupPolicy,
    Preprocessor,
    QLoss,
    SetupError,
    Spaces,
    Stepper,
    TeamMixer,
    TeamQLoss,
    make_collector,
    trainable_parameters,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import fixed_player, groups_of, team_source
from truestep.pipelines.groups import JointState
from truestep.recipes import configs, parts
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
) -> OffPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(team_source(config, env))
        groups = groups_of(envs)
        swaps = swaps_by_group(
            config,
            groups,
            acting={"actor": actor, "encoder": encoder},
            learning={"mixer": mixer, "optimizer": optimizer, "extra_losses": extra_losses},
        )
        if buffer is None:
            sampler = parts.make_sampler(config)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        learners, explorers = {}, {}
        for name, spaces in groups.items():
            own, swapped = config.for_group(name), swaps[name]
            if player := fixed_player(own, spaces):
                learners[name] = Learner(actor=player)
                continue
            q_actor = parts.make_q_actor(run, own, spaces, swapped["actor"], swapped["encoder"])
            if own.frozen:
                learners[name] = Learner(actor=q_actor, init_from=own.init_from)
                continue
            seed = run.seed("exploration", name, run.ranks.rank)
            explorers[name] = EpsilonGreedy(q_actor, seed=seed)
            team = _mixer(own, spaces, JointState(groups).space, swapped["mixer"])
            learners[name] = _learner(run, own, explorers[name], team, swapped, buffer)

        policy = GroupPolicy({name: one.actor for name, one in learners.items()} | explorers)
        collector = make_collector(
            envs, policy, run.local_frames(config.collection_frames), compile=config.compile
        )
        return OffPolicyPipeline(run, collector, learners, explorers)


def _learner(
    run: Run,
    config: Config,
    explorer: EpsilonGreedy,
    mixer: TeamMixer | None,
    swaps: Mapping[str, Any],
    buffer: ReplayBuffer,
) -> Learner:
    actor = explorer.actor
    if mixer is None:
        loss = QLoss(actor, **parts.q_loss_options(config))
    else:
        loss = TeamQLoss(actor, mixer.to(run.device), **parts.q_loss_options(config))
    losses = parts.with_auxiliary_losses(run, config, {"q": loss}, actor, swaps["extra_losses"])

    optimizer = parts.make_optimizer(
        config, trainable_parameters(*losses.values()), swaps["optimizer"]
    )
    stepper = Stepper(
        losses,
        optimizer,
        accumulate=config.accumulate,
        micro_batch_size=config.micro_batch_size,
        max_grad_norm=config.max_grad_norm,
        allow_unused=config.allow_unused,
        process_group=run.ranks.group,
        replicated=True,
    )
    stepper = parts.compile_if_asked(stepper, config)
    parts.schedule_rates(stepper, config)
    stepper.schedule(explorer, "epsilon", config.epsilon)
    stepper.add_hook("targets", parts.make_target_update(config, loss, stepper))

    return Learner(
        actor=actor,
        critic=mixer,
        buffer=buffer,
        stepper=stepper,
        minibatch_size=config.minibatch_size,
        init_from=config.init_from,
    )


def _mixer(config: Config, group: Spaces, states: Box, make: MakeMixer | None) -> TeamMixer | None:
    agents = group.agents or 1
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
