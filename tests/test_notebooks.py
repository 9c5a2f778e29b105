"""The notebooks are stored with their results, and run through their own checks."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest

from scripts.run_notebooks import store

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def assert_stored(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    counts = [cell.execution_count for cell in cells]
    assert counts == list(range(1, len(cells) + 1)), "Run scripts/run_notebooks.py on it."
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(re.search(r"\.py:\d", output.get("text", "")) for output in outputs)
    assert path.stat().st_size < 250_000


def test_it_is_stored_small_with_its_figures_and_no_local_paths(path):
    assert_stored(path)


def test_it_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    copy = Path(shutil.copy(path, tmp_path))
    store(copy)
    assert_stored(copy)
