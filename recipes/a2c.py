"""Advantage actor-critic (Mnih et al., 2016) on a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer, SamplerWithoutReplacement
from torchrl.objectives import A2CLoss

from truestep.components import (
    RowStorage,
    make_collector,
    run_shared_encoder_once,
    trainable_parameters,
)
from truestep.pipelines import Learner, OnPolicyPipeline, Run, main, recipe
from truestep.pipelines.env_sources import gymnasium_source
from truestep.pipelines.settings.fields import ScheduledCount
from truestep.recipes import parts
from truestep.recipes.settings import PRESETS, SingleAgentSettings


class Config(
    SingleAgentSettings,
    defaults={
        "total_frames": 500_000,
        "frames_per_batch": 128,
        "gae_lambda": 1.0,
        "optimizer": "rmsprop",
        "lr": 7e-4,
        "standardize_advantages": "none",
    },
):
    """Advantage actor-critic: one update from each rollout, on n-step returns."""

    presets_file = PRESETS / "a2c.yaml"

    accumulate: ScheduledCount | None = None  # type: ignore[assignment]
    """Minibatches per update. By default all those of a rollout."""

    @property
    def minibatches_per_rollout(self) -> int:
        return self.row_sizes(self.memory is not None).minibatches

    def _updates_in(self, iterations: int) -> int | None:
        per_rollout = 1 if self.accumulate is None else self._updates_per_epoch()
        return None if per_rollout is None else iterations * per_rollout


@recipe
def build(
    config: Config,
    *,
    env: Callable[..., Any] | None = None,
    actor: parts.OwnActor | None = None,
    encoder: parts.Network | None = None,
    critic: parts.Network | None = None,
    memory: parts.Cell | None = None,
    optimizer: parts.MakeOptimizer | None = None,
    extra_losses: parts.ExtraLosses | None = None,
) -> OnPolicyPipeline:
    with Run(config) as run:
        envs = run.open_envs(gymnasium_source(config, env))
        actor = parts.choose_actor(run, config, envs.spaces, actor, encoder, memory)
        value = parts.make_critic(run, config, actor, critic, memory)

        frames = run.local_frames(config.frames_per_batch)
        collector = make_collector(envs, actor, frames, compile=config.compile)
        stages = parts.make_stages(run, config, value)
        sizes = config.row_sizes(sequences=value.memory is not None)
        buffer = ReplayBuffer(
            storage=RowStorage(frames, device=run.device),
            sampler=SamplerWithoutReplacement(),
        )

        a2c = A2CLoss(actor, value, loss_critic_type="l2", functional=False)
        run_shared_encoder_once(a2c, actor, value)
        losses = parts.with_auxiliary_losses(run, config, {"a2c": a2c}, actor, extra_losses)

        parameters = trainable_parameters(*losses.values())
        stepper = parts.make_stepper(
            run,
            config,
            losses,
            parts.make_optimizer(config, parameters, optimizer),
            accumulate=config.accumulate or sizes.minibatches,
            micro_batch_size=sizes.micro_batch,
            critic=parts.only_in(value, actor),
        )
        for name in ("entropy_coeff", "critic_coeff"):
            stepper.schedule(a2c, name, getattr(config, name))

        learner = Learner(
            actor=actor,
            critic=value,
            stages=stages,
            buffer=buffer,
            stepper=stepper,
            minibatch_size=sizes.minibatch,
        )
        parts.add_curiosity(run, config, envs.spaces, learner)
        return OnPolicyPipeline(run, collector, learner)


if __name__ == "__main__":
    main(Config, build)
