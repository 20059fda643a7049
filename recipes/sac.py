"""Soft actor-critic (Haarnoja et al., 2018) on a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer

from truestep.components import (
    Explorer,
    LeanSoftUpdate,
    MaskedSACLoss,
    NStep,
    RowNoise,
    Term,
    make_collector,
    make_sac_loss,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import parts
from truestep.recipes.settings import PRESETS, OffPolicySettings, SACSettings


class Config(
    OffPolicySettings,
    SACSettings,
    defaults={
        "env": "Pendulum-v1",
        "num_envs": 1,
        "hidden_sizes": (256, 256),
        "activation": "relu",
        "normalize_observations": False,
        "max_grad_norm": None,
        "lr": 3e-4,
    },
):
    """Soft actor-critic, for continuous or discrete actions."""

    presets_file = PRESETS / "sac.yaml"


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
        buffer = parts.make_buffer(config, buffer, squared_errors=False)

        sac = make_sac_loss(
            actor,
            q_values,
            config.gamma,
            initial_alpha=config.initial_alpha,
            target_entropy=config.target_entropy,
        )
        if actor.layout.continuous:
            term = Term(sac, prepare=RowNoise(actor.noise_shape, seed=run.seed("loss noise")))
        else:
            term = Term(MaskedSACLoss(sac))
        losses = parts.with_auxiliary_losses(run, config, {"sac": term}, actor, extra_losses)

        optimizers = parts.make_optimizers(
            config,
            losses,
            optimizer,
            critic=sac.qvalue_network_params.parameters(),
            alpha=[sac.log_alpha],
        )
        stepper = parts.make_stepper(run, config, losses, optimizers, replicated=True)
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
