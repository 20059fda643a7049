"""From the runs of the reference grid to the shipped results, and the manual's table and figure.

truestep grid recipes/reference/grid.yaml --run-dir runs/reference
python benchmarks/reference.py runs/reference
"""

import argparse
import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from truestep.pipelines.experiments.reports.paper import paper_style
from truestep.pipelines.experiments.reports.reference import METRIC, Reference, results_file
from truestep.pipelines.experiments.reports.series import read_series
from truestep.pipelines.experiments.reports.sorting import grouped, identity
from truestep.pipelines.runs import metrics_log
from truestep.pipelines.runs.stored_run import INCIDENTAL, StoredRun, runs_under

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "reference.png"
COLORS = {
    "mappo": "#0072B2",
    "ippo": "#D55E00",
    "maddpg": "#009E73",
    "masac": "#CC79A7",
    "qmix": "#E69F00",
}


def shared_settings(run: StoredRun) -> dict:
    return {name: x for name, x in run.settings.items() if name not in {"seed", *INCIDENTAL}}


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def reference_of(runs: Sequence[StoredRun]) -> Reference:
    """From the seeds of one method on one task."""
    series = []
    for run in runs:
        if run.status != "finished":
            raise SystemExit(f"{run.path} has not finished")
        (only,) = read_series(run, [METRIC], "frames").values()
        series.append(only)
    ends = [metrics_log.latest_values(run.path / metrics_log.NAME) for run in runs]
    return Reference(
        method=runs[0].settings["label"] or runs[0].origin.recipe,
        frames=[int(x) for x in series[0].x],
        seeds=[run.settings["seed"] for run in runs],
        returns=[[rounded(value) for value in own.values] for own in series],
        starts=[rounded(own.start) for own in series],
        seconds=[round(end["seconds"], 1) for end in ends],
        settings=shared_settings(runs[0]),
    )


def task_of(reference: Reference) -> str:
    arguments = reference.settings["env_kwargs"].items()
    return " ".join([reference.settings["env"], *(f"{name}={x}" for name, x in arguments)])


def row(reference: Reference, fixed: Reference) -> str:
    returns = np.array(reference.returns)
    last = returns[:, -1]
    cells = [
        f"`{task_of(reference)}`",
        f"`{reference.method}`",
        f"{last.mean():.3g} ({last.min():.3g} to {last.max():.3g})",
        f"{returns.mean(0).max():.3g}",
        f"{fixed.method} {np.mean(fixed.returns):.3g}",
        EngFormatter(sep="")(reference.frames[-1]),
        f"{np.median(reference.seconds) / 60:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def reward_per_step(run: StoredRun) -> float:
    """In the training episodes of the run's last tenth."""
    rows = list(metrics_log.each_row(run.path / metrics_log.NAME))
    reward = steps = 0.0
    for before, own in itertools.pairwise(rows):
        episodes = own["episodes"] - before["episodes"]
        if episodes and own["frames"] > 0.9 * rows[-1]["frames"]:
            reward += episodes * own["agents/train/return"]
            steps += episodes * own["train/length"]
    return reward / steps


def draw(tasks: Sequence[Sequence[Reference]]) -> None:
    rows = math.ceil(len(tasks) / 4)
    figure, lines = Figure(figsize=(7.5, 1.45 * rows), layout="constrained"), {}
    for place, references in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, 4, place, title=task_of(references[0]))
        for own in references:
            if own.is_fixed:
                style = {"color": "0.3", "linestyle": "--" if own.method == "heuristic" else ":"}
                lines[own.method] = axes.axhline(np.mean(own.returns), **style)
                continue
            x, returns = [0, *own.frames], np.column_stack([own.starts, own.returns])
            color = COLORS[own.method]
            (lines[own.method],) = axes.plot(x, returns.mean(0), color=color)
            axes.fill_between(x, returns.min(0), returns.max(0), color=color, alpha=0.2, lw=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("frames")
    figure.supylabel("evaluation return")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))
    figure.savefig(FIGURE, dpi=150)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of the grid's runs")
    runs = runs_under(parser.parse_args().folder)
    methods = grouped(runs, lambda run: identity([run.origin.recipe, shared_settings(run)]))
    order = [*COLORS, "heuristic", "random"]
    references = sorted(
        map(reference_of, methods), key=lambda own: (task_of(own), order.index(own.method))
    )
    lines = [json.dumps(dataclasses.asdict(own), separators=(",", ":")) for own in references]
    results_file().write_text("".join(f"{line}\n" for line in lines), "utf-8")
    tasks = grouped(references, task_of)
    with paper_style():
        draw(tasks)
    for *learners, fixed in tasks:
        print("\n".join(row(own, fixed) for own in learners))
    print("\nReward per step on the tasks of TorchRL's paper, by seed:")
    for own in methods:
        if own[0].origin.recipe == "mappo" and own[0].settings["total_frames"] == 1_500_000:
            rewards = [reward_per_step(run) for run in own]
            print(own[0].settings["env"], np.round(rewards, 4), f"mean {np.mean(rewards):.4f}")
