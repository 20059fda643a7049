"""What keeps the source easy to find one's way in, beyond the layers that `make lint` checks."""

import ast
import graphlib
import pydoc
import sys
from pathlib import Path

import grimp
import pytest

from truestep import components, pipelines
from truestep.pipelines.runs.origin import load_recipe
from truestep.recipes.catalog import RECIPES, settings_of
from truestep.recipes.command import main

from helpers import ROOT, run_process


def test_no_modules_import_each_other_in_a_circle_even_for_types():
    graph = grimp.build_graph("truestep", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_pipelines_touch_no_private_member_of_another_object():
    found = []
    for file in (ROOT / "pipelines").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            is_private = isinstance(node, ast.Attribute) and node.attr[:1] == "_" != node.attr[1:2]
            if is_private and ast.unparse(node.value) not in ("self", "cls", "super()"):
                found.append(node.attr)
    # Two on a copy of the same settings, one of argparse's, and two of torch's.
    assert set(found) == {
        "_from_preset",
        "_given",
        "_option_string_actions",
        "_assert_tensor_metadata",
        "_checkpoint_offset",
    }


@pytest.mark.parametrize(("package", "name"), [(components, "Stepper"), (pipelines, "Learner")])
def test_dir_and_help_show_the_exports(package, name):
    assert name in dir(package)
    assert f"class {name}" in pydoc.plain(pydoc.render_doc(package))


def test_help_and_a_mistake_need_no_torch():
    script = """
import contextlib, sys
from truestep.recipes.command import main
for argv in (["--help"], ["ippo", "--help"], ["sac", "--gamma=2"]):
    with contextlib.suppress(SystemExit):
        main(argv)
assert "torch" not in sys.modules
"""
    result = run_process(sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
    assert "How far the probability ratio" in result.stdout


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_settings_that_the_command_shows_are_the_recipe_s_and_its_copy_s(recipe):
    def declared(config_class):
        fields = config_class.model_fields.items()
        return config_class.__doc__, [(name, f.default, f.description) for name, f in fields]

    main(["copy", recipe, "mine.py"])
    expected = declared(load_recipe(recipe).Config)
    assert declared(settings_of(recipe)) == declared(load_recipe("mine.py").Config) == expected
    assert expected[0] in Path("mine.py").read_text()
