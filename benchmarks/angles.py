"""Held-out negative log-likelihoods of tables with angles and walls.

python -m benchmarks.angles RNA.tsv [--tables rna chain wind] [--set train.steps=4000 seed=1]

RNA.tsv is the set of Huang et al. (2022): no header, two columns of text, and seven torsion angles
in degrees. The other two tables are drawn from known densities. Each has a random 80/10/10 split.
Figures are in nats, with angles in radians and the way between walls as 1.
"""

import argparse
import math
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import cnf
from benchmarks.report import print_table
from cnf.config.loading import load_config
from cnf.experiment.train import run_training
from cnf.runs.run import saved_arrays

DEGREE = math.pi / 180


class Problem(NamedTuple):
    data: dict[str, Any]
    space: dict[str, Any]
    log_unit: float
    """The logarithm of the table's unit of volume, in that of the figures."""
    truth: np.ndarray | None = None
    """Each row's true log-density."""


def rna(path: Path) -> Problem:
    angles = {f"x{place}": [-180, 180] for place in range(3, 10)}
    return Problem({"path": path, "drop": ["x1", "x2"]}, {"periodic": angles}, 7 * math.log(DEGREE))


def chain(rows: int = 6000) -> Problem:
    """Four phases: one with two modes, and each of the others about a curve in the last."""
    rng = np.random.default_rng(1)
    rare = rng.random(rows) < 0.3
    phases = [np.where(rare, rng.vonmises(3, 30, rows), rng.vonmises(-1, 4, rows))]
    modes = stats.vonmises.pdf(phases[0][:, None], [30, 4], [3, -1])
    truth = np.log(modes @ [0.3, 0.7])
    for index in range(1, 4):
        mean = phases[-1] + 1.5 * np.sin(2 * phases[-1] + index)
        phases.append(rng.vonmises(mean, 10))
        truth += stats.vonmises.logpdf(phases[-1], 10, mean)
    table = pd.DataFrame(dict(zip("abcd", phases, strict=True)))
    return Problem({"path": table}, {"periodic": {k: [-math.pi, math.pi] for k in table}}, 0, truth)


def wind(rows: int = 3000) -> Problem:
    """A direction in degrees, an open speed, and a percentage that is densest at its wall."""
    rng = np.random.default_rng(2)
    direction = rng.vonmises(0.2, 2, rows)
    speeds, rate = stats.norm(5 + 2 * np.cos(direction), 0.7), 3 + 2 * np.sin(direction)
    shares = stats.truncexpon(rate, scale=1 / rate)
    speed, share = speeds.rvs(random_state=rng), shares.rvs(random_state=rng)
    truth = stats.vonmises.logpdf(direction, 2, 0.2) + speeds.logpdf(speed) + shares.logpdf(share)
    table = pd.DataFrame({"direction": direction / DEGREE, "speed": speed, "share": 100 * share})
    space = {"periodic": {"direction": [0, 360]}, "walls": {"share": [0, 100]}}
    return Problem({"path": table}, space, math.log(DEGREE / 100), truth)


def measure(problem: Problem, overrides: list[str]) -> list[str]:
    keys = {"data": problem.data, "model": {"space": problem.space}, "device": "cpu"}
    config = load_config(keys, overrides)
    began, spent = time.monotonic(), time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        run = run_training(config, Path(scratch) / "run", name=None, overwrite=False)
        times = [time.monotonic() - began, time.process_time() - spent]
        rows = saved_arrays(run)["test_rows"]
    test = run.metrics["test"]
    means = [run.metrics["validation"]["mean_log_prob"], test["mean_log_prob"]]
    means += [test[f"{name}_mean_log_prob"] for name in ("gaussian", "mixture")]
    figures = [f"{problem.log_unit - mean:.2f}" for mean in means]
    figures[1] += f" ± {test['standard_error']:.2f}"
    truth = "" if problem.truth is None else f"{-problem.truth[rows].mean():.2f}"
    return [*figures, truth, f"{run.metrics['steps']:,}", *(f"{each:.0f} s" for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, nargs="?", help="the RNA table")
    parser.add_argument("--tables", nargs="+", choices=["rna", "chain", "wind"], default=["rna"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="config keys")
    given = parser.parse_args()
    if "rna" in given.tables and given.path is None:
        parser.error("give the path of the RNA table")
    warnings.simplefilter("ignore", cnf.Notice)
    problems = {"rna": lambda: rna(given.path), "chain": chain, "wind": wind}
    rows = [[name, *measure(problems[name](), given.set)] for name in given.tables]
    header = "Table | Validation | Test | Gaussian | Mixture | Truth | Steps | Time | CPU time"
    print_table(header, rows)


if __name__ == "__main__":
    main()
