"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives import SoftUpdate

from truestep.components import (
    DeterministicActor,
    Every,
    Explorer,
    NStep,
    RowNoise,
    TD3ActorLoss,
    TD3CriticLoss,
    Term,
    make_collector,
    make_td3_loss,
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
    },
):
    """Twin delayed deep deterministic policy gradient."""

    presets_file = PRESETS / "td3.yaml"
    fixed_settings = frozenset({"num_critics"})

    exploration_noise: NonNegativeFloat = 0.1
    """Standard deviation of the noise on collected actions, where the bounds lie at -1 and 1."""
    target_noise: NonNegativeFloat = 0.2
    """Standard deviation of the noise on the target actor's actions, on the same scale."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The largest such noise."""
    policy_delay: PositiveInt = 2
    """The actor and the targets move at every n-th update."""
    num_critics: PositiveInt = Field(default=2, le=1000)
    """Q networks, of which targets take the minimum."""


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
        actor = DeterministicActor(features, envs.spaces).to(run.device)
        q_values = parts.make_q_values(run, config, actor, critic, config.num_critics)

        explorer = Explorer(
            actor, noise_std=config.exploration_noise, seed=run.seed("exploration", run.ranks.rank)
        )
        collector = make_collector(
            envs, explorer, run.local_frames(config.num_envs), compile=config.compile
        )
        if buffer is None:
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config))
        parts.require_fitting_buffer(config, buffer)

        td3 = make_td3_loss(actor, q_values, config.gamma)
        noise = RowNoise(
            actor.layout.continuous,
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
        stepper = parts.make_stepper(run, config, losses, optimizers, replicated=True)
        targets = SoftUpdate(td3, tau=config.tau)
        stepper.add_hook("targets", Every(config.policy_delay, targets.step, stepper.clocks))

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
