"""PPO beside an inverse-dynamics loss, on one encoder.

The second loss predicts each action from the encodings before and after it (Pathak et al., 2017),
which teaches the policy's encoder what the agent can control.
"""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from truestep.components import (
    InverseDynamicsLoss,
    KLLimit,
    RowStorage,
    Stepper,
    Term,
    make_collector,
    run_shared_encoder_once,
    trainable_parameters,
)
from truestep.pipelines import (
    Learner,
    OnPolicyPipeline,
    Run,
    main,
    recipe,
)
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import configs, parts


class Config(configs.PPOInverseDynamics):
    """PPO whose encoder also learns to predict actions from their effects."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[..., Any] | None = None,
    actor: parts.OwnActor | None = None,
    encoder: parts.Network | None = None,
    critic: parts.Network | None = None,
    network: parts.Network | None = None,
    memory: parts.Cell | None = None,
    optimizer: parts.MakeOptimizer | None = None,
    extra_losses: parts.ExtraLosses | None = None,
) -> OnPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(gymnasium_source(config, env))
        actor = parts.choose_actor(
            run, config, envs.spaces, actor, encoder, memory, network=network
        )
        value = parts.make_critic(run, config, actor, critic, memory)

        # An iteration collects a batch, estimates its advantages, and draws minibatches from it.
        frames = run.local_frames(config.frames_per_batch)
        collector = make_collector(envs, actor, frames, compile=config.compile)
        estimator = GAE(
            gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, vectorized=False
        )
        buffer = ReplayBuffer(
            storage=RowStorage(frames, device=run.device),
            sampler=SamplerWithoutReplacement(),
        )

        ppo = ClipPPOLoss(actor, value, **parts.PPO_OPTIONS)
        run_shared_encoder_once(ppo, actor, value)
        terms = {"ppo": Term(ppo)}
        if config.inverse_dynamics_weight != 0:
            # Its head is trained like any other layer, but acting and the export never see it.
            inverse = InverseDynamicsLoss(
                parts.encoder_of(actor), envs.spaces.action, allow_one_hot=True
            )
            terms["inverse_dynamics"] = Term(inverse, weight=config.inverse_dynamics_weight)
            parts.encode_once(actor, terms.values())
        losses = parts.with_extra_losses(run, config, terms, actor, extra_losses)

        # An update is the same however its rows are split over passes, minibatches and ranks.
        parameters = trainable_parameters(*losses.values())
        sizes = config.row_sizes(sequences=value.memory is not None)
        stepper = Stepper(
            losses,
            parts.make_optimizer(config, parameters, optimizer),
            accumulate=config.accumulate,
            micro_batch_size=sizes.micro_batch,
            max_grad_norm=config.max_grad_norm,
            allow_unused=config.allow_unused,
            process_group=run.ranks.group,
        )
        stepper = parts.compile_if_asked(stepper, config)
        parts.schedule_rates(stepper, config, critic=parts.only_in(value, actor))
        for name in ("clip_epsilon", "entropy_coeff", "critic_coeff"):
            if hasattr(ppo, name):
                stepper.schedule(ppo, name, getattr(config, name))
        if config.target_kl is not None:
            stepper.add_hook("kl_limit", KLLimit(ppo, config.target_kl))

        learner = Learner(
            actor=actor,
            critic=value,
            stages=parts.stages_around(run, config, value, estimator),
            buffer=buffer,
            stepper=stepper,
            minibatch_size=sizes.minibatch,
            epochs=config.epochs,
        )
        parts.add_curiosity(run, config, envs.spaces, learner)
        return OnPolicyPipeline(run, collector, learner)


if __name__ == "__main__":
    main(Config, build)
