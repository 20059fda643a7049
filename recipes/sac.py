"""Soft actor-critic (Haarnoja et al., 2018) on a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives import DiscreteSACLoss, SACLoss

from truestep.components import (
    Explorer,
    LeanSoftUpdate,
    MaskedSACLoss,
    NStep,
    RowNoise,
    Stepper,
    Term,
    make_collector,
    target_entropy_of,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import configs, parts


class Config(configs.SAC):
    """Soft actor-critic, for continuous or discrete actions."""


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
            run, config, envs.spaces, actor, encoder, stochastic=True
        )
        q_values = parts.make_q_values(run, config, actor, critic, count=2)

        explorer = Explorer(actor, seed=run.seed("exploration", run.ranks.rank))
        collector = make_collector(
            envs, explorer, run.local_frames(config.collection_frames), compile=config.compile
        )
        if buffer is None:
            sampler = parts.make_sampler(config, squared_errors=False)
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config), sampler=sampler)

        options = {
            "num_qvalue_nets": len(q_values),
            "loss_function": "l2",
            "alpha_init": config.initial_alpha,
            "target_entropy": target_entropy_of(actor, config.target_entropy),
        }
        if actor.layout.continuous:
            sac = SACLoss(actor, q_values, **options)
            # Drawn for each row beforehand, so that an update does not depend on its split.
            term = Term(sac, prepare=RowNoise(actor.noise_shape, seed=run.seed("loss noise")))
        else:
            sac = DiscreteSACLoss(actor, q_values, action_space="categorical", **options)
            term = Term(MaskedSACLoss(sac))
        sac.make_value_estimator(gamma=config.gamma)
        losses = parts.with_auxiliary_losses(run, config, {"sac": term}, actor, extra_losses)

        optimizers = parts.make_optimizers(
            config,
            losses,
            optimizer,
            critic=sac.qvalue_network_params.parameters(),
            alpha=sac.parameters(recurse=False),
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
        stepper.add_hook("targets", LeanSoftUpdate(sac, tau=config.tau))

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
