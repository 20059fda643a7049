"""Deep Q-learning (Mnih et al., 2015), with double Q (van Hasselt et al., 2016)."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer

from truestep.components import (
    EpsilonGreedy,
    NStep,
    QLoss,
    make_collector,
    trainable_parameters,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import parts
from truestep.recipes.settings import PRESETS, OffPolicySettings, QLearningSettings


class Config(
    OffPolicySettings,
    QLearningSettings,
    defaults={
        "num_envs": 1,
        "hidden_sizes": (256, 256),
        "activation": "relu",
        "normalize_observations": False,
        "max_grad_norm": 10.0,
        "lr": 5e-4,
        "minibatch_size": 128,
        "buffer_size": 100_000,
    },
):
    """Deep Q-learning, for discrete actions."""

    presets_file = PRESETS / "dqn.yaml"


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

        dqn = QLoss(q_actor, **parts.q_loss_options(config))
        losses = parts.with_auxiliary_losses(run, config, {"dqn": dqn}, q_actor, extra_losses)
        parameters = trainable_parameters(*losses.values())
        stepper = parts.make_stepper(
            run,
            config,
            losses,
            parts.make_optimizer(config, parameters, optimizer),
            replicated=True,
        )
        stepper.schedule(explorer, "epsilon", config.epsilon)
        stepper.add_hook("targets", parts.make_target_update(config, dqn, stepper))

        learner = Learner(
            actor=q_actor,
            stages=[NStep(config.n_step, config.gamma)],
            buffer=parts.make_buffer(config, buffer),
            stepper=stepper,
            minibatch_size=config.minibatch_size,
        )
        return OffPolicyPipeline(run, collector, learner, explorer)


if __name__ == "__main__":
    main(Config, build)
