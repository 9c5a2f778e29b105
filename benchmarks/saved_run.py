"""Time the use of a saved run: many samples, one row's density, and its figures.

    python -m benchmarks.saved_run

The run is a default training on 10,000 rows of two columns, conditional on two others. Its peers
are zuko's spline flow, and the run itself without the kernel. Times are those of warm calls.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import zuko

import cnf
from benchmarks.report import markdown
from benchmarks.timing import timed
from cnf.runs.evaluation import TableEvaluator
from cnf.runs.run import saved_flow
from cnf.tasks.figures import draw_figures

SAMPLES = 40_000


def crescents(rows: int) -> pd.DataFrame:
    """Return a crescent of points whose place the context decides."""
    random = np.random.default_rng(0)
    a, b = random.uniform(-1, 1, (2, rows))
    angle, radius = random.uniform(-np.pi / 2, np.pi / 2, rows), random.normal(0.1, 0.01, rows)
    x, y = (
        radius * np.cos(angle) - np.abs(a + b) / 2**0.5,
        radius * np.sin(angle) + (b - a) / 2**0.5,
    )
    return pd.DataFrame({"a": a, "b": b, "x": x, "y": y})


def main(folder: Path) -> None:
    table = crescents(10_000)
    start = time.perf_counter()
    run = cnf.train({"data": {"path": table, "context": ["a", "b"]}, "device": "cpu"}, folder)
    training = time.perf_counter() - start
    eager = cnf.Run.open(folder)
    eager._evaluator = TableEvaluator(saved_flow(run).flow("float64"), run._columns)
    spline = zuko.flows.NSF(2, 2, transforms=3, hidden_features=(128, 128))
    given, row = {"a": 0.2, "b": -0.5}, table.iloc[0].to_dict()
    jobs = {
        f"{SAMPLES:,} samples | zuko's spline flow": (
            lambda: run.sample(SAMPLES, context=given),
            lambda: spline(torch.tensor([*given.values()])).sample((SAMPLES,)),
        ),
        "One row's log p | Without the kernel": (
            lambda: run.log_prob(row),
            lambda: eager.log_prob(row),
        ),
    }
    times = {name: [timed(call, "cpu").seconds for call in calls] for name, calls in jobs.items()}
    times["Figures | The training"] = [
        timed(lambda: len(draw_figures(run)), "cpu").seconds,
        training,
    ]
    rows = [
        [*name.split(" | "), f"{ours * 1e3:,.1f}", f"{theirs * 1e3:,.0f}", f"{theirs / ours:.1f}"]
        for name, (ours, theirs) in times.items()
    ]
    print(markdown("Job | Beside | Toolkit, ms | That, ms | Ratio", rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "run"))
