"""Race the solver layer against torchdiffeq, torchode, diffrax and SciPy, at equal error.

    taskset -c 0 python -m benchmarks.solver_race [--jobs neural] [--only ours] [--tolerances FILE]

Each entrant gets the loosest of a ladder of tolerances that meets the job's error, and is timed
warm. FILE keeps those tolerances, so that a second run only times. It needs the `benchmarks` extra.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch

from benchmarks.report import markdown
from benchmarks.solver_entrants import ENTRANTS, Entrant, Run
from benchmarks.solver_jobs import JOBS, Job

RUNGS_A_DECADE, LOOSEST, TIGHTEST = 4, 4, 44
TURNS, SECONDS = 8, 6


def loosest_tolerance(job: Job, entrant: Entrant) -> tuple[float, float]:
    """The tolerance and its error. Errors are roughly proportional, which guides the search."""
    errors: dict[int, float] = {}
    rung = round(-RUNGS_A_DECADE * math.log10(job.target))
    while rung not in errors:
        errors[rung] = job.error(entrant(job, 10 ** (-rung / RUNGS_A_DECADE))())
        excess = RUNGS_A_DECADE * math.log10(errors[rung] / job.target)
        failing = max((r for r in errors if errors[r] > job.target), default=LOOSEST - 1)
        passing = min((r for r in errors if errors[r] <= job.target), default=TIGHTEST + 1)
        if passing - failing > 1:
            rung = min(max(rung + math.ceil(excess), failing + 1), passing - 1)
    if passing > TIGHTEST:
        raise SystemExit(f"No tolerance meets the error of {job.target:g}.")
    return 10 ** (-passing / RUNGS_A_DECADE), errors[passing]


def best_in_turns(runs: dict[str, Run]) -> dict[str, float]:
    """Each one's least CPU time. They take turns, so that a busy spell slows them alike."""
    times: dict[str, list[float]] = {label: [] for label in runs}
    for turn in range(1, TURNS + 1):
        for label, run in runs.items():
            while sum(times[label]) < SECONDS * turn / TURNS:
                start = time.process_time()
                run()
                times[label].append(time.process_time() - start)
    return {label: min(taken) for label, taken in times.items()}


def race(name: str, only: list[str], store: Path | None) -> None:
    job, runs, rows = JOBS[name](), {}, {}
    found = json.loads(store.read_text()) if store and store.exists() else {}
    for label, entrant in ENTRANTS[name].items():
        if only and not any(word in label for word in only):
            continue
        # Compiling changes no step, and would be done anew for each tolerance.
        plain = label.replace(", compiled", "")
        if (key := f"{name}: {plain}") not in found:
            found[key] = loosest_tolerance(job, ENTRANTS[name][plain])
            if store:
                store.write_text(json.dumps(found, indent=1))
        tolerance, error = found[key]
        runs[label] = entrant(job, tolerance)
        if label != plain or "diffrax" in label:  # Its first call compiles.
            error = job.error(runs[label]())
        rows[label] = [label, f"{tolerance:.1e}", f"{error:.1e}"]
    table = [[*rows[label], f"{1e3 * x:,.1f}"] for label, x in best_in_turns(runs).items()]
    print(markdown(f"{name} | Tolerance | Error | ms", table), end="\n\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", default=",".join(JOBS))
    parser.add_argument(
        "--only", default="", help="words, of which an entrant's name must hold one"
    )
    parser.add_argument("--tolerances", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.jobs.split(","):
        torch.manual_seed(0)
        torch.compiler.reset()  # Earlier jobs must not use up the limit on recompilations.
        only = list(filter(None, options.only.split(",")))
        race(name, only, options.tolerances)
