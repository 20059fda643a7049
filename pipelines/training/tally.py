"""One iteration's numbers, on their way into a row of metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from truestep.components.errors import SetupError
from truestep.components.optim.hooks import ScheduleHook
from truestep.components.optim.metrics import is_maximum
from truestep.components.optim.stepper import Stepper
from truestep.pipelines.groups import prefixed
from truestep.pipelines.logging.observers import Progress
from truestep.pipelines.runs.metrics_log import Row

_OWN_KEYS = ("iteration", "frames", "episodes", "updates", "seconds", "lr", "loss", "grad_norm")


class Tally:
    """Sums and counts by metric key, which can be added up over ranks."""

    def __init__(self) -> None:
        self.frames = self.episodes = 0
        self._sums: dict[str, tuple[float, float]] = {}
        self._updates: dict[str, list[Mapping[str, float]]] = defaultdict(list)

    def add(self, key: str, total: float, count: float) -> None:
        before = self._sums.get(key, (0.0, 0.0))
        self._sums[key] = before[0] + total, before[1] + count

    def add_episodes(self, return_keys: Sequence[str], totals: np.ndarray) -> None:
        self.episodes += len(totals)
        keys = [*return_keys, "train/length"]
        for key, column in zip(keys, totals.T, strict=True):
            self.add(key, float(column.sum()), len(column))

    def add_stage_metrics(self, group: str, metrics: Mapping[str, float], frames: int) -> None:
        for key, value in metrics.items():
            if key in _OWN_KEYS or key.startswith(("train/", "eval/")):
                raise SetupError(f"a stage reports the metric {key!r}, which is the run's own")
            self.add(prefixed(group, key), float(value) * frames, frames)

    def add_update(self, group: str, metrics: Mapping[str, float] | None) -> None:
        if metrics:
            self._updates[group].append(metrics)

    def local(self) -> tuple[int, int, dict[str, tuple[float, float]]]:
        """What differs between ranks."""
        return self.frames, self.episodes, self._sums

    def combine(self, parts: Iterable[tuple[int, int, dict[str, tuple[float, float]]]]) -> None:
        self.frames, self.episodes, self._sums = 0, 0, {}
        for frames, episodes, sums in parts:
            self.frames += frames
            self.episodes += episodes
            for key, pair in sums.items():
                self.add(key, *pair)

    def row(self, before: Progress, steppers: Mapping[str, Stepper]) -> Row:
        """The iteration's row, whose totals go on from `before`. The caller fills in "seconds"."""
        row: Row = {
            "iteration": before.iterations + 1,
            "frames": before.frames + self.frames,
            "episodes": before.episodes + self.episodes,
            "updates": 0,
            "seconds": 0.0,
        }
        row |= {key: total / count if count else None for key, (total, count) in self._sums.items()}
        for group, stepper in steppers.items():
            row |= self._of_stepper(group, stepper)
        row["updates"] = max((stepper.updates for stepper in steppers.values()), default=0)
        return row

    def _of_stepper(self, group: str, stepper: Stepper) -> Row:
        """Each metric's mean over the updates that were applied, and the settings last used."""
        values: dict[str, list[float]] = defaultdict(list)
        applied = [
            metrics for metrics in self._updates[group] if math.isfinite(metrics["grad_norm"])
        ]
        for metrics in applied:
            for key, value in metrics.items():
                if not math.isnan(value):
                    values[key].append(value)
        row: Row = {"updates": stepper.updates, "skipped_updates": stepper.skipped_updates}
        row |= {"lr": None, "grad_norm": None}
        row |= {key: max(v) if is_maximum(key) else sum(v) / len(v) for key, v in values.items()}
        if self._updates[group]:
            row |= stepper.scheduled
            # The fullest window, since an epoch may end with a short one.
            row["accumulate"] = max(metrics["accumulate"] for metrics in self._updates[group])
        else:
            hooks = [hook for hook in stepper.before_update if isinstance(hook, ScheduleHook)]
            row |= {hook.name: hook.present_value() for hook in hooks}
        return {prefixed(group, key): value for key, value in row.items()}
