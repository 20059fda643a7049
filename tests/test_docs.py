"""Each page's Python examples run, in order. One that begins with `# file: NAME` is saved there."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from truestep.pipelines.launch import parse_runs
from truestep.recipes.command import _RECIPES

from helpers import ROOT, run_process

PAGES = {page.stem: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, request):
    script = ""
    for block in blocks(page, "python"):
        if file := re.match(r"# file: (\S+)", block):
            Path(file[1]).write_text(block)
        else:
            script += block
    if "from ray" in script:
        Path("example.py").write_text(script)
        prefix = request.getfixturevalue("loopback_only")
        result = run_process(*prefix, sys.executable, "example.py", timeout=400)
        assert result.returncode == 0, result.stderr
    else:
        if "export.load" not in script:
            request.getfixturevalue("no_export")
        exec(compile(script, page, "exec"), {"__name__": "__main__"})


def test_the_training_commands_have_valid_settings():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("truestep ")]
    training = [words for words in commands if words[1] in _RECIPES and "--config" not in words]
    assert len(training) > 10
    for _, recipe, *flags in training:
        parse_runs(recipe, _RECIPES[recipe], flags)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")
    ):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_settings_reference_is_current():
    written = runpy.run_path(ROOT / "docs" / "write_settings.py")["page"]()
    assert PAGES["settings"].read_text("utf-8") == written, "run docs/write_settings.py"


def test_the_map_from_other_libraries_names_real_settings():
    settings = {name for config in _RECIPES.values() for name in config.model_fields}
    named = re.findall(r"^\| `(\w+)` \|", PAGES["other-libraries"].read_text("utf-8"), re.M)
    assert len(named) > 20
    assert set(named) <= settings
