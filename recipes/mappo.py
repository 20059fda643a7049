"""Multi-agent PPO (Yu et al., 2022) on a VMAS scenario, with one learner for each agent group."""

from collections.abc import Callable, Mapping
from typing import Any

from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from truestep.components import (
    GroupPolicy,
    InactiveValueLoss,
    KLLimit,
    RowStorage,
    Spaces,
    Stepper,
    Term,
    make_collector,
    trainable_parameters,
)
from truestep.pipelines import (
    GroupView,
    Learner,
    OnPolicyPipeline,
    Run,
    main,
    recipe,
)
from truestep.pipelines.env_sources import fixed_player, groups_of, team_source
from truestep.pipelines.groups import pixel_ranges
from truestep.pipelines.stages import Stage
from truestep.recipes import configs, parts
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
) -> OnPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(team_source(config, env))
        groups = groups_of(envs)
        swaps = swaps_by_group(
            config,
            groups,
            acting={"actor": actor, "encoder": encoder, "memory": memory},
            learning={"critic": critic, "optimizer": optimizer, "extra_losses": extra_losses},
        )
        learners = {
            name: _learner(run, config.for_group(name), groups, name, swaps[name])
            for name in groups
        }
        policy = GroupPolicy({name: learner.actor for name, learner in learners.items()})
        collector = make_collector(
            envs, policy, run.local_frames(config.frames_per_batch), compile=config.compile
        )
        return OnPolicyPipeline(run, collector, learners)


def _learner(
    run: Run, config: Config, groups: Mapping[str, Spaces], name: str, swaps: Mapping[str, Any]
) -> Learner:
    spaces, memory = groups[name], swaps["memory"]
    counts = config.inactive_rewards == "count"
    # For a group that does not learn, the view only decides which return is logged.
    only_watched: list[Stage] = [GroupView(name, count_inactive=counts)]
    if (player := fixed_player(config, spaces)) is not None:
        return Learner(actor=player, stages=only_watched)
    actor = parts.choose_actor(
        run, config, spaces, swaps["actor"], swaps["encoder"], memory, learns=not config.frozen
    )
    if config.frozen:
        return Learner(actor=actor, stages=only_watched, init_from=config.init_from)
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
