"""Deep Q-learning (Mnih et al., 2015), with double Q (van Hasselt et al., 2016)."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from truestep.components import (
    EpsilonGreedy,
    NStep,
    QLoss,
    SequenceQLoss,
    Stepper,
    StreamedSequences,
    make_collector,
    trainable_parameters,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.pipelines.stages import Stage
from truestep.recipes import configs, parts


class Config(configs.DQN):
    """Deep Q-learning, for discrete actions."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[..., Any] | None = None,
    actor: parts.OwnActor | None = None,
    encoder: parts.Network | None = None,
    optimizer: parts.MakeOptimizer | None = None,
    extra_losses: parts.ExtraLosses | None = None,
    buffer: ReplayBuffer | None = None,
) -> OffPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(gymnasium_source(config, env))
        q_actor = parts.make_q_actor(run, config, envs.spaces, actor, encoder)
        explorer = EpsilonGreedy(q_actor, seed=run.seed("exploration", run.ranks.rank))
        collector = make_collector(
            envs, explorer, run.local_frames(config.collection_frames), compile=config.compile
        )
        if buffer is None:
            sampler = parts.make_sampler(config)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        if config.sequence_steps is None:
            to_rows: Stage = NStep(config.n_step, config.gamma)
            dqn = QLoss(q_actor, **parts.q_loss_options(config))
        else:  # With memory or td_lambda.
            to_rows = StreamedSequences(config.sequence_steps)
            dqn = SequenceQLoss(q_actor, **parts.q_loss_options(config))
        losses = parts.with_auxiliary_losses(run, config, {"dqn": dqn}, q_actor, extra_losses)
        parameters = trainable_parameters(*losses.values())
        stepper = Stepper(
            losses,
            parts.make_optimizer(config, parameters, optimizer),
            accumulate=config.accumulate,
            micro_batch_size=config.micro_batch_rows,
            max_grad_norm=config.max_grad_norm,
            allow_unused=config.allow_unused,
            process_group=run.ranks.group,
            replicated=True,
        )
        stepper = parts.compile_if_asked(stepper, config)
        parts.schedule_rates(stepper, config)
        stepper.schedule(explorer, "epsilon", config.epsilon)
        stepper.add_hook("targets", parts.make_target_update(config, dqn, stepper))

        learner = Learner(
            actor=q_actor,
            stages=[to_rows],
            buffer=buffer,
            stepper=stepper,
            minibatch_size=config.in_rows(config.minibatch_size),
        )
        return OffPolicyPipeline(run, collector, learner, explorer)


if __name__ == "__main__":
    main(Config, build)
