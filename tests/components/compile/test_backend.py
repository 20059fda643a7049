import logging

import pytest
import torch

from truestep.components.compile.capture import capture
from truestep.components.compile.inductor import compile_graph
from truestep.components.compile.native import CannotCompile, built_once


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))


def test_a_recipe_is_built_once_and_a_failed_build_leaves_nothing(tmp_path):
    built = []
    with pytest.raises(ZeroDivisionError):
        built_once("a", lambda folder: 1 / 0)
    assert list((tmp_path / "cache").iterdir()) == []
    folders = [built_once(recipe, built.append) for recipe in "aab"]
    assert len(built) == 2
    assert folders[0] == folders[1] != folders[2]


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").write_text("This is a file.")
    with pytest.raises(CannotCompile, match="TRUESTEP_CACHE"):
        built_once("a", print)


@pytest.mark.slow
def test_a_graph_is_compiled_once_and_changes_its_inputs_as_the_function_does(caplog):
    caplog.set_level(logging.INFO, "truestep")

    def function(x, total):
        total.add_(x * weight)
        weight.mul_(2)
        return [total + weight + torch.randn(3)]

    for _ in range(2):
        weight = torch.rand(3)
        captured = capture(function, [torch.rand(3), torch.rand(3)])
        x, total = torch.rand(3), torch.rand(3)
        run = compile_graph(captured.graph, [x, total, *captured.state], "a sum")
        new_total, new_weight = total + x * weight, 2 * weight
        with torch.random.fork_rng():
            expected = new_total + new_weight + torch.randn(3)
        result = run(x, total, *captured.state)[0]
        torch.testing.assert_close([result, total, weight], [expected, new_total, new_weight])
    assert sum(message.startswith("Compiling a sum") for message in caplog.messages) == 1
