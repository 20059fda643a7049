"""Every pairing of several runs' groups."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from truestep.components.errors import SetupError, suggest
from truestep.components.policies.fixed import FixedPolicy
from truestep.pipelines.experiments.reports.pairings import Pairings, names_of
from truestep.pipelines.runs.checkpoints import choose_checkpoint
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.pipelines.runs.stored_run import runs_under
from truestep.pipelines.saved_runs.opened import SavedRun
from truestep.pipelines.settings.fields import require_at_most


def crossplay(
    runs: Sequence[str | Path],
    episodes: int = 100,
    *,
    group: str | None = None,
    best: bool = False,
    seed: int | None = None,
) -> Pairings:
    """Play one group of each run with the other groups of each run.

    All pairings play in the first run's environment, from the same starting states.

    Args:
        runs: Run folders, folders that hold them, or checkpoint files. Their recipes may differ.
        episodes: For each pairing.
        group: The group that the rows stand for. By default the first.
        best: Take each run's best checkpoint, instead of its latest.
        seed: For the starting states.
    """
    runs = [found for run in runs for found in _runs_in(Path(run).expanduser())]
    if len(runs) < 2 or episodes < 1:
        raise SetupError("crossplay needs at least two runs or checkpoints, and one episode")
    require_at_most("episodes", episodes)
    chosen = [choose_checkpoint(run, best) for run in runs]
    with SavedRun(*chosen[0], seed=seed) as host:
        groups = list(host.actors)
        if len(groups) < 2:
            raise SetupError(f"crossplay needs several agent groups, but {runs[0]} has only one")
        group = group or groups[0]
        if group not in groups:
            raise SetupError(f"there is no group {group!r}, only {groups}{suggest(group, groups)}")
        actors = [host.contestants, *(host.guests(run, groups, best) for run in runs[1:])]
        returns = {name: np.zeros((len(runs), len(runs), episodes)) for name in groups}
        for row, column in itertools.product(range(len(runs)), repeat=2):
            pairing = actors[column] | {group: actors[row][group]}
            for name, played in host.play(pairing, episodes).items():
                returns[name][row, column] = played
    names = names_of(chosen)
    return Pairings(names, group, returns, _notes(names, [folder for folder, _ in chosen], actors))


def _notes(
    names: list[str], folders: list[RunFolder], actors: list[dict[str, nn.Module]]
) -> list[str]:
    notes, settings = [], [folder.settings() for folder in folders]
    differing = [
        key
        for key in ("env_kwargs", "max_episode_steps", "curriculum")
        if any(own.get(key) != settings[0].get(key) for own in settings)
    ]
    if differing:
        notes.append(f"All pairings had the {' and '.join(differing)} of {folders[0].path}.")
    for name, own in zip(names, actors, strict=True):
        for group, actor in own.items():
            if isinstance(actor, FixedPolicy):
                notes.append(f"In {name}, a fixed function plays {group}.")
    return notes


def _runs_in(path: Path) -> list[Path]:
    return [run.path for run in runs_under(path)] or [path]
