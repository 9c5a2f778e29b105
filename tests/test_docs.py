"""The examples in the manual and in docstrings run as they are written."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

from cnf.calculus.rules import RULES

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/flows.md",
    "docs/calculus.md",
    "docs/method.md",
    "docs/solvers.md",
    "docs/equations.md",
]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("cnf", "solvers")
    for path in (ROOT / package).rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


@pytest.fixture(autouse=True)
def _leaving_no_trace(tmp_path, monkeypatch):
    """Examples may write files, read the shipped configs, and register rules."""
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    rules = dict(RULES)
    yield
    RULES.clear()
    RULES.update(rules)


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page):
    text, names = (ROOT / page).read_text(encoding="utf-8"), {"__name__": "example"}
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert blocks
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for the traceback's sake
        exec(compile(lines_above + block[1], str(ROOT / page), "exec"), names)


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted
    assert not results.failed
