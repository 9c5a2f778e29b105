"""Time an adaptive solve with its gradient beside torchdiffeq's dopri5, at equal error.

    python -m benchmarks.solver_speed [--cases small] [--tolerances 1e-3,1e-5] [--max-step-size H]

For each tolerance given to torchdiffeq, Tsit5 gets the loosest of a ladder of tolerances at which
neither its state nor its parameter gradient is further from a converged float64 solve.
"""

import argparse
import contextlib
import copy
import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torchdiffeq
from torch import Tensor, nn

from benchmarks.timing import best_times
from solvers import ReconstructionError, Solver, SolverWarning, solve

CASES = {"small": (16, 2, 32), "large": (1024, 64, 128)}  # batch, dimension, width
PEERS = {"direct": "odeint", "checkpoint": "odeint", "backsolve": "odeint_adjoint"}
LADDER = [10 ** (-exponent / 4) for exponent in range(4, 33)]
END = 4.0

Integrate = Callable[[nn.Module, Tensor], Tensor]
Result = tuple[Tensor, Tensor]


class Field(nn.Module):
    """A tanh network with weights large enough to bend its paths, as a trained one does."""

    def __init__(self, dimension: int, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(dimension, width), nn.Linear(width, dimension)
        for layer in (self.inner, self.outer):
            nn.init.normal_(layer.weight, std=1.5 / math.sqrt(layer.in_features))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.outer(torch.tanh(self.inner(y) + torch.sin(2 * t)))


def ours(adjoint: str, tolerance: float, limit: float | None = None) -> Integrate:
    solver = Solver(rtol=tolerance, atol=tolerance, max_step_size=limit, adjoint=adjoint)
    return lambda field, y0: solve(field, y0, 0.0, END, solver).y


def theirs(name: str, tolerance: float) -> Integrate:
    odeint = partial(getattr(torchdiffeq, name), method="dopri5", rtol=tolerance, atol=tolerance)
    return lambda field, y0: odeint(field, y0, torch.tensor([0.0, END]))[-1]


def run(integrate: Integrate, field: nn.Module, y0: Tensor) -> Result:
    y1 = integrate(field, y0)
    gradients = torch.autograd.grad(y1.square().mean(), list(field.parameters()))
    return y1.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def errors(found: Result, exact: Result) -> list[float]:
    return [float((x - y).norm() / y.norm()) for x, y in zip(found, exact, strict=True)]


def compare(case: str, tolerances: list[float], limit: float | None) -> None:
    batch, dimension, width = CASES[case]
    torch.manual_seed(0)
    field, y0 = Field(dimension, width), torch.randn(batch, dimension)
    exact = run(ours("checkpoint", 1e-9), copy.deepcopy(field).double(), y0.double())
    for adjoint, peer in PEERS.items():
        ladder = list(LADDER)
        for tolerance in sorted(tolerances, reverse=True):
            their_job = partial(run, theirs(peer, tolerance), field, y0)
            their_errors = errors(their_job(), exact)
            while ladder:
                our_job = partial(run, ours(adjoint, ladder[0], limit), field, y0)
                with contextlib.suppress(ReconstructionError):  # a refusal is not a match
                    our_errors = errors(our_job(), exact)
                    if all(a <= b for a, b in zip(our_errors, their_errors, strict=True)):
                        break
                del ladder[0]
            else:
                raise SystemExit(f"{adjoint} cannot match {peer} at {tolerance:g} in float32.")
            our_time, their_time = best_times(our_job, their_job)
            print(
                f"{case:5} {peer:14} {_row(tolerance, their_errors, their_time)} | "
                f"{adjoint:10} {_row(ladder[0], our_errors, our_time)} | "
                f"{their_time / our_time:.2f} times as fast",
                flush=True,
            )


def _row(tolerance: float, misses: list[float], seconds: float) -> str:
    return f"tol {tolerance:.0e} y {misses[0]:.1e} grad {misses[1]:.1e} {seconds * 1e3:6.1f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--tolerances", default="1e-3,1e-4,1e-5,1e-6")
    parser.add_argument("--max-step-size", type=float, help="inf lifts the limit on recorded steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore", SolverWarning)  # of drift, which the errors show
    for name in options.cases.split(","):
        compare(name, list(map(float, options.tolerances.split(","))), options.max_step_size)
