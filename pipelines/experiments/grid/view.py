"""What a person sees while a grid trains."""

import sys
import time
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from truestep.components.tables import printable
from truestep.pipelines.experiments.grid.jobs import Job
from truestep.pipelines.experiments.grid.work import LOG, Outcome
from truestep.pipelines.experiments.reports.tables import Table
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.wording import describe_returns, duration, shortest

_MOST_BARS = 12
_BAR = "{percentage:3.0f}%|{bar:20}| {desc}"


class View:
    """On a terminal, a bar for the grid and for each run. In a log file, a line now and then."""

    def __init__(self, jobs: Sequence[Job], warned: set[str]) -> None:
        self._jobs, self._warned = jobs, warned
        self._shares = {j.name: 1.0 if j.state == "finished" else _share(j, _row(j)) for j in jobs}
        self._ended = sum(job.state == "finished" for job in jobs)
        self._began, self._share_at_first = time.monotonic(), self._share()
        self._twentieths_shown = int(self._share() * 20)
        self._whole = _new_bar()
        self._bars: list[tqdm] = []

    def started(self, job: Job) -> None:
        if self._whole.disable:
            say(f"{'Resuming' if job.state == 'begun' else 'Starting'} {job.name}")

    def update(self, running: Sequence[Job]) -> None:
        lines = []
        for job in running:
            row = _row(job)
            self._shares[job.name] = _share(job, row)
            lines.append((self._shares[job.name], f"{job.name}: {_describe(row)}"))
        if self._whole.disable:
            if int(self._share() * 20) > self._twentieths_shown:
                self._twentieths_shown = int(self._share() * 20)
                say(f"{self._share():4.0%}  {self._describe_whole()}")
            return
        lines = lines[:_MOST_BARS]
        while len(self._bars) > len(lines):
            self._bars.pop().close()
        while len(self._bars) < len(lines):
            self._bars.append(_new_bar())
        lines.insert(0, (self._share(), self._describe_whole()))
        for bar, (share, text) in zip([self._whole, *self._bars], lines, strict=True):
            bar.n = share
            bar.set_description_str(text)

    def ended(self, job: Job, outcome: Outcome) -> None:
        if outcome.status != "stopped":
            self._shares[job.name], self._ended = 1.0, self._ended + 1
        show_warnings(job, outcome, self._warned)
        if outcome.error:
            say(f"Failed {job.name}: {outcome.error}")
        else:
            say(f"{outcome.status.capitalize()} {job.name}: {_describe(_row(job))}")

    def close(self) -> None:
        for bar in [*reversed(self._bars), self._whole]:
            bar.close()

    def _share(self) -> float:
        return sum(self._shares.values()) / len(self._jobs)

    def _describe_whole(self) -> str:
        text = f"{self._ended} of {len(self._jobs)} runs have ended"
        gained = self._share() - self._share_at_first
        if gained <= 0 or self._share() >= 1:
            return text
        left = (time.monotonic() - self._began) * (1 - self._share()) / gained
        return f"{text}, about {duration(left)} left"


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def show_warnings(job: Job, outcome: Outcome, warned: set[str]) -> None:
    """Each warning once, although every seed gives it."""
    for warning in outcome.warnings:
        if warning not in warned:
            warned.add(warning)
            tqdm.write(f"{job.name}: {warning}", sys.stderr)


def listing(jobs: Sequence[Job]) -> str:
    """What would be done with each run."""
    actions = {"new": "start", "begun": "resume", "finished": "skip"}
    return "\n".join(f"{actions[job.state]:6}  {printable(job.name)}" for job in jobs)


def summary(jobs: Sequence[Job], outcomes: Mapping[str, Outcome]) -> str:
    """A row for each run, and the cause of each failure."""
    rows, failures = [], []
    for job in jobs:
        outcome, row = outcomes.get(job.name), _row(job)
        if outcome is None:
            status = {"new": "not started", "begun": "stopped", "finished": "finished"}[job.state]
        elif outcome.error:
            status = "failed"
            log = job.folder / LOG
            where = f" (see {shortest(log)})" if log.exists() else ""
            failures.append(f"{job.name} failed: {outcome.error}{where}")
        else:
            status = outcome.status
        rows.append([job.name, status, row.get("frames", 0), duration(row.get("seconds", 0))])
    return "\n".join([str(Table(["run", "status", "frames", "time"], rows)), *failures])


def _new_bar() -> tqdm:
    return tqdm(
        total=1, bar_format=_BAR, dynamic_ncols=True, leave=False, disable=not sys.stderr.isatty()
    )


def _row(job: Job) -> Row:
    return metrics_log.latest_values(job.folder / metrics_log.NAME)


def _share(job: Job, row: Row) -> float:
    return float(min(1, max(row.get(key, 0) / limit for key, limit in job.limits.items())))


def _describe(row: Row) -> str:
    return f"{row['frames']:,} frames, {describe_returns(row)}" if row else "no iteration yet"
