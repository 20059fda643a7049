"""What a person sees while a run trains."""

import logging
import sys
from time import monotonic

from tqdm import tqdm

from truestep.components.optim.schedules import Schedule
from truestep.pipelines.groups import prefixed
from truestep.pipelines.logging.observers import Observer, RunStatus
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.runs.wording import describe_returns, duration, shortest
from truestep.pipelines.settings.base import RunSettings

_logger = logging.getLogger("truestep")


class _ShowsInfo(logging.Handler):
    """Shows what the components log below a warning, such as what is being compiled."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            _say(record.getMessage())
        elif not logging.getLogger().handlers and logging.lastResort is not None:
            logging.lastResort.handle(record)  # As if this handler were not there.


class Console(Observer):
    """A progress bar on a terminal; in a log file, a line for each twentieth of the run."""

    def begin(self, status: RunStatus) -> None:
        self._status, config = status, status.config
        self._steppers = status.steppers
        self._unit = "frames" if config.total_frames else "episodes"
        self._total = config.total_frames or config.total_episodes or 1
        self._position = min(vars(status.progress)[self._unit], self._total)
        self._returns: dict[str, float] = {}
        self._audits_shown: set[str] = set()
        self._first_row: tuple[float, int] | None = None
        self._handler, self._level = _ShowsInfo(), _logger.level
        _logger.addHandler(self._handler)
        _logger.setLevel(self._level or logging.INFO)
        _introduce(status)
        self._bar = tqdm(
            total=self._total,
            initial=self._position,
            bar_format="{percentage:3.0f}%|{bar:10}| {desc}",
            dynamic_ncols=True,
            leave=False,
            disable=not sys.stderr.isatty(),
        )

    def observe(self, row: Row) -> None:
        self._show_audits()
        self._returns |= {k: v for k, v in row.items() if k.endswith("/return") and v is not None}
        before, self._position = self._position, min(row[self._unit], self._total)
        left = self._seconds_left()
        pace = f"{duration(left)} left, {self._speed()}" if left else self._speed()
        # A narrow terminal cuts the line off, so the returns, which may be many, come last.
        line = f"{row['frames']:,} frames, {pace}, {describe_returns(self._returns)}"
        if not self._bar.disable:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(self._position - before)
        elif self._position * 20 // self._total > before * 20 // self._total:
            _say(f"{self._position / self._total:4.0%}  {line}")

    def _show_audits(self) -> None:
        for group, stepper in self._steppers.items():
            if group not in self._audits_shown and stepper.audit and stepper.metrics:
                self._audits_shown.add(group)
                where = f"each module of {group}" if group else "each module"
                _say(f"\nGradient norm of each loss in {where}:\n{stepper.audit.table()}\n")

    def _seconds_left(self) -> float | None:
        """At the pace since the first iteration here, which compiling and warming up distort."""
        now = monotonic()
        if self._first_row is None:
            self._first_row = now, self._position
        began, position = self._first_row
        if self._position == position:
            return None
        return (now - began) * (self._total - self._position) / (self._position - position)

    def _speed(self) -> str:
        progress = self._status.progress
        return f"{progress.frames / max(progress.seconds, 1e-9):,.0f} frames/s"

    def end(self, status: RunStatus) -> None:
        self.close()
        progress, steppers = status.progress, self._steppers.values()
        _say(
            f"{'Finished' if status.finished else 'Stopped'} after {progress.frames:,} frames, "
            f"{progress.episodes:,} episodes and {sum(s.updates for s in steppers):,} updates, in "
            f"{progress.seconds:.0f} s ({self._speed()})"
        )
        if self._returns:
            _say(f"Latest: {describe_returns(self._returns)}")
        if skipped := sum(stepper.skipped_updates for stepper in steppers):
            _say(f"Updates skipped for a non-finite gradient: {skipped:,}")
        _say(_describe_files(status))
        if not status.finished:
            _say(f"To resume: {_how_to_resume(status)}")

    def close(self) -> None:
        self._bar.close()
        _logger.removeHandler(self._handler)
        _logger.setLevel(self._level)


def _say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def _describe_files(status: RunStatus) -> str:
    folder = status.run_dir
    has_policy = bool(RunFolder(folder).exported_groups())
    kinds = ["policy"] if has_policy else []
    kinds += ["curves", "metrics"] if (folder / "curves.png").exists() else ["metrics"]
    text = f"The {', '.join(kinds)} and checkpoints are in {shortest(folder)}"
    if has_policy or not status.steppers:
        return text
    written = ", ".join(sorted(file.name for file in folder.glob("policy*.pt2")))
    lack = (
        f"Of the policies, only {written} could be written" if written else "No policy was written"
    )
    return f"{text}\n{lack}"


def _introduce(status: RunStatus) -> None:
    config = status.config
    ranks = f" on {status.ranks} ranks" if status.ranks > 1 else ""
    env = "your environment" if "env" in status.origin.swapped else config.env
    doing = f"Training {status.origin.name}" if status.steppers else "Only playing"
    _say(f"{doing} on {env}{ranks}, in {shortest(status.run_dir)}")
    if config.preset_names:
        names = ", ".join(config.preset_names)
        _say(f"The preset for {config.env} sets {names} (--no-preset turns it off)")
    for name, value in config:
        _describe_schedule(name, value, config)
    for group, changes in config.group_changes.items():
        own = config.for_group(group)
        for name in filter(changes.__contains__, type(own).model_fields):
            _describe_schedule(prefixed(group, name), getattr(own, name), own)


def _describe_schedule(name: str, value: object, config: RunSettings) -> None:
    if not isinstance(value, Schedule):
        return
    length = config.length_in(value.clock) or value.duration
    tick = {"frames": config.iteration_frames, "episodes": 0}.get(value.clock, 1)
    if length is None:
        last = 1000
    elif tick:
        # The last update sees the clock as it stood before that update's own tick.
        last = (length - 1) // tick * tick
    else:
        last = length
    points = sorted({0, min((last + tick) // 2, last), last})
    values = ", ".join(f"{value(n):.4g} at {n:,}" for n in points)
    _say(f"Schedule for {name}, by {value.clock}: {values}")


def _how_to_resume(status: RunStatus) -> str:
    if status.origin.swapped or not status.origin.recipe:
        return f"truestep.pipelines.resume({shortest(status.run_dir)!r}, build=...)"
    command = f"truestep resume {shortest(status.run_dir, quoted=True)}"
    if status.ranks > 1:
        return f"torchrun --nproc-per-node {status.ranks} --no-python {command}"
    return command
