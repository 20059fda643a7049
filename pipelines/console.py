"""What a person sees while a run trains."""

import shlex
import sys
from typing import TYPE_CHECKING

from tqdm import tqdm

from truestep.components.optim.schedules import Schedule
from truestep.pipelines.groups import prefixed
from truestep.pipelines.run_folder import Row
from truestep.pipelines.settings import Settings

if TYPE_CHECKING:
    from truestep.pipelines.pipeline import Pipeline


class Console:
    """A progress bar on a terminal; in a log file, a line for each twentieth of the run."""

    def __init__(self, pipeline: "Pipeline", silent: bool) -> None:
        self._pipeline, self._silent = pipeline, silent
        self._config = config = pipeline.config
        self._unit = "frames" if config.total_frames else "episodes"
        self._total = config.total_frames or config.total_episodes or 1
        self._returns: dict[str, float] = {}
        self._untold = [name for name, one in pipeline.learners.items() if one.stepper]
        self._position = getattr(pipeline.progress, self._unit)
        self._graphs = 0
        self._introduce()
        self._bar = tqdm(
            total=self._total,
            initial=min(self._position, self._total),
            bar_format="{percentage:3.0f}%|{bar}| {desc} [{remaining} left]",
            dynamic_ncols=True,
            leave=False,
            disable=silent or not sys.stderr.isatty(),
        )

    def _say(self, text: str) -> None:
        if not self._silent:
            tqdm.write(text)
            sys.stdout.flush()

    def _introduce(self) -> None:
        pipeline, config = self._pipeline, self._config
        ranks = f" on {pipeline.ranks.size} ranks" if pipeline.ranks.size > 1 else ""
        env = "your environment" if "env" in pipeline.origin.swapped else config.env
        self._say(f"Training {pipeline.origin.name} on {env}{ranks}, in {pipeline.run_dir}")
        if config._from_preset:
            names = ", ".join(config._from_preset)
            self._say(f"The preset for {config.env} sets {names} (--no-preset turns it off)")
        if config.compile:
            self._say("The first updates compile the losses, which can take a minute")
        self._describe_schedules(config, "")
        for group, changes in getattr(config, "groups", {}).items():
            own = config.for_group(group)  # type: ignore[attr-defined]
            self._describe_schedules(own, group, only=set(changes))

    def _describe_schedules(
        self, config: Settings, group: str, only: set[str] | None = None
    ) -> None:
        for name, value in config:
            if isinstance(value, Schedule) and (only is None or name in only):
                length = config.length_in(value.clock) or value.duration
                # The last update sees the clock as it stood before that update's own tick.
                tick = {"frames": config.iteration_frames, "episodes": 0}.get(value.clock, 1)
                last = 1000 if length is None else (length - 1) // tick * tick if tick else length
                points = sorted({0, min((last + tick) // 2, last), last})
                values = ", ".join(f"{value(n):.4g} at {n:,}" for n in points)
                self._say(f"Schedule for {prefixed(group, name)}, by {value.clock}: {values}")

    def show(self, row: Row) -> None:
        for group in self._untold[:]:
            stepper = self._pipeline.learners[group].stepper
            if stepper and stepper.audit and stepper.metrics:
                self._untold.remove(group)
                title = f"Gradient norm of each loss in each module{group and f' of {group}'}"
                self._say(f"\n{title}:\n{stepper.audit.table()}\n")
        compiled = [
            loss
            for learner in self._pipeline.learners.values()
            for loss in ((learner.stepper and learner.stepper.compiled) or {}).values()
        ]
        if (graphs := sum(loss.graphs_made for loss in compiled)) > self._graphs:
            self._graphs = graphs
            self._say(f"Compiling has taken {sum(loss.seconds for loss in compiled):.0f} s")
        self._returns |= {k: v for k, v in row.items() if k.endswith("/return") and v is not None}
        status = f"{row['frames']:,} frames, {self._speed()}, {self._describe_returns()}"
        before, self._position = self._position, min(row[self._unit], self._total)
        if not self._bar.disable:
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(self._position - before)
        elif self._position * 20 // self._total > before * 20 // self._total:
            self._say(f"{self._position / self._total:4.0%}  {status}")

    def _speed(self) -> str:
        progress = self._pipeline.progress
        return f"{progress.frames / max(progress.seconds, 1e-9):,.0f} frames/s"

    def _describe_returns(self) -> str:
        described = (f"{k.replace('/', ' ')} {v:.4g}" for k, v in sorted(self._returns.items()))
        return ", ".join(described) or "no return yet"

    def close(self) -> None:
        self._bar.close()

    def summarize(self) -> None:
        pipeline, progress = self._pipeline, self._pipeline.progress
        steppers = [one.stepper for one in pipeline.learners.values() if one.stepper]
        skipped = sum(stepper.skipped_updates for stepper in steppers)
        self._say(
            f"{'Finished' if pipeline.finished else 'Stopped'} after {progress.frames:,} frames, "
            f"{progress.episodes:,} episodes and {sum(s.updates for s in steppers):,} updates, in "
            f"{progress.seconds:.0f} s ({self._speed()})"
        )
        if self._returns:
            self._say(f"Latest: {self._describe_returns()}")
        if skipped:
            self._say(f"Updates skipped for a non-finite gradient: {skipped:,}")
        self._say(f"The policy, curves, metrics and checkpoints are in {pipeline.run_dir}")
        if not pipeline.finished:
            by_command = pipeline.origin.recipe and not pipeline.origin.swapped
            launcher = f"torchrun --nproc-per-node {pipeline.ranks.size} --no-python " * (
                pipeline.ranks.size > 1
            )
            self._say(
                f"To go on: {launcher}truestep resume {shlex.quote(str(pipeline.run_dir))}"
                if by_command
                else f"To go on: truestep.pipelines.resume({str(pipeline.run_dir)!r}, build=...)"
            )
