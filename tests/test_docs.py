"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from truestep.pipelines.cli.launch import parse_runs
from truestep.recipes.catalog import RECIPES, settings_of
from truestep.recipes.command import main

from helpers import ROOT, code_blocks, quick_only, run_examples

PAGES = {page.stem: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(page, language):
    return code_blocks(PAGES[page], language)


WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python")]


@pytest.mark.parametrize(
    "page", quick_only(WITH_EXAMPLES, "stepper", "auxiliary-losses", "curiosity", "memory")
)
def test_the_examples_run(page, request):
    run_examples(PAGES[page], request)


def test_the_training_commands_have_valid_settings():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("truestep ")]
    training = [words for words in commands if words[1] in RECIPES and "--config" not in words]
    assert len(training) > 10
    for _, recipe, *flags in training:
        parse_runs(recipe, settings_of(recipe), flags)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")
    ):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


def test_the_page_of_settings_is_current():
    written = runpy.run_path(f"{ROOT}/docs/write_settings.py")["page"]()
    assert PAGES["settings"].read_text("utf-8") == written, "run make docs"


@pytest.mark.slow
def test_the_readme_s_commands_run_in_order_in_an_empty_folder():
    lines = [line for block in blocks("README", "sh") for line in block.splitlines()]
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[0] == "truestep":
            # Only the length is cut.
            short = ["--total-frames", "1"] if words[1] in (*RECIPES, "grid") else []
            main([*words[1:], *short])
    assert Path("runs/first/curves.png").exists()
    assert Path("study.tex").exists()


def test_the_map_from_other_libraries_names_real_settings():
    settings = {name for recipe in RECIPES for name in settings_of(recipe).model_fields}
    named = re.findall(r"^\| `(\w+)` \|", PAGES["other-libraries"].read_text("utf-8"), re.M)
    assert len(named) > 20
    assert set(named) <= settings
