"""A sweep on Ray Tune."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truestep.components.errors import SetupError, missing_extra
from truestep.pipelines.experiments.tune.cluster import started_ray
from truestep.pipelines.experiments.tune.report import Trial, summarize
from truestep.pipelines.experiments.tune.space import SearchSpace, round_counts
from truestep.pipelines.experiments.tune.trials import metric_key, trainable
from truestep.pipelines.runs.formats import FORMAT, require_known_format
from truestep.pipelines.runs.origin import load_recipe, recipe
from truestep.pipelines.runs.run_folder import RunFolder, atomic_write
from truestep.pipelines.settings.files import read_settings, to_yaml

SEARCHERS = ("hyperopt", "optuna", "random", "grid")


@dataclass(frozen=True)
class Sweep:
    """
    Attributes:
        recipe: A bundled recipe's name, or the absolute path of a recipe file.
        asha: Whether weak trials are stopped early.
        seed: For the searcher.
    """

    recipe: str
    space: SearchSpace
    searcher: str = "hyperopt"
    trials: int = 20
    metric: str = "eval/return"
    minimize: bool = False
    asha: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.trials < 1:
            raise SetupError(f"trials must be at least 1, but got {self.trials}")
        for name, dimension in self.space.dimensions.items():
            if self.searcher == "grid" and dimension.kind != "choice":
                raise SetupError(f"{name}: a grid needs a choice, not a {dimension.kind} range")
        if (
            self.metric.endswith("eval/return")
            and not self.space.config(self.space.first).eval_episodes
        ):
            raise SetupError(
                "eval_episodes is 0, so there is no eval/return; give another --metric"
            )
        for module in ("ray", *({self.searcher} - {"random", "grid"})):
            if importlib.util.find_spec(module) is None:
                raise missing_extra("truestep tune", "tune")

    def run(self, folder: Path, parallel: int, address: str | None = None, gpus: float = 0) -> str:
        """Run the trials, or those that an interrupted sweep in `folder` has left, and report."""
        folder = folder.expanduser().resolve()
        if address is None:  # A cluster may have GPUs and environments that this machine lacks.
            _require_gpus(gpus)
            module, first = load_recipe(self.recipe), self.space.config(self.space.first)
            with recipe(module.build)(module.Config(**dict(first))) as trial:
                metric_key(trial, self.metric)
        with self._claim(folder) as earlier_values, started_ray(address, parallel):
            print(f"{self._planned} trials, {parallel} at a time, in {folder}", flush=True)
            results = self._tuner(folder, parallel, gpus, earlier_values).fit()
            trials = [self._trial(result) for result in results]
            # Ray calls a trial terminated also if an interruption has ended it.
            ended = sum(bool(one.error or (one.metrics or {}).get("done")) for one in results)
            if ended < max(len(results), self._planned):
                print(f"The sweep was interrupted. Repeat the command to resume {folder}")
                raise KeyboardInterrupt
        return summarize(trials, folder, self.metric, self.minimize)

    @property
    def _planned(self) -> int:
        grid = math.prod(len(dimension.values) for dimension in self.space.dimensions.values())
        return grid if self.searcher == "grid" else self.trials

    @contextlib.contextmanager
    def _claim(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Gives the values of the settings that were added after the sweep began."""
        dimensions = {name: {d.kind: d.values} for name, d in self.space.dimensions.items()}
        record = {**vars(self), "space": dimensions, "settings": self.space.fixed}
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / ".lock").acquire(blocking=False):
                file = folder / "sweep.yaml"
                if not file.exists():
                    known = list(self.space.config_class.earlier_values)
                    content = to_yaml({"format": FORMAT, **record, "known": known})
                    with atomic_write(file) as stream:
                        stream.write(content.encode())
                before = read_settings(file)
                require_known_format(before.get("format"), file)
                for name, value in record.items():
                    if before.get(name) != value:
                        raise SetupError(
                            f"{folder} holds a sweep that differs in its {name}. Repeat the same "
                            "command to resume it, or choose another --sweep-dir."
                        )
                earlier = self.space.config_class.earlier_values
                yield {k: v for k, v in earlier.items() if k not in before.get("known", ())}
        except Timeout:
            raise SetupError(f"another process is writing to {folder}") from None

    def _tuner(
        self, folder: Path, parallel: int, gpus: float, earlier_values: dict[str, Any]
    ) -> Any:
        from ray import tune

        train_sample = trainable(
            self.recipe, metric=self.metric, **earlier_values | self.space.fixed
        )
        dimensions = self.space.dimensions
        # Ray lets a trial that asked for no GPU see all of them, and "auto" would take the first.
        hides_gpus = gpus == 0 and self.space.config(self.space.first).device == "auto"

        def train(drawn: dict[str, Any]) -> None:
            if hides_gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            train_sample(_decode(dimensions, drawn))

        function = tune.with_resources(train, {"cpu": 1, "gpu": gpus})
        if tune.Tuner.can_restore(str(folder / "trials")):
            print(f"Resuming the sweep in {folder}", flush=True)
            return tune.Tuner.restore(str(folder / "trials"), function)

        # Searchers see a choice as an index, since they turn lists into tuples and reject dicts.
        choose = tune.grid_search if self.searcher == "grid" else tune.choice
        space = {}
        for name, dimension in dimensions.items():
            if dimension.kind == "choice":
                space[name] = choose(list(range(len(dimension.values))))
            else:
                low, high = dimension.values
                # Ray's randint leaves out its upper end.
                space[name] = getattr(tune, dimension.kind)(
                    low, high + (dimension.kind == "randint")
                )
        asha = tune.schedulers.ASHAScheduler(
            "progress", max_t=101, grace_period=20, reduction_factor=2
        )
        return tune.Tuner(
            function,
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="score",
                mode="min" if self.minimize else "max",
                search_alg=self._search_algorithm(parallel),
                scheduler=asha if self.asha else None,
                num_samples=1 if self.searcher == "grid" else self.trials,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="trials",
                storage_path=str(folder),
                verbose=0,
                callbacks=[_announcer(self.metric)],
            ),
        )

    def _search_algorithm(self, parallel: int) -> Any:
        from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter

        if self.searcher in ("random", "grid"):
            return BasicVariantGenerator(max_concurrent=parallel, random_state=self.seed)
        if self.searcher == "hyperopt":
            from ray.tune.search.hyperopt import HyperOptSearch

            # Its default of 20 random trials would be the whole of a small sweep.
            random_trials = min(20, max(2, self.trials // 3))
            searcher = HyperOptSearch(n_initial_points=random_trials, random_state_seed=self.seed)
        else:
            import optuna
            from ray.tune.search.optuna import OptunaSearch

            optuna.logging.set_verbosity(optuna.logging.WARNING)
            searcher = OptunaSearch(seed=self.seed)
        return ConcurrencyLimiter(searcher, parallel)

    def _trial(self, result: Any) -> Trial:
        metrics, path = result.metrics or {}, Path(result.path)
        error = str(result.error).strip().splitlines()[-1] if result.error else None
        sample = {}
        if drawn := result.config:
            sample = round_counts(self.space.config_class, _decode(self.space.dimensions, drawn))
        run, finished = RunFolder(path / "run"), False
        if (run.path / "config.yaml").exists():
            used, finished = run.settings(), run.status() == "finished"
            sample |= {name: used[name] for name in sample if isinstance(used.get(name), int)}
        return Trial(path, sample, metrics.get("score"), metrics.get("frames", 0), finished, error)


def _require_gpus(per_trial: float) -> None:
    import torch

    present = torch.cuda.device_count()
    if not 0 <= per_trial <= present:
        raise SetupError(f"--gpus-per-trial is {per_trial:g}, but this machine has {present} GPUs")


def _decode(dimensions: dict[str, Any], drawn: dict[str, Any]) -> dict[str, Any]:
    return {
        name: d.values[drawn[name]] if d.kind == "choice" else drawn[name]
        for name, d in dimensions.items()
    }


def _announcer(metric: str) -> Any:
    from ray import tune

    class Announcer(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            score, progress = trial.last_result["score"], trial.last_result["progress"]
            outcome = f"{metric} {score:.5g} at {progress}% of its run"
            print(f"Trial {trial.trial_id}: {outcome}", flush=True)

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            print(f"Trial {trial.trial_id} failed; the sweep goes on", flush=True)

    return Announcer()
