"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

import math
from collections.abc import Callable
from typing import Any

from tensordict import TensorDict
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer
from torchrl.objectives import SoftUpdate, TD3Loss

from truestep.components import (
    DeterministicActor,
    Every,
    Explorer,
    RowNoise,
    TD3ActorLoss,
    TD3CriticLoss,
    Term,
    make_collector,
)
from truestep.pipelines import Learner, OffPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.recipes import parts
from truestep.recipes.settings import TD3Config as Config

__all__ = ["Config", "build"]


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
        collector = make_collector(envs, explorer, run.local_frames(config.num_envs))
        if buffer is None:
            buffer = TensorDictReplayBuffer(storage=parts.make_storage(config))

        # The actor adds the noise that is stored with each row, and keeps to the bounds itself.
        td3 = TD3Loss(
            actor,
            q_values if len(q_values) > 1 else q_values[0],
            num_qvalue_nets=config.num_critics,
            loss_function="l2",
            policy_noise=0.0,
            bounds=(-math.inf, math.inf),
        )
        if len(q_values) == 1:  # TorchRL cannot take a list of one, and redraws a lone network.
            td3.qvalue_network_params.data[0] = TensorDict.from_module(q_values[0]).data
        td3.make_value_estimator(gamma=config.gamma)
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
        losses = parts.with_auxiliary_losses(run, config, terms, actor, extra_losses)
        if isinstance(inverse := losses.get("inverse_dynamics"), Term):
            inverse.every = config.policy_delay  # It trains the actor's encoder.

        optimizers = parts.make_optimizers(
            config, losses, optimizer, critic=td3.qvalue_network_params.parameters()
        )
        stepper = parts.make_stepper(run, config, losses, optimizers, replicated=True)
        targets = SoftUpdate(td3, tau=config.tau)
        stepper.after_update.append(Every(config.policy_delay, targets.step, stepper.clocks))

        learner = Learner(
            actor=actor,
            critic=q_values[0],
            buffer=buffer,
            stepper=stepper,
            minibatch_size=config.minibatch_size,
        )
        return OffPolicyPipeline(run, collector, learner, explorer)


if __name__ == "__main__":
    main(Config, build)
