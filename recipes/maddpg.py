"""MADDPG (Lowe et al., 2017), with one learner for each agent group and one buffer for all.

With `num_critics: 2`, `policy_delay: 2` and `target_noise: 0.2`, it is the multi-agent TD3.
"""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from truestep.components import (
    Every,
    GroupPolicy,
    LeanSoftUpdate,
    RowNoise,
    Stepper,
    TD3ActorLoss,
    TD3CriticLoss,
    Term,
    make_collector,
    make_td3_loss,
    run_q_networks_in_turn,
    target_policy,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Pipeline, Run, main, recipe
from truestep.pipelines.env_sources import groups_of, team_source
from truestep.recipes import configs, mixed, parts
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
) -> Pipeline:
    with Run(config) as run:
        envs = run.open_envs(team_source(config, env))
        groups = groups_of(envs)
        swaps = swaps_by_group(
            config,
            groups,
            acting={"actor": actor, "encoder": encoder},
            learning={"critic": critic, "optimizer": optimizer, "extra_losses": extra_losses},
        )
        roster = parts.Roster(groups, swaps)
        if config.has_other_recipes:
            return mixed.assemble(run, envs, roster, make_learner, buffer)
        if buffer is None:
            sampler = parts.make_sampler(config)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        actors = parts.make_off_policy_actors(run, config, groups, swaps, stochastic=False)
        roster.actors, roster.explorers = dict(actors), parts.make_explorers(run, actors)
        learners = {
            name: make_learner(run, config.for_group(name), name, roster, buffer) for name in groups
        }

        policy = GroupPolicy(actors | roster.explorers)
        frames = run.local_frames(config.collection_frames)
        collector = make_collector(envs, policy, frames, compile=config.compile)
        return OffPolicyPipeline(run, collector, learners, roster.explorers)


def make_learner(
    run: Run, config: Config, name: str, roster: parts.Roster, buffer: ReplayBuffer
) -> Learner:
    groups, actor, swaps = roster.spaces, roster.actors[name], roster.swaps[name]
    if config.frozen:
        return Learner(actor=actor, init_from=config.init_from)

    q_values = parts.make_group_q_values(
        run, config, groups, name, actor, swaps["critic"], config.num_critics
    )
    td3 = make_td3_loss(actor, q_values, config.gamma)
    run_q_networks_in_turn(td3)
    # The other groups' critics take this group's next actions from its target actor.
    roster.actors[name] = target_policy(td3)

    noise = RowNoise(
        actor.noise_shape,
        [("next", "noise")],
        std=config.target_noise,
        clip=config.target_noise_clip,
        seed=run.seed("loss noise", name),
    )
    prepare = parts.with_other_groups(run, config, noise, groups, name, roster.actors)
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
    parts.set_exploration_noise(config, roster.explorers[name], stepper)

    return Learner(
        actor=actor,
        critic=q_values[0],
        buffer=buffer,
        stepper=stepper,
        minibatch_size=config.minibatch_size,
        init_from=config.init_from,
    )


if __name__ == "__main__":
    main(Config, build)
