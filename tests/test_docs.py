"""The manual's examples run as they are written, its links lead somewhere, and it is complete."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import cnf
import solvers
from cnf.calculus.jet import RULES
from cnf.cli import main
from cnf.config.loading import load_config

ROOT = Path(__file__).parents[1]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def found(pattern):
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


PAGES = ["README.md", *found("docs/*.md")]
NOTEBOOKS = found("notebooks/*.ipynb")
MODULES = [
    path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    for path in found("cnf/**/*.py") + found("solvers/**/*.py")
    if ">>> " in read(path)
]


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE))


def links(page):
    """Return the files that a page or a notebook links to, each with its anchor."""
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", FENCED.sub("", read(page)))
    source = ROOT / page
    return [((source.parent / to).resolve() if to else source, anchor) for to, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Examples may read a table and configs, write files, open figures and register rules."""
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(ROOT / "cnf" / "configs")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    table.to_csv("table.csv", index_label="id")
    Path("config.yaml").write_text(
        "data: {path: table.csv, drop: [id]}\nmodel: {hidden: [8]}\ntrain: {steps: 10}\n"
    )
    rules = dict(RULES)
    yield
    RULES.clear()
    RULES.update(rules)
    pyplot.close("all")


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_examples_run_in_order(page):
    text, names = read(page), {"__name__": "example"}
    for block in blocks(page, "python"):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for the traceback's sake
        exec(compile(lines_above + block[1], str(ROOT / page), "exec"), names)


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_a_pages_commands_run_in_order(page):
    script = "".join(block[1] for block in blocks(page, "sh"))
    commands = re.findall(r"^cnf (.*)", script, re.MULTILINE)
    assert commands
    for command in commands:
        briefly = ["train.steps=5"] if command.startswith("train") else []
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command, comments=True) + briefly)
        assert stop.value.code == 0, command


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_a_pages_configs_are_valid(page):
    for block in blocks(page, "yaml"):
        Path("example.yaml").write_text(block[1], encoding="utf-8")
        load_config("example.yaml")


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS)
def test_links_lead_to_files_and_headings(page):
    assert not [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:cnf|solvers|tests|benchmarks|configs)/[\w./-]*)`", read(page))
    assert not [path for path in named if not (ROOT / path).exists()]


@pytest.mark.parametrize(("page", "listed"), [("README.md", PAGES), ("docs/index.md", PAGES[1:])])
def test_every_page_is_listed(page, listed):
    linked = {path for path, _ in links(page)}
    assert not [other for other in listed if other != page and ROOT / other not in linked]


def test_the_index_lists_every_notebook():
    assert {ROOT / path for path in NOTEBOOKS} <= {path for path, _ in links("docs/index.md")}


def test_the_api_page_has_exactly_the_exports():
    exports = {
        f"{package.__name__}.{name}"
        for package in (cnf, cnf.plots, solvers)
        for name in package.__all__
        if getattr(package, name) is not cnf.plots
    }
    documented = set(re.findall(r"`((?:cnf|solvers)\.[\w.]+)`", read("docs/api.md")))
    assert documented - {"solvers.py"} == exports
