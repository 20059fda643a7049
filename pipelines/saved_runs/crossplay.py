"""Every pairing of several runs' groups."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from truestep.components.errors import SetupError, suggest
from truestep.components.networks.actor import joint_policy
from truestep.pipelines.experiments.reports.pairings import Pairings, names_of
from truestep.pipelines.runs.checkpoints import choose_checkpoint
from truestep.pipelines.runs.stored_run import runs_under
from truestep.pipelines.saved_runs.playing import Players, open_players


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
    chosen = [choose_checkpoint(run, best) for run in runs]
    with closing(open_players(*chosen[0], seed=seed)) as host:
        groups = list(host.actors)
        if len(groups) < 2:
            raise SetupError(f"crossplay needs several agent groups, but {runs[0]} has only one")
        group = group or groups[0]
        if group not in groups:
            raise SetupError(f"there is no group {group!r}, only {groups}{suggest(group, groups)}")
        everyone = [host, *(host.guest(run, best) for run in runs[1:])]
        actors = [{name: one.actor_for(name, host) for name in groups} for one in everyone]
        returns = {name: np.zeros((len(runs), len(runs), episodes)) for name in groups}
        with host.pipeline.make_evaluator(min(episodes, host.num_envs)) as evaluator:
            for row, column in itertools.product(range(len(runs)), repeat=2):
                policy = joint_policy(actors[column] | {group: actors[row][group]})
                for name, played in evaluator(policy, episodes).items():
                    returns[name][row, column] = played
    names = names_of(chosen)
    return Pairings(names, group, returns, _notes(names, everyone))


def _notes(names: list[str], everyone: list[Players]) -> list[str]:
    notes, settings = [], [one.folder.settings() for one in everyone]
    differing = [
        key
        for key in ("env_kwargs", "max_episode_steps", "curriculum")
        if any(own.get(key) != settings[0].get(key) for own in settings)
    ]
    if differing:
        notes.append(
            f"All pairings had the {' and '.join(differing)} of {everyone[0].folder.path}."
        )
    for name, players in zip(names, everyone, strict=True):
        for group in players.actors:
            if group not in players.pipeline.exports.groups:
                notes.append(f"In {name}, a fixed function plays {group}.")
    return notes


def _runs_in(path: Path) -> list[Path]:
    return [run.path for run in runs_under(path)] or [path]
