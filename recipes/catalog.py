"""The bundled recipes, and reading their source without importing torch."""

import ast
import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from truestep.pipelines.settings.base import RunSettings

# To add a recipe, write its file beside this one and name it here.
RECIPES = (
    "ppo",
    "ppo-inverse-dynamics",
    "a2c",
    "mappo",
    "ippo",
    "sac",
    "td3",
    "ddpg",
    "dqn",
    "maddpg",
    "iddpg",
    "masac",
    "isac",
    "qmix",
    "vdn",
    "iql",
)


@functools.cache
def settings_of(name: str) -> type[RunSettings]:
    """A twin of the recipe's `Config`, for `--help` and for checking flags at once.

    Importing the recipe would take seconds. This runs only its `Config` and the imports for that.
    """
    file = _file(name)
    module = ast.parse(file.read_text("utf-8"))
    declaration = _config_in(module)
    used = {node.id for node in ast.walk(declaration) if isinstance(node, ast.Name)}
    namespace: dict[str, Any] = {"__name__": f"{__package__}.{file.stem}"}
    if base := _varied_recipe(declaration):
        namespace[base] = SimpleNamespace(Config=settings_of(base))
        used.remove(base)
    imports = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for statement in imports:
        statement.names = [one for one in statement.names if (one.asname or one.name) in used]
    module.body = [*(statement for statement in imports if statement.names), declaration]
    exec(compile(module, file, "exec"), namespace)
    config_class: type[RunSettings] = namespace["Config"]
    return config_class


def source_to_copy(name: str) -> str:
    """A recipe's file. For a variant, it is that of the varied recipe, with both their settings."""
    source = _file(name).read_text("utf-8")
    declaration = _config_in(ast.parse(source))
    base = _varied_recipe(declaration)
    if base is None:
        return source
    own = str(ast.get_source_segment(source, declaration)).replace(f"{base}.Config", "BaseConfig")
    source = _file(base).read_text("utf-8")
    varied = str(ast.get_source_segment(source, _config_in(ast.parse(source))))
    return source.replace(varied, f"{varied.replace('Config', 'BaseConfig', 1)}\n\n\n{own}")


def _file(name: str) -> Path:
    return Path(__file__).with_name(f"{name.replace('-', '_')}.py")


def _config_in(module: ast.Module) -> ast.ClassDef:
    return next(n for n in module.body if isinstance(n, ast.ClassDef) and n.name == "Config")


def _varied_recipe(declaration: ast.ClassDef) -> str | None:
    """The recipe whose `Config` this one subclasses, as ippo's does mappo's."""
    base, _, attribute = ast.unparse(declaration.bases[0]).partition(".")
    return base if attribute == "Config" else None
