"""What a sweep ends with: a table of trials, a plot, and the best settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.components.errors import TruestepError
from truestep.components.tables import format_table


@dataclass(frozen=True)
class Trial:
    path: Path
    sample: dict[str, Any]
    score: float | None
    frames: int
    finished: bool
    error: str | None

    @property
    def status(self) -> str:
        return "failed" if self.error else "finished" if self.finished else "stopped"


def summarize(trials: Sequence[Trial], folder: Path, metric: str, minimize: bool) -> str:
    """Write trials.txt, sweep.png and best.yaml, and return the text to print."""
    sign = 1 if minimize else -1
    # Only a finished trial's settings reproduce its score.
    ranked = sorted(
        trials, key=lambda t: (t.status != "finished", t.score is None, sign * (t.score or 0))
    )
    names = list(dict.fromkeys(name for trial in ranked for name in trial.sample))
    rows = [
        [
            t.path.name,
            t.status,
            f"{t.frames:,}",
            _cell(t.score, 6),
            *(_cell(t.sample.get(n)) for n in names),
        ]
        for t in ranked
    ]
    lines = [format_table([["trial", "status", "frames", metric, *names], *rows])]
    lines += [f"{trial.path.name} failed: {trial.error}" for trial in ranked if trial.error]
    text = "\n".join(lines)
    (folder / "trials.txt").write_text(text + "\n", encoding="utf-8")
    if not ranked or ranked[0].status != "finished" or ranked[0].score is None:
        print(text)
        raise TruestepError("no trial has finished, so there is no best.yaml")
    best = ranked[0]
    (folder / "best.yaml").write_bytes((best.path / "run" / "config.yaml").read_bytes())
    (folder / "sweep.png").write_bytes(_plot(ranked, names, metric))
    return (
        f"{text}\n\nBest {metric}: {best.score:.6g}, by trial {best.path.name}. Its settings are "
        f"in {folder / 'best.yaml'}, and the plot is {folder / 'sweep.png'}."
    )


def _cell(value: Any, digits: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _plot(trials: Sequence[Trial], names: Sequence[str], metric: str) -> bytes:
    """The score against each searched setting."""
    from truestep.pipelines.logging.plots import add_legend, as_text, panels, to_png

    figure = panels(len(names))
    for axes, name in zip(figure.axes, names, strict=True):
        values = [trial.sample[name] for trial in trials if name in trial.sample]
        numeric = all(type(value) in (int, float) for value in values)
        for status, marker in (("finished", "o"), ("stopped", "x")):
            own = [t for t in trials if t.status == status and t.score is not None]
            positions = [t.sample[name] if numeric else as_text(t.sample[name]) for t in own]
            if own:
                axes.plot(positions, [t.score or 0 for t in own], marker, label=status)
        if numeric and min(values) > 0 and max(values) > 10 * min(values):
            axes.set_xscale("log")
        axes.set(xlabel=as_text(name), ylabel=as_text(metric))
    add_legend(figure.axes[0])
    return to_png(figure)
