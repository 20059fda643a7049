"""Write settings.md from the settings' declarations: python docs/write_settings.py"""

import json
from collections import defaultdict
from pathlib import Path

from truestep.components.optim.schedules import schedule_to_dict
from truestep.recipes.catalog import RECIPES, settings_of

_RECIPES = {name: settings_of(name) for name in RECIPES}

INTRODUCTION = """# Settings

Each is a flag (`--num-envs 16`), a key of a `--config` file, and an argument of `Config`.
[Runs](runs.md#settings) says how they combine. A resumed run cannot change those marked *fixed*.

<!-- Written by write_settings.py. Edit the declarations instead. -->
"""


def defaults(name: str, recipes: tuple[str, ...]) -> str:
    users = defaultdict(list)
    for recipe in recipes:
        value = _RECIPES[recipe].model_fields[name].get_default(call_default_factory=True)
        users[json.dumps(value, default=schedule_to_dict).strip('"')].append(recipe)
    usual, *others = users
    return "<br>".join([f"`{usual}`", *(f"`{x}`: {', '.join(users[x])}" for x in others)])


def row(name: str, recipes: tuple[str, ...]) -> str:
    classes = [_RECIPES[recipe] for recipe in recipes]
    meanings = {}
    for recipe, config in zip(recipes, classes, strict=True):
        meanings.setdefault(config.model_fields[name].description, recipe)
    usual, *others = meanings
    meaning = " ".join([usual, *(f"In {meanings[other]}: {other}" for other in others)])
    fixed = [r for r, config in zip(recipes, classes, strict=True) if name in config.fixed_settings]
    if fixed:
        meaning += " *Fixed.*" if len(fixed) == len(recipes) else f" *Fixed in {', '.join(fixed)}.*"
    return f"| `{name}` | {defaults(name, recipes)} | {meaning} |\n"


def page() -> str:
    sections = defaultdict(list)
    for name in dict.fromkeys(name for config in _RECIPES.values() for name in config.model_fields):
        recipes = tuple(r for r, config in _RECIPES.items() if name in config.model_fields)
        sections[recipes].append(row(name, recipes))
    text = INTRODUCTION
    for recipes, rows in sections.items():
        title = "Every recipe" if len(recipes) == len(_RECIPES) else ", ".join(recipes)
        text += f"\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
