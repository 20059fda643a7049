"""MADDPG (Lowe et al., 2017), with one learner for each agent group and one buffer for all.

With `num_critics: 2`, `policy_delay: 2` and `target_noise: 0.2`, it is the multi-agent TD3.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives import TD3Loss

from truestep.components import (
    DeterministicActor,
    Every,
    GroupPolicy,
    LeanSoftUpdate,
    RowNoise,
    Spaces,
    Stepper,
    TD3ActorLoss,
    TD3CriticLoss,
    Term,
    make_collector,
    make_td3_loss,
    run_q_networks_in_turn,
    target_policy,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import groups_of, team_source
from truestep.recipes import configs, parts
from truestep.recipes.parts.groups import PerGroup, swaps_by_group


class Config(configs.MADDPG):
    """Multi-agent DDPG, with a critic that sees what every agent sees and does."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[[], Any] | None = None,
    actor: PerGroup[parts.OwnActor] = None,
    encoder: PerGroup[parts.Network] = None,
    critic: PerGroup[parts.Network] = None,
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
            learning={"critic": critic, "optimizer": optimizer, "extra_losses": extra_losses},
        )
        if buffer is None:
            sampler = parts.make_sampler(config)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        actors = parts.make_off_policy_actors(run, config, groups, swaps, stochastic=False)
        explorers = parts.make_explorers(run, actors)
        learners, losses = {}, {}
        for name in groups:
            own = config.for_group(name)
            learner = learners[name] = Learner(actor=actors[name], init_from=own.init_from)
            if not own.frozen:
                q_values = parts.make_group_q_values(
                    run, own, groups, name, actors[name], swaps[name]["critic"], own.num_critics
                )
                losses[name] = make_td3_loss(actors[name], q_values, own.gamma)
                run_q_networks_in_turn(losses[name])
                learner.critic, learner.buffer = q_values[0], buffer
                learner.minibatch_size = own.minibatch_size

        # A critic's target needs every group's target actor, so the steppers come second.
        targets = actors | {name: target_policy(td3) for name, td3 in losses.items()}
        for name, td3 in losses.items():
            own = config.for_group(name)
            stepper = _stepper(run, own, groups, name, actors[name], td3, targets, swaps[name])
            parts.set_exploration_noise(own, explorers[name], stepper)
            learners[name].stepper = stepper

        policy, frames = GroupPolicy(actors | explorers), run.local_frames(config.collection_frames)
        collector = make_collector(envs, policy, frames, compile=config.compile)
        return OffPolicyPipeline(run, collector, learners, explorers)


def _stepper(
    run: Run,
    config: Config,
    groups: Mapping[str, Spaces],
    name: str,
    actor: DeterministicActor,
    td3: TD3Loss,
    targets: Mapping[str, Any],
    swaps: Mapping[str, Any],
) -> Stepper:
    noise = RowNoise(
        actor.noise_shape,
        [("next", "noise")],
        std=config.target_noise,
        clip=config.target_noise_clip,
        seed=run.seed("loss noise", name),
    )
    prepare = parts.with_other_groups(run, config, noise, groups, name, targets)
    delay = config.policy_delay
    terms = {
        "critic": Term(TD3CriticLoss(td3), prepare=prepare),
        "actor": Term(TD3ActorLoss(td3), every=delay),
    }
    losses = parts.with_auxiliary_losses(run, config, terms, actor, swaps["extra_losses"], delay)

    critics = td3.qvalue_network_params.parameters()
    optimizers = parts.make_optimizers(config, losses, swaps["optimizer"], critic=critics)
    stepper = Stepper(
        losses,
        optimizers,
        accumulate=config.accumulate,
        micro_batch_size=config.micro_batch_size,
        max_grad_norm=config.max_grad_norm,
        allow_unused=config.allow_unused,
        process_group=run.ranks.group,
        replicated=True,
    )
    stepper = parts.compile_if_asked(stepper, config)
    parts.schedule_rates(stepper, config)
    stepper.add_hook(
        "targets", Every(delay, LeanSoftUpdate(td3, tau=config.tau).step, stepper.clocks)
    )
    return stepper


if __name__ == "__main__":
    main(Config, build)
