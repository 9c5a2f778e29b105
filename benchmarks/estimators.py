"""Each trace estimator's variance for equal time, beside the exact trace.

python -m benchmarks.estimators

The flows are first trained briefly, on points near a curved 4-dimensional surface, so that their
Jacobians have the structure of a real model's. A job is one training pass with its gradient.
Repeating an estimate divides its variance, so variance times time compares them at equal time.
"""

from functools import partial

import torch
from torch import Tensor

import cnf
from benchmarks.report import print_row, print_table
from benchmarks.timing import best_times
from cnf.flow.model import Trace

DIM, BATCH, REPEATS = 32, 128, 40
NETWORKS = [(128, 128), (128, 128, 128)]
TRACES: dict[str, Trace] = {
    "exact": "exact",
    "Hutchinson(1)": cnf.Hutchinson(1),
    'Hutchinson(1, "gaussian")': cnf.Hutchinson(1, "gaussian"),
    "Hutchinson(6)": cnf.Hutchinson(6),
    "HutchPlusPlus(4)": cnf.HutchPlusPlus(4),
    "HutchPlusPlus(16)": cnf.HutchPlusPlus(16),
}


def step(flow: cnf.CNF, trace: Trace, x: Tensor) -> Tensor:
    flow.trace = trace
    log_prob = flow(x, regularize=False).log_prob
    if log_prob.requires_grad:
        flow.zero_grad()
        log_prob.mean().neg().backward()
    return log_prob


def main() -> None:
    print_table("Hidden | Trace | ms | Variance of log p | Variance x ms")
    for hidden in NETWORKS:
        torch.manual_seed(0)
        data = (torch.randn(8192, 4) @ torch.randn(4, DIM)).tanh() + 0.2 * torch.randn(8192, DIM)
        solver = cnf.Solver("rk4", steps=2, adjoint="direct")
        flow = cnf.CNF(cnf.MLP(DIM, hidden), DIM, solver=solver)
        optimiser = torch.optim.Adam(flow.parameters(), 3e-3)
        for _ in range(300):
            step(flow, cnf.Hutchinson(), data[torch.randint(len(data), (BATCH,))])
            optimiser.step()
        x = data[:BATCH]
        times = best_times(*(partial(step, flow, trace, x) for trace in TRACES.values()))
        for (name, trace), seconds in zip(TRACES.items(), times, strict=True):
            with torch.no_grad():
                variance = torch.stack([step(flow, trace, x) for _ in range(REPEATS)]).var(0).mean()
            figures = f"{seconds * 1e3:.1f}", f"{variance:.2f}", f"{variance * seconds * 1e3:.0f}"
            print_row(hidden, f"`{name}`", *figures)


if __name__ == "__main__":
    main()
