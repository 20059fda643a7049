"""What a run asks of whatever makes its environments, and the attributes that follow schedules."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import torch
from torchrl.envs import EnvBase

from truestep.components.envs.any_env import own_env
from truestep.components.errors import SetupError
from truestep.components.optim.schedules import Clocks, Schedule
from truestep.pipelines.context import evaluating
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.envs import EnvSettings

Envs = TypeVar("Envs", bound=EnvBase, covariant=True)


class EnvSource(Protocol[Envs]):
    """Makes any TorchRL environment, for training and again for evaluation.

    It is a function that gives a batch of `len(members)` environments on `device`, with their
    transforms. With `render`, they must be able to draw themselves.
    """

    def __call__(
        self, members: range, seed: int, device: torch.device, render: bool = False
    ) -> Envs:
        """The environments with the indices `members`, of a batch that may span several ranks."""


_LONG_AFTER = 10**18  # Past the end of any schedule.


def with_curriculum(source: EnvSource[Envs], config: RunSettings) -> EnvSource[Envs]:
    """Environments for training get the first values, and those for evaluation the last."""
    schedules = _schedules(config)
    if not schedules:
        return source

    def make(members: range, seed: int, device: torch.device, render: bool = False) -> Any:
        # A source need not take `render` unless a video is wanted.
        envs = source(members, seed, device, True) if render else source(members, seed, device)
        ticks = _LONG_AFTER if evaluating.get() else 0
        values = {k: v(ticks) if isinstance(v, Schedule) else v for k, v in schedules.items()}
        try:
            _set(envs, values)
        except SetupError:
            envs.close()
            raise
        return envs

    return make


def follow_curriculum(config: RunSettings, collector: Any, clocks: Clocks) -> dict[str, float]:
    """Set the present values in the collector's environments, and return them as metrics."""
    values = {path: clocks.evaluate(value) for path, value in _schedules(config).items()}
    if values:
        _set(getattr(collector, "env", None), values)
    return {f"curriculum/{path}": value for path, value in values.items()}


def _schedules(config: RunSettings) -> Mapping[str, float | Schedule]:
    return config.curriculum if isinstance(config, EnvSettings) else {}


def _set(envs: EnvBase | None, values: Mapping[str, float]) -> None:
    own = own_env(envs)
    if own is None:
        raise SetupError(
            "curriculum: attributes can be set in a Gymnasium, PettingZoo or VMAS environment, "
            "but not in a TorchRL environment of your own or in a collector's processes"
        )
    try:
        own.set_attributes(values)
    except SetupError as error:
        raise SetupError(f"curriculum: {error}") from None
