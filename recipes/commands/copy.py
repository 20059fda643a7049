"""`truestep copy`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from truestep.components.errors import SetupError, suggest
from truestep.pipelines.cli.flags import Parser
from truestep.recipes.catalog import RECIPES, source_to_copy


def main(argv: Sequence[str]) -> None:
    """Write a recipe to a file of your own, to edit and run."""
    parser = Parser("truestep copy", main.__doc__)
    parser.add_argument("recipe")
    parser.add_argument("file", type=Path)
    options = parser.parse_args(argv)
    name, file = options.recipe.replace("_", "-"), options.file.expanduser()
    if name not in RECIPES:
        raise SetupError(f"there is no bundled recipe {name!r}{suggest(name, RECIPES)}")
    if file.suffix != ".py":
        raise SetupError(f"the file's name must end in .py, but is {file}")
    if file.stem in {*sys.stdlib_module_names, "torch", "torchrl", "truestep", "gymnasium", "vmas"}:
        raise SetupError(f"{file} would hide the module {file.stem!r}; choose another name")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as copy:
            copy.write(source_to_copy(name))
    except OSError as error:
        raise SetupError(f"cannot write {file}: {error.strerror}") from None
    print(f"Wrote {file}. Run it with: truestep {file} --help")
