"""Copies of recipes with some of their lines replaced, as docs/swapping.md tells users to make."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

from truestep.pipelines.runs.origin import load_recipe
from truestep.recipes.catalog import source_to_copy

from helpers import ROOT

PAGE = (ROOT / "docs" / "swapping.md").read_text("utf-8").partition("## TorchRL's parts")[2]
IMPORTS = """
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import *
from torchrl.data import *
from torchrl.envs import GymEnv
from torchrl.modules import MLP, DistributionalQValueActor
from torchrl.objectives import *
from torchrl.objectives.value import *
"""


class Row(NamedTuple):
    recipe: str
    env: str
    lines: list[str]
    result: str


def _rows():
    for part, recipe, lines, result in re.findall(
        r"^\| `(\w+)`.*? \| (.*?) \|(.*?)\| (.*) \|$", PAGE, re.M
    ):
        name, _, env = recipe.partition(" on ")
        yield part, Row(name, env, re.findall("`(.*?)`", lines), result)


TABLE = dict(_rows())


def swapped(recipe, *lines):
    """The module of a copy in which each line replaces the first that assigns the same name."""
    tree = ast.parse(source_to_copy(recipe))
    assignments = [x for x in ast.walk(tree) if isinstance(x, ast.Assign)]
    for line in lines:
        (new,) = ast.parse(line).body
        alike = [x for x in assignments if ast.unparse(x.targets[0]) == new.targets[0].id]
        # A recipe may assign a name in both branches of an `if`.
        for old in alike if new.targets[0].id in ("sac", "term", "loss", "dqn") else alike[:1]:
            old.value = new.value
    Path("mine.py").write_text(IMPORTS + ast.unparse(tree))
    return load_recipe("mine.py")
