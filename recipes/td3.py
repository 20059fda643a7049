"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from truestep.components import (
    Every,
    Explorer,
    LeanSoftUpdate,
    NStep,
    RowNoise,
    Stepper,
    TD3ActorLoss,
    TD3CriticLoss,
    Term,
    make_collector,
    make_td3_loss,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import configs, parts


class Config(configs.TD3):
    """Twin delayed deep deterministic policy gradient."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[..., Any] | None = None,
    actor: parts.OwnActor | None = None,
    encoder: parts.Network | None = None,
    critic: parts.Network | None = None,
    optimizer: parts.MakeOptimizer | None = None,
    extra_losses: parts.ExtraLosses | None = None,
    buffer: ReplayBuffer | None = None,
) -> OffPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(gymnasium_source(config, env))
        actor = parts.make_off_policy_actor(
            run, config, envs.spaces, actor, encoder, stochastic=False
        )
        q_values = parts.make_q_values(run, config, actor, critic, config.num_critics)

        explorer = Explorer(actor, seed=run.seed("exploration", run.ranks.rank))
        collector = make_collector(
            envs, explorer, run.local_frames(config.collection_frames), compile=config.compile
        )
        if buffer is None:
            sampler = parts.make_sampler(config)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        td3 = make_td3_loss(actor, q_values, config.gamma)
        noise = RowNoise(
            actor.noise_shape,
            [("next", "noise")],
            std=config.target_noise,
            clip=config.target_noise_clip,
            seed=run.seed("loss noise"),
        )
        terms = {
            "critic": Term(TD3CriticLoss(td3), prepare=noise),
            "actor": Term(TD3ActorLoss(td3), every=config.policy_delay),
        }
        losses = parts.with_auxiliary_losses(
            run, config, terms, actor, extra_losses, actor_every=config.policy_delay
        )

        optimizers = parts.make_optimizers(
            config, losses, optimizer, critic=td3.qvalue_network_params.parameters()
        )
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
        targets = LeanSoftUpdate(td3, tau=config.tau)
        stepper.add_hook("targets", Every(config.policy_delay, targets.step, stepper.clocks))
        parts.set_exploration_noise(config, explorer, stepper)

        learner = Learner(
            actor=actor,
            critic=q_values[0],
            stages=[NStep(config.n_step, config.gamma)],
            buffer=buffer,
            stepper=stepper,
            minibatch_size=config.minibatch_size,
        )
        return OffPolicyPipeline(run, collector, learner, explorer)


if __name__ == "__main__":
    main(Config, build)
