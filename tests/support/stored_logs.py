"""Runs whose logs are written by hand."""

from contextlib import closing
from pathlib import Path

from truestep.pipelines.runs.origin import Origin
from truestep.pipelines.runs.run_folder import RunFolder
from truestep.recipes.catalog import settings_of


def stored(recipe="ppo", returns=(0, 1), every=100, keys=("train/return",), done=True, **settings):
    """A run whose log has these returns, `every` so many frames and a tenth as many seconds."""
    folder = RunFolder(f"runs/{len(list(Path().glob('runs/*')))}")
    with closing(folder):
        folder.claim()
        folder.begin(Origin(recipe), settings_of(recipe)(**settings).resolved().to_data(), 0, 0)
        for index, value in enumerate(returns, 1):
            row = {"iteration": index, "frames": index * every, "seconds": index * every / 10}
            folder.log(row | dict.fromkeys(keys, value) | {"lr": 0.1}, durable=False)
        if done:
            folder.set_status("finished")
    return folder
