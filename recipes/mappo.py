"""Multi-agent PPO (Yu et al., 2022) on a VMAS scenario, with one learner for each agent group."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from truestep.components import (
    GroupPolicy,
    InactiveValueLoss,
    KLLimit,
    RowStorage,
    Stepper,
    Term,
    make_collector,
    trainable_parameters,
)
from truestep.pipelines import (
    GroupView,
    Learner,
    OnPolicyPipeline,
    Pipeline,
    Run,
    main,
    recipe,
)
from truestep.pipelines.env_sources import groups_of, team_source
from truestep.pipelines.groups import pixel_ranges
from truestep.recipes import configs, mixed, parts
from truestep.recipes.parts.groups import PerGroup, swaps_by_group


class Config(configs.MAPPO):
    """Multi-agent PPO on VMAS, with a critic that sees every agent."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[[], Any] | None = None,
    actor: PerGroup[parts.OwnActor] = None,
    encoder: PerGroup[parts.Network] = None,
    critic: PerGroup[parts.Network] = None,
    memory: PerGroup[parts.Cell] = None,
    optimizer: PerGroup[parts.MakeOptimizer] = None,
    extra_losses: PerGroup[parts.ExtraLosses] = None,
    learner: Callable[..., Learner] | None = None,
) -> Pipeline:
    """`learner` takes the place of `make_learner`, as in the recipe happo."""
    learner = learner or make_learner
    with Run(config) as run:
        envs = run.open_envs(team_source(config, env))
        groups = groups_of(envs)
        swaps = swaps_by_group(
            config,
            groups,
            acting={"actor": actor, "encoder": encoder, "memory": memory},
            learning={"critic": critic, "optimizer": optimizer, "extra_losses": extra_losses},
        )
        roster = parts.Roster(groups, swaps)
        if config.has_other_recipes:
            return mixed.assemble(run, envs, roster, learner)
        learners = {}
        for name in groups:
            own = config.for_group(name)
            roster.actors[name] = parts.choose_group_actor(run, own, name, roster)
            learners[name] = learner(run, own, name, roster)

        policy = GroupPolicy({name: learner.actor for name, learner in learners.items()})
        collector = make_collector(
            envs, policy, run.local_frames(config.frames_per_batch), compile=config.compile
        )
        return OnPolicyPipeline(run, collector, learners)


def make_learner(run: Run, config: Config, name: str, roster: parts.Roster) -> Learner:
    groups, actor, swaps = roster.spaces, roster.actors[name], roster.swaps[name]
    spaces, memory = groups[name], swaps["memory"]
    counts = config.inactive_rewards == "count"
    if config.frozen:  # Then the view only decides which return is logged.
        view = GroupView(name, count_inactive=counts)
        return Learner(actor=actor, stages=[view], init_from=config.init_from)

    value = parts.make_group_critic(run, config, groups, name, swaps["critic"], memory)

    view = GroupView.for_critic(
        value, name, groups, count_inactive=counts, pixels=pixel_ranges(groups)
    )
    estimator = GAE(
        gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, vectorized=False
    )
    stages = parts.stages_around(run, config, value, estimator, count_masked=counts)
    sizes = config.row_sizes(sequences=value.memory is not None)
    buffer = ReplayBuffer(
        storage=RowStorage(run.local_frames(config.frames_per_batch), device=run.device),
        sampler=SamplerWithoutReplacement(),
    )

    ppo = ClipPPOLoss(actor, value, **parts.PPO_OPTIONS)
    terms = {"ppo": Term(ppo)}
    if counts and spaces.marks_active:
        inactive = InactiveValueLoss(value)
        terms["inactive_values"] = Term(inactive, config.critic_coeff, count=inactive.count)
    losses = parts.with_auxiliary_losses(run, config, terms, actor, swaps["extra_losses"])

    parameters = trainable_parameters(*losses.values())
    stepper = Stepper(
        losses,
        parts.make_optimizer(config, parameters, swaps["optimizer"]),
        accumulate=config.accumulate,
        micro_batch_size=sizes.micro_batch,
        max_grad_norm=config.max_grad_norm,
        allow_unused=config.allow_unused,
        process_group=run.ranks.group,
    )
    stepper = parts.compile_if_asked(stepper, config)
    parts.schedule_rates(stepper, config, critic=parts.only_in(value, actor))
    for setting in ("clip_epsilon", "entropy_coeff", "critic_coeff"):
        if hasattr(ppo, setting):
            stepper.schedule(ppo, setting, getattr(config, setting))
    if config.target_kl is not None:
        stepper.add_hook("kl_limit", KLLimit(ppo, config.target_kl))

    learner = Learner(
        actor=actor,
        critic=value,
        stages=[view, *stages],
        buffer=buffer,
        stepper=stepper,
        minibatch_size=sizes.minibatch,
        epochs=config.epochs,
        init_from=config.init_from,
    )
    parts.add_curiosity(run, config, spaces, learner)
    return learner


if __name__ == "__main__":
    main(Config, build)
