"""The bundled recipes."""

from collections.abc import Sequence
from pathlib import Path

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.runs.origin import load_recipe
from truestep.pipelines.settings.base import RunSettings
from truestep.recipes import configs

# To add a recipe, write its file beside this one and its settings in configs.py, and name it here.
RECIPES: dict[str, type[RunSettings]] = {
    "ppo": configs.PPO,
    "ppo-inverse-dynamics": configs.PPOInverseDynamics,
    "a2c": configs.A2C,
    "mappo": configs.MAPPO,
    "ippo": configs.IPPO,
    "happo": configs.HAPPO,
    "sac": configs.SAC,
    "td3": configs.TD3,
    "ddpg": configs.DDPG,
    "dqn": configs.DQN,
    "maddpg": configs.MADDPG,
    "iddpg": configs.IDDPG,
    "masac": configs.MASAC,
    "isac": configs.ISAC,
    "qmix": configs.QMIX,
    "vdn": configs.VDN,
    "iql": configs.IQL,
}

REFERENCE = Path(__file__).with_name("reference")
"""The folder of the presets' results, and of the grid file that makes them."""

# These only give another recipe other defaults.
_VARIANTS = {
    "ippo": "mappo",
    "ddpg": "td3",
    "iddpg": "maddpg",
    "isac": "masac",
    "vdn": "qmix",
    "iql": "qmix",
}


def settings_of(name: str) -> type[RunSettings]:
    """The base of the recipe's `Config`, which has all its settings and imports no torch."""
    return RECIPES[name.replace("_", "-")]


def config_class_of(name: str, commands: Sequence[str] = ()) -> type[RunSettings]:
    """For a bundled recipe or a recipe file, as a command names it."""
    if name.endswith(".py"):
        config_class: type[RunSettings] = load_recipe(name).Config
        return config_class
    if name.replace("_", "-") not in RECIPES:
        hint = suggest(name, [*RECIPES, *commands]) or "; see truestep --help"
        kind = "recipe or command" if commands else "recipe"
        raise SetupError(f"there is no {kind} {name!r}{hint}")
    return settings_of(name)


def varied_by(name: str) -> str:
    """The recipe whose code a variant runs, or else `name` itself."""
    return _VARIANTS.get(name, name)


def source_to_copy(name: str) -> str:
    """A recipe's file. For a variant, it is that of the varied recipe, with its own defaults."""
    base = varied_by(name)
    source = Path(__file__).with_name(f"{base.replace('-', '_')}.py").read_text("utf-8")
    return source.replace(_declaration(base), _declaration(name))


def _declaration(name: str) -> str:
    settings = settings_of(name)
    return f'class Config(configs.{settings.__name__}):\n    """{settings.__doc__}"""'
