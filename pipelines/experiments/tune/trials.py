"""A recipe as a Ray Tune trainable."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.experiments.tune.space import round_counts
from truestep.pipelines.runs.metrics_log import Row
from truestep.pipelines.runs.origin import load_recipe, recipe
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.files import overlay


def trainable(
    name: str | ModuleType, /, *, metric: str = "eval/return", **settings: Any
) -> Callable[[dict[str, Any]], None]:
    """A function for `ray.tune.Tuner`, whose `param_space` holds settings, nested or dotted.

    Each row of metrics that has `metric` is reported, with two more entries: "score", which is
    that metric, and "progress", the percentage of the run
    that is done. The run's folder is `run` in the trial's.

    Args:
        name: A recipe's module, its name, or the path of its file.
        metric: What "score" is.
        settings: Those that all trials share.
    """
    source = name if isinstance(name, str) else str(name.__file__)
    if isinstance(name, ModuleType) and name.__package__ == "truestep.recipes":
        source = Path(source).stem
    # Trials have working directories of their own.
    source = str(Path(source).expanduser().resolve()) if source.endswith(".py") else source
    here = Path.cwd()

    def train(sample: dict[str, Any]) -> None:
        from ray import tune

        config_class = load_recipe(source).Config
        context = tune.get_context()
        run_dir = Path(context.get_storage().trial_fs_path) / "run"
        with contextlib.chdir(here if here.is_dir() else "."):
            values = overlay({"threads": 1} | settings, round_counts(config_class, sample))
            config = config_class(**values, run_dir=run_dir)
            with contextlib.closing(scored_rows(source, config, metric)) as rows:
                for row in rows:
                    tune.report(row)

    train.__name__ = Path(source).stem
    return train


def scored_rows(source: str, config: RunSettings, metric: str) -> Any:
    """Train, or resume what an interrupted sweep left, and yield the rows that have a score."""
    from truestep.pipelines.saved_runs import resume

    assert config.run_dir is not None
    begun = (config.run_dir / "config.yaml").exists()
    with resume(config.run_dir) if begun else recipe(load_recipe(source).build)(config) as pipeline:
        earlier = itertools.islice(
            RunFolder(config.run_dir).each_row(), pipeline.progress.iterations
        )
        rows: Iterator[Row] = (row for part in (earlier, pipeline) for row in part)
        key, scored = metric_key(pipeline, metric), False
        for row in rows:
            sporadic = key.endswith("eval/return") or "info/" in key
            if key not in row and row["updates"] > 1 and not (sporadic or scored):
                raise SetupError(f"the run logs no metric {key!r}{suggest(key, row)}")
            if row.get(key) is not None and math.isfinite(row[key]):
                scored = True
                yield {**row, "score": row[key], "progress": _progress(row, config)}
        if not scored:
            raise SetupError(f"the run never had a value for the metric {key!r}")


def metric_key(pipeline: Any, metric: str) -> str:
    """The metric's key in a row. Where one group learns, its name may be left out."""
    groups = [name for name, learner in pipeline.learners.items() if learner.stepper]
    whole_run = metric in ("episodes", "frames", "seconds", "train/length")
    if groups == [""] or whole_run or metric.partition("/")[0] in pipeline.learners:
        return metric
    if len(groups) > 1:
        raise SetupError(f"metric: several groups learn, so name one, as in {groups[0]}/{metric}")
    return f"{groups[0]}/{metric}"


def _progress(row: Mapping[str, Any], config: RunSettings) -> int:
    limits = {"frames": config.total_frames, "episodes": config.total_episodes}
    return int(min(100, max(100 * row[key] // limit for key, limit in limits.items() if limit)))
