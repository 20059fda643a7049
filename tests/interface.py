"""The public interface as data. To record a release: python tests/interface.py > interface.json"""

import contextlib
import importlib
import inspect
import io
import json
import re

RECIPES = ["ppo", "ppo_inverse_dynamics", "a2c", "mappo", "ippo", "sac", "td3", "ddpg"]
COMMANDS = ["resume", "eval", "compare", "tune", "copy"]
MODULES = [
    "components",
    "components.errors",
    "components.networks.encoder",
    "components.optim.schedules",
    "pipelines",
    "pipelines.compare",
    "pipelines.env_sources",
    "pipelines.flags",
    "pipelines.groups",
    "pipelines.launch",
    "pipelines.loop_settings",
    "pipelines.origin",
    "pipelines.run_folder",
    "pipelines.search_space",
    "pipelines.setting_types",
    "pipelines.settings",
    "pipelines.settings_file",
    "pipelines.sweep",
    "recipes.command",
    "recipes.parts",
    "recipes.settings",
    *(f"recipes.{name}" for name in RECIPES),
]


def parameters(function):
    """One word for each parameter: its name, its kind, and its default if it has one."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        word = f"{parameter.name}:{parameter.kind.name}"
        if parameter.default is not parameter.empty:
            is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
            word += f"={parameter.default!r}" if is_plain else "=..."
        words.append(word)
    return words


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("truestep")


def describe(thing):
    if inspect.isfunction(thing) and is_ours(thing):
        return {"parameters": parameters(thing)}
    if not (inspect.isclass(thing) and is_ours(thing)):
        return {}
    members = {}
    for base in filter(is_ours, thing.__mro__):
        for name in vars(base):
            if not name.startswith(("_", "model_")) and hasattr(thing, name):
                member = getattr(thing, name)
                members[name] = describe(member) if inspect.isfunction(member) else {}
    found = {"members": members, "bases": [b.__name__ for b in thing.__mro__[1:]]}
    if hasattr(thing, "model_fields"):
        found["settings"] = sorted(thing.model_fields)
    elif not issubclass(thing, BaseException) or "__init__" in vars(thing):
        found["parameters"] = parameters(thing)
    return found


def names_of(module):
    if hasattr(module, "__all__"):
        return module.__all__
    defined = re.findall(r"^(?:def |class )?([A-Za-z]\w*) ?[(:=]", inspect.getsource(module), re.M)
    aliased = re.findall(r"import (\w+) as \1$", inspect.getsource(module), re.M)
    return [name for name in [*defined, *aliased] if hasattr(module, name)]


def flags(command):
    from truestep.recipes.command import main

    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        main([command, "--help"])
    return re.findall(r"^  (--[\w-]+)", text.getvalue(), re.M)


def attributes():
    """What programs read from the objects of a run, which no signature shows."""
    from truestep.recipes import ppo, sac

    found = {}
    for recipe in (ppo, sac):
        with recipe.build(
            recipe.Config(buffer_size=9) if recipe is sac else recipe.Config()
        ) as run:
            learner = run.learner
            things = [run, run.progress, run.collector, run.collector.env, run.collector.policy]
            things += [learner, learner.stepper, learner.actor, learner.actor.encoder]
            for thing in things:
                own = [name for name in vars(thing) if not name.startswith("_")]
                found[type(thing).__name__] = (thing, sorted(own))
    return found


def record():
    modules = {name: importlib.import_module(f"truestep.{name}") for name in MODULES}
    return {
        "names": {
            f"{path}:{name}": describe(getattr(module, name))
            for path, module in modules.items()
            for name in names_of(module)
        },
        "flags": {command: flags(command) for command in [*RECIPES, *COMMANDS]},
        "attributes": {name: own for name, (_, own) in attributes().items()},
    }


if __name__ == "__main__":
    lines = [
        f' "{section}": {{\n'
        + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in entries.items())
        + "\n }"
        for section, entries in record().items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
