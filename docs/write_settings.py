"""Write settings.md from the settings' declarations: python docs/write_settings.py"""

from collections import defaultdict
from pathlib import Path

from truestep.pipelines.cli.flags import as_typed
from truestep.pipelines.settings.subjects import by_subject
from truestep.recipes.catalog import RECIPES

INTRODUCTION = """# Settings

Each is a flag (`--num-envs 16`), a key of a `--config` file, and an argument of `Config`.
[Runs](runs.md#settings) says how they combine. A resumed run cannot change those marked *fixed*.

<!-- Written by write_settings.py. Edit the declarations instead. -->
"""


def row(name: str) -> str:
    having = {recipe: own for recipe, own in RECIPES.items() if name in own.model_fields}
    defaults, meanings = defaultdict(list), {}
    for recipe, own in having.items():
        field = own.model_fields[name]
        defaults[as_typed(field.get_default(call_default_factory=True))].append(recipe)
        meanings.setdefault(field.description, recipe)
    usual, *others = defaults
    default = "<br>".join([f"`{usual}`", *(f"`{x}`: {', '.join(defaults[x])}" for x in others)])
    usual, *others = meanings
    meaning = " ".join([usual, *(f"In {meanings[other]}: {other}" for other in others)])
    if fixed := [recipe for recipe, own in having.items() if name in own.fixed_settings]:
        meaning += " *Fixed.*" if len(fixed) == len(having) else f" *Fixed in {', '.join(fixed)}.*"
    recipes = "all" if len(having) == len(RECIPES) else ", ".join(having)
    return f"| `{name}` | {default} | {meaning} | {recipes} |\n"


def page() -> str:
    text = INTRODUCTION
    names = dict.fromkeys(name for own in RECIPES.values() for name in own.model_fields)
    for subject, own in by_subject(names).items():
        text += f"\n## {subject[0].upper()}{subject[1:]}\n\n"
        text += "| Setting | Default | Meaning | Recipes |\n|---|---|---|---|\n"
        text += "".join(map(row, own))
    return text


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
