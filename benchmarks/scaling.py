"""How a compiled Laplacian's time grows, and what compiling gains with the toolkit's defaults.

python -m benchmarks.scaling [--device cuda]
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch

import cnf
from benchmarks.cases import CASES, Case
from benchmarks.race import JOBS, as_job, measure
from benchmarks.report import markdown
from benchmarks.timing import require_agreement, timed

BATCHES = (1_000, 3_000, 10_000, 30_000, 100_000)
DIMS = (8, 16, 32, 64)


class Curve(NamedTuple):
    variable: str
    job: str
    sizes: tuple[int, ...]
    seconds: list[float]

    @property
    def exponent(self) -> float:
        """The slope of a straight line through the logarithms."""
        return float(np.polyfit(np.log(self.sizes), np.log(self.seconds), 1)[0])


def curves(device: str) -> list[Curve]:
    families = {
        "Points": (BATCHES, [CASES["medium"]._replace(batch=batch) for batch in BATCHES]),
        "Dimensions": (DIMS, [Case(dim, (256, 256), 64) for dim in DIMS]),
    }
    return [
        Curve(variable, job, sizes, [measure("toolkit", c, job, device).seconds for c in cases])
        for variable, (sizes, cases) in families.items()
        for job in JOBS
    ]


def curves_table(found: list[Curve]) -> str:
    rows = [
        [
            f"{curve.variable}, {curve.sizes[0]:,} to {curve.sizes[-1]:,}",
            curve.job,
            ", ".join(f"{seconds * 1e3:,.0f}" for seconds in curve.seconds),
            f"{curve.exponent:.2f}",
        ]
        for curve in found
    ]
    return markdown("Growing | Job | Times, ms | Fitted exponent", rows)


def defaults_table(device: str) -> str:
    """Time `cnf.MLP` and `cnf.Solver` as they come: SiLU, gates, adaptive Tsit5, checkpoints."""
    rows = []
    for dim, job in [(dim, job) for dim in (2, 8) for job in JOBS]:
        torch.manual_seed(0)
        field, x = cnf.MLP(dim).to(device), torch.randn(512, dim).to(device)
        flows = [cnf.CNF(field, dim, compile=compile) for compile in (True, False)]
        calls = [lambda f=flow, x=x: f.derivatives(x).log_prob_laplacian for flow in flows]
        fast, eager = (timed(as_job(call, field, job), device) for call in calls)
        require_agreement(fast.result, eager.result, f"the defaults in {dim} dimensions, {job}")
        times = [f"{each.seconds * 1e3:,.0f}" for each in (fast, eager)]
        rows.append([str(dim), job, *times, f"{eager.seconds / fast.seconds:.1f}"])
    return markdown("Dimensions | Job | Compiled, ms | Uncompiled | Gain", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    chosen = parser.parse_args().device
    print(curves_table(curves(chosen)), defaults_table(chosen), sep="\n\n")
