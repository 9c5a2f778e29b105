"""Peak memory of the gradient of a loss on a flow's Laplacian, as the number of steps grows.

    python -m benchmarks.solver_memory [--steps 16,160] [--batch 256]

Each figure is the rise in a fresh process's peak resident memory, so it counts the autograd graph
and the allocator's waste as well as tensors.
"""

import argparse

import torch

import cnf
from benchmarks.timing import in_own_process, peak_megabytes
from solvers import Solver

ADJOINTS = ("direct", "checkpoint", "backsolve")


def measure(adjoint: str, steps: int, batch: int) -> float:
    torch.manual_seed(0)
    flow, x = cnf.CNF(cnf.MLP(2, (64, 64)), 2), torch.randn(batch, 2)

    def differentiate(points: torch.Tensor, steps: int) -> None:
        flow.solver = Solver("rk4", steps=steps, adjoint=adjoint)
        flow.derivatives(points).log_prob_laplacian.square().mean().backward()

    differentiate(x[:1], 10)  # loads the code, which is not what is being measured
    before = peak_megabytes()
    differentiate(x, steps)
    return peak_megabytes() - before


def report(steps: list[int], batch: int) -> None:
    growth = {}
    for adjoint in ADJOINTS:
        peaks = [in_own_process(measure, adjoint, count, batch) for count in steps]
        growth[adjoint] = peaks[-1] - peaks[0]
        columns = "".join(f"{n:6} steps {mb:6.0f} MB" for n, mb in zip(steps, peaks, strict=True))
        ratio = growth[adjoint] / growth["direct"]
        print(f"{adjoint:10}{columns}   growth {ratio:6.1%} of direct's", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", default="16,160")
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    report([int(count) for count in options.steps.split(",")], options.batch)
