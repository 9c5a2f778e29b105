"""The recipes of docs/architecture.md work as written, in a copy of the package."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.manual import ROOT, read

PRELUDE = """
import math, pytest, torch, cnf
torch.set_num_threads(1)
SHORT = {"solver": {"steps": 3}, "train": {"steps": 60, "batch_size": 128}}
"""
USES = {
    "an objective": """
objective = {"kind": "free_energy", "potential": "harmonic", "temperature": 0.25}
run = cnf.train({"model": {"dim": 1, "hidden": [4]}, "objective": objective, **SHORT}, "run")
exact = -0.25 * math.log(2 * math.pi * 0.25) / 2
assert cnf.Run.open("run").evaluate()["free_energy"] == pytest.approx(exact, abs=5e-3)
assert "Free energy: -0.05" in str(run) and (run.folder / "density.png").exists()
""",
    "a built-in field": """
config = {"data": {"toy": "moons", "rows": 500}, "model": {"field": "ridge"}}
run = cnf.train(config | SHORT, "run")
assert run.metrics["best_step"] > 0 and "of kind ridge" in str(run)
field, x = cnf.load("run").blocks[0].double(), torch.randn(4, 2).double()
own, general = (cnf.CNF(f, 2, solver=cnf.Solver("rk4", steps=2)) for f in (field, field.forward))
expected = general.derivatives(x)
type(field).forward = None  # so that only the route can serve
torch.testing.assert_close(own.derivatives(x), expected)
""",
    "a back end": """
from cnf.flow.backends.plain_euler import PlainEuler
solves, solve = [], PlainEuler.solve
PlainEuler.solve = lambda *arguments: solves.append(1) or solve(*arguments)
field, x = cnf.MLP(2, (8,)), torch.randn(4, 2)
euler = cnf.Solver("euler", steps=4, adjoint="direct")
compiled, eager = (cnf.CNF(field, 2, solver=euler, compile=choice) for choice in (True, False))
torch.testing.assert_close(compiled.derivatives(x), eager.derivatives(x))
assert solves == [1] and "plain loop" in repr(compiled)
""",
}


@pytest.mark.parametrize("recipe", USES)
def test_a_recipe_takes_new_files_and_at_most_two_lines_elsewhere(recipe, tmp_path):
    for package in ("cnf", "solvers"):
        shutil.copytree(ROOT / package, tmp_path / package)
    section = read("docs/architecture.md").split(f"### Adding {recipe}\n")[1].split("\n##")[0]
    lines_elsewhere = 0
    for name, code in re.findall(r"^```py\n# (\S+)\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        if (tmp_path / name).exists():
            lines_elsewhere += len(list(filter(None, code.splitlines())))
        with (tmp_path / name).open("a") as file:
            file.write(code)
    assert 1 <= lines_elsewhere <= 2
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + USES[recipe]],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
