"""The stepper inside TorchRL's `Trainer`."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.trainers import Trainer
from torchrl.trainers.trainers import OptimizationStepper

from truestep.components.optim.stepper import Stepper


class TrainerStepper(OptimizationStepper):
    """Pass this as `Trainer(optimization_stepper=...)`.

    `Trainer` fires its own `post_optim` hooks on every minibatch, so put schedulers and target
    updates on the stepper instead. The `frames` clock follows the trainer, and an epoch's short
    last window is an update of its own.
    """

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self._attached: Trainer | None = None

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        if self._attached is not trainer:
            self._attach(trainer)
        self.stepper.step(sub_batch)
        # The trainer averages what it is given, so every call must report the same keys.
        latest = self.stepper.metrics
        return TensorDict({k: torch.tensor(latest.get(k, 0.0)) for k in ("loss", "grad_norm")})

    def _attach(self, trainer: Trainer) -> None:
        self._attached = trainer
        clocks = self.stepper.clocks
        clocks.frames, clocks.iterations = clocks.frames or 0, clocks.iterations or 0

        def finish_iteration() -> None:
            clocks.frames = trainer.collected_frames
            clocks.iterations = (clocks.iterations or 0) + 1

        trainer.register_op("post_steps", finish_iteration)
        trainer.register_op("post_epoch", self.stepper.flush)

    def state_dict(self) -> dict[str, Any]:
        return self.stepper.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stepper.load_state_dict(state_dict)
