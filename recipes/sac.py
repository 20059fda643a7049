"""Soft actor-critic (Haarnoja et al., 2018) on a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

from pydantic import PositiveFloat
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives import SACLoss, SoftUpdate

from truestep.components import (
    Explorer,
    NStep,
    RowNoise,
    SquashedGaussianActor,
    Term,
    make_collector,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import parts
from truestep.recipes.settings import PRESETS, OffPolicySettings


class Config(
    OffPolicySettings,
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
    """Soft actor-critic."""

    presets_file = PRESETS / "sac.yaml"
    fixed_settings = frozenset({"initial_alpha", "target_entropy"})

    initial_alpha: PositiveFloat = 1.0
    """The temperature at the start. It is then learnt."""
    target_entropy: float | None = None
    """What the temperature steers towards. By default minus the number of action dimensions."""


@recipe
def build(
    config: Config,
    *,
    env: Callable[..., Any] | None = None,
    encoder: parts.Network | None = None,
    critic: parts.Network | None = None,
    optimizer: parts.MakeOptimizer | None = None,
    extra_losses: parts.ExtraLosses | None = None,
    buffer: ReplayBuffer | None = None,
) -> OffPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(gymnasium_source(config, env))
        features = parts.make_encoder(run, config, envs.spaces, encoder)
        actor = SquashedGaussianActor(features, envs.spaces).to(run.device)
        q_values = parts.make_q_values(run, config, actor, critic, count=2)

        explorer = Explorer(actor, seed=run.seed("exploration", run.ranks.rank))
        collector = make_collector(
            envs, explorer, run.local_frames(config.num_envs), compile=config.compile
        )
        if buffer is None:
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config))
        parts.require_fitting_buffer(config, buffer)

        size = actor.layout.continuous
        sac = SACLoss(
            actor,
            q_values,
            loss_function="l2",
            alpha_init=config.initial_alpha,
            target_entropy=float(-size if config.target_entropy is None else config.target_entropy),
        )
        sac.make_value_estimator(gamma=config.gamma)
        term = Term(sac, prepare=RowNoise(size, seed=run.seed("loss noise")))
        losses = parts.with_auxiliary_losses(run, config, {"sac": term}, actor, extra_losses)

        optimizers = parts.make_optimizers(
            config,
            losses,
            optimizer,
            critic=sac.qvalue_network_params.parameters(),
            alpha=[sac.log_alpha],
        )
        stepper = parts.make_stepper(run, config, losses, optimizers, replicated=True)
        stepper.add_hook("targets", SoftUpdate(sac, tau=config.tau))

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
