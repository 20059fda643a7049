"""Parts that work alone in any TorchRL program."""

from typing import TYPE_CHECKING

from truestep.components.lazy import lazy_exports

if TYPE_CHECKING:
    from truestep.components.envs.collector import LeanCollector, make_collector
    from truestep.components.envs.gym_envs import GymEnvs
    from truestep.components.envs.spaces import Spaces
    from truestep.components.envs.vmas_envs import VmasWorlds
    from truestep.components.errors import (
        AuditError,
        CheckpointError,
        EnvError,
        NonFiniteGradientError,
        SetupError,
        TruestepError,
    )
    from truestep.components.losses.advantages import Advantages
    from truestep.components.losses.inverse_dynamics import InverseDynamicsLoss
    from truestep.components.losses.off_policy import RowNoise, TD3ActorLoss, TD3CriticLoss
    from truestep.components.networks.actor import Actor, GroupPolicy
    from truestep.components.networks.critic import Critic, run_shared_encoder_once
    from truestep.components.networks.encoder import Encoder
    from truestep.components.networks.off_policy import (
        DeterministicActor,
        Explorer,
        QValue,
        SquashedGaussianActor,
    )
    from truestep.components.networks.preprocessor import Preprocessor
    from truestep.components.optim.hooks import Every, KLStop, PriorityUpdate, ScheduleHook
    from truestep.components.optim.schedules import Cosine, Exponential, Linear, Piecewise, Schedule
    from truestep.components.optim.stepper import Stepper
    from truestep.components.optim.term import Term, trainable_parameters
    from truestep.components.optim.trainer import TrainerStepper
    from truestep.components.storage import RowStorage
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "envs.collector": "LeanCollector make_collector",
            "envs.gym_envs": "GymEnvs",
            "envs.spaces": "Spaces",
            "envs.vmas_envs": "VmasWorlds",
            "errors": "AuditError CheckpointError EnvError NonFiniteGradientError "
            "SetupError TruestepError",
            "losses.advantages": "Advantages",
            "losses.inverse_dynamics": "InverseDynamicsLoss",
            "losses.off_policy": "RowNoise TD3ActorLoss TD3CriticLoss",
            "networks.actor": "Actor GroupPolicy",
            "networks.critic": "Critic run_shared_encoder_once",
            "networks.encoder": "Encoder",
            "networks.off_policy": "DeterministicActor Explorer QValue SquashedGaussianActor",
            "networks.preprocessor": "Preprocessor",
            "optim.hooks": "Every KLStop PriorityUpdate ScheduleHook",
            "optim.schedules": "Cosine Exponential Linear Piecewise Schedule",
            "optim.stepper": "Stepper",
            "optim.term": "Term trainable_parameters",
            "optim.trainer": "TrainerStepper",
            "storage": "RowStorage",
        },
    )

__all__ = [
    "Actor",
    "Advantages",
    "AuditError",
    "CheckpointError",
    "Cosine",
    "Critic",
    "DeterministicActor",
    "Encoder",
    "EnvError",
    "Every",
    "Explorer",
    "Exponential",
    "GroupPolicy",
    "GymEnvs",
    "InverseDynamicsLoss",
    "KLStop",
    "LeanCollector",
    "Linear",
    "NonFiniteGradientError",
    "Piecewise",
    "Preprocessor",
    "PriorityUpdate",
    "QValue",
    "RowNoise",
    "RowStorage",
    "Schedule",
    "ScheduleHook",
    "SetupError",
    "Spaces",
    "SquashedGaussianActor",
    "Stepper",
    "TD3ActorLoss",
    "TD3CriticLoss",
    "Term",
    "TrainerStepper",
    "TruestepError",
    "VmasWorlds",
    "make_collector",
    "run_shared_encoder_once",
    "trainable_parameters",
]
