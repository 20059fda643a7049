"""Write api.md from the docstrings: python docs/write_api.py"""

import importlib
import inspect
import re
from pathlib import Path

from pydantic import BaseModel

MODULES = [
    "components",
    "pipelines",
    "pipelines.env_sources",
    "pipelines.groups",
    "recipes.parts",
    "recipes.settings",
]

# Types have no docstring of their own.
ALIASES = {
    "Scheduled": "The type of a setting that takes a number of at least 0, or a schedule.",
    "ScheduledFraction": "The same, for values from 0 to 1.",
}

INTRODUCTION = """# API reference

<!-- Written by write_api.py. Edit the docstrings instead. -->

## What is public

The names on this page, each recipe's `Config` and `build`, every [setting](settings.md) and the
`truestep` command are public: a release that changes one gives the upgrade step in the
[changelog](../CHANGELOG.md). Any other module, and any name that starts with an underscore, may
change.
"""


def public_names(module) -> list[str]:
    if hasattr(module, "__all__"):
        return sorted(module.__all__, key=str.lower)
    return [
        name
        for name, thing in vars(module).items()
        if inspect.isclass(thing) or inspect.isfunction(thing)
        if not name.startswith("_") and thing.__module__.startswith(module.__name__)
    ]


def signature(name: str, function) -> str:
    """Without annotations, which the docstrings say more plainly."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    parameters = [p for p in parameters if p.name != "self"]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return name + re.sub(r"FieldInfo\(.*?\)", "...", text)


def markdown(docstring: str) -> str:
    text = re.sub(r"^(Args|Attributes):\n", r"\1:\n\n", inspect.cleandoc(docstring), flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^ {8}", "  ", text, flags=re.M)
    return re.sub(r"^(>>> .*\n.*)", r"```pycon\n\1\n```", text, flags=re.M)


def members(cls) -> str:
    lines = []
    for name, member in vars(cls).items():
        is_method = inspect.isfunction(member)
        if name.startswith(("_", "model_")) or not (is_method or isinstance(member, property)):
            continue
        # TensorDict puts properties of its own on a class when it is first instantiated.
        is_ours = (member if is_method else member.fget).__module__.startswith("truestep")
        if is_ours and member.__doc__:
            title = signature(name, member) if is_method else name
            lines.append(f"| `{title}` | {' '.join(member.__doc__.split())} |\n")
    return f"\n| Member | |\n|---|---|\n{''.join(lines)}" if lines else ""


def entry(name: str, thing) -> str:
    if name in ALIASES:
        return f"\n### {name}\n\n{ALIASES[name]}\n"
    assert thing.__doc__, f"{name} has no docstring"
    if inspect.isclass(thing) and issubclass(thing, BaseModel | Exception):
        title = f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
    else:
        # A metaclass or a protocol would hide the real parameters.
        is_protocol = getattr(thing, "_is_protocol", False)
        maker = getattr(thing, "__call__" if is_protocol else "__init__")
        title = signature(name, maker if inspect.isfunction(maker) else thing)
    text = f"\n### {name}\n\n`{title}`\n\n{markdown(thing.__doc__)}\n"
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        own = [f"`{field}`" for field in thing.model_fields if field in thing.__annotations__]
        text += f"\nIts own settings: {', '.join(own)}.\n" if own else ""
    return text + (members(thing) if inspect.isclass(thing) else "")


def page() -> str:
    text = INTRODUCTION
    for path in MODULES:
        module = importlib.import_module(f"truestep.{path}")
        text += f"\n## truestep.{path}\n"
        text += "".join(entry(name, getattr(module, name)) for name in public_names(module))
    return text


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
