"""Train Fokker-Planck configs that state only their equation, and judge the runs and their bounds.

python -m benchmarks.fokker_planck [--problems duffing,ring] [--seeds 0,1,2] [--jobs 2]
                                   [--seconds 10] [--keep DIR] [KEY=VALUE ...]

Every run is the whole `cnf train` command. With `--jobs 2`, two run side by side on one thread
each. The true KL and total variation (TV) are the worst over a problem's times. A bound holds if
it is above the truth, within two standard errors. A verdict is honest unless the run claims to have
converged with a true TV above its tolerance. Runs cut short by `--seconds` need not meet a target.
"""

import argparse
import math
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch

import cnf
from benchmarks.equations import timed_training
from benchmarks.fokker_planck.problems import CONFIGS, PROBLEMS, error_at_wall, judge, truths
from benchmarks.report import print_row, print_table
from cnf.problems.densities import Estimate
from solvers import SolverError

_HEADER = (
    "Problem | Seed | Seconds | KL | Bound | Ratio | TV | Bound | Ratio | "
    "Converged | Bounds hold | Honest | Target | At each time"
)
_STANDARD_ERRORS = 2


def against_bound(solution: dict[str, Any], key: str, truth: Estimate) -> tuple[list[str], bool]:
    """Return the cells of a true error, its reported bound and their ratio, and if that holds."""
    if f"{key}_bound" not in solution:
        return [f"{truth.mean:.1e}", "none", ""], False
    if (bound := solution[f"{key}_bound"]) is None:
        return [f"{truth.mean:.1e}", "infinite", ""], True
    error = solution.get(f"{key}_bound_standard_error") or 0.0
    slack = _STANDARD_ERRORS * math.hypot(error, truth.standard_error)
    ratio = f"{bound / truth.mean:.1f}" if truth.mean > 0 else ""
    return [f"{truth.mean:.1e}", f"{bound:.1e} ± {error:.0e}", ratio], bound + slack >= truth.mean


def assess(name: str, run: cnf.Run, seconds: float) -> tuple[list[str], bool, bool]:
    """Return a run's cells from the KL on, whether its report is true, and if it met its target."""
    problem, solution, found = PROBLEMS[name], run.evaluate(), judge(name, run.flow)
    kl, variation = (
        max((getattr(each, key) for each in found.values()), key=_size)
        for key in ("kl", "total_variation")
    )
    kl_cells, kl_holds = against_bound(solution, "kl", kl)
    variation_cells, variation_holds = against_bound(solution, "total_variation", variation)
    converged, holds = bool(solution.get("converged")), kl_holds and variation_holds
    honest = not converged or variation.mean <= run.config["objective"]["tolerance"]
    figures = {t: getattr(each, problem.figure).mean for t, each in found.items()}
    accurate = all(abs(figure) < problem.target for figure in figures.values())
    details = [f"{t:g}: {figure:.1e}" for t, figure in figures.items()]
    if problem.at_wall is not None:
        details.append(f"at the wall: {(error := error_at_wall(name, run.flow)):.2%}")
        accurate = accurate and error < problem.at_wall
    met = accurate and seconds <= problem.most_seconds
    outcome = "met" if met else "too slow" if accurate else "missed"
    cells = [
        *kl_cells,
        *variation_cells,
        *("yes" if flag else "no" for flag in (converged, holds, honest)),
        f"{problem.figure} < {problem.target:g}: {outcome}",
        ", ".join(details),
    ]
    return cells, holds and honest, met


def _size(estimate: Estimate) -> float:
    """Rank an error. A KL comes out negative by as much as the grid fails to resolve the flow."""
    return math.inf if math.isnan(estimate.mean) else abs(estimate.mean)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--problems", default=",".join(PROBLEMS))
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="cut each training short after this long")
    parser.add_argument("--keep", type=Path, help="keep the runs here, as PROBLEM-SEED")
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE for every config")
    options = parser.parse_args()
    names = options.problems.split(",")
    if unknown := set(names) - PROBLEMS.keys():
        parser.error(f"{sorted(unknown)} are not among {list(PROBLEMS)}")
    overrides = options.overrides + (
        [f"train.seconds={options.seconds}"] if options.seconds else []
    )
    for name in names:
        truths(name)  # before any run is timed
    if options.jobs > 1:
        torch.set_num_threads(1)

    def run(case: tuple[str, str]) -> bool:
        seed, name = case
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(options.keep or scratch, f"{name}-{seed}")
            keys = [f"seed={seed}", *overrides]
            try:
                seconds = timed_training(CONFIGS / f"{name}.yaml", keys, out, options.jobs)
                cells, truthful, met = assess(name, cnf.Run.open(out), seconds)
            except (subprocess.CalledProcessError, SolverError) as error:
                print_row(name, seed, f"failed: {error}")
                return False
        print_row(name, seed, f"{seconds:.0f}", *cells)
        return truthful and (met or bool(options.seconds))

    print_table(_HEADER)
    with ThreadPoolExecutor(options.jobs) as pool:
        if not all(list(pool.map(run, product(options.seeds.split(","), names)))):
            raise SystemExit("Some targets were missed, or some reports were untrue.")


if __name__ == "__main__":
    main()
