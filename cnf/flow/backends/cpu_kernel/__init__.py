"""The back end that runs whole solves of a perceptron's flow in one fused CPU kernel.

The C++ in `source/`, which is built at first use, repeats the mathematics of
`cnf.fields.mlp_closed_form` and `solvers.methods`, and adds their transposes for the backward pass.
"""

import torch
from torch import Tensor

from cnf.calculus.memory import DEFAULT_BUDGET
from cnf.fields.mlp_closed_form import Perceptron, PerceptronWeights
from cnf.flow.backends.base import Backend, Declined, Request, Result, Workload
from cnf.flow.backends.cpu_kernel import library
from cnf.flow.backends.cpu_kernel.binding import Kernel, is_well_formed
from cnf.flow.backends.cpu_kernel.solve import are_plain, solve_fused
from cnf.flow.dynamics import Density, DensityJets, Position, tensors_of
from solvers.methods.runge_kutta import TABLEAUS
from solvers.times import Span, as_time

_MOST_ROWS = 2048  # A few jets stand on each thread's stack.


class CpuKernel(Backend):
    """Takes a tile of samples through every step of a solve while their jets stay in the cache."""

    description = "whole solves by the fused kernel"
    build_seconds = 5.0

    def check(self, workload: Workload) -> None:
        route, dynamics, solver = workload.block.route, workload.dynamics, workload.solver
        if not isinstance(route, Perceptron) or not route.activations:
            raise Declined("the field is no perceptron with a hidden layer")
        if not isinstance(dynamics, DensityJets) and dynamics not in (Position(), Density()):
            raise Declined("it has no transport, estimator or regulariser")
        if solver.method not in TABLEAUS:
            raise Declined("the method is another library's")
        if workload.gradients and solver.adjoint not in ("direct", "checkpoint"):
            raise Declined("it has no continuous adjoint")
        if not library.usable(workload.device, workload.dtype):
            raise Declined("it needs a CPU, float32 or float64, and a C++ compiler")

    def solve(self, request: Request) -> Result:
        system, route, dynamics = request.system, request.block.route, request.dynamics
        assert isinstance(route, Perceptron)
        state, inputs = system.state.fill(request.state), system.inputs.fill(request.inputs)
        z, times, tableau = state.z, (request.t0, request.t1), TABLEAUS[request.solver.method]
        if not are_plain(request.state + request.inputs):
            raise Declined("a tensor is empty, traced or not plain numbers of one type")
        if request.save_at is not None or any(map(_is_differentiated, times)):
            raise Declined("it neither saves states nor differentiates in time")
        if not is_well_formed(route, inputs, *z.shape):
            raise Declined("the weights' shapes do not fit together")
        rows = 1 + sum(part.shape[1] for part in state.z_rows)
        evaluations = len(tableau.weights) if request.gradients else 1
        need = _bytes_a_thread(inputs.weights, rows, evaluations)
        threads = min(torch.get_num_threads(), (request.memory_budget or DEFAULT_BUDGET) // need)
        if not threads or rows > _MOST_ROWS:
            raise Declined("one tile is too large for the stack or the memory budget")
        if isinstance(dynamics, DensityJets):
            built = library.library(z.dtype, state.z_rows[0].shape[1], dynamics.frame.curvature)
        else:
            built = library.library(z.dtype, 0, "none")
        if built is None:
            raise Declined("the build failed")
        t0, t1 = (as_time("t", t, z, len(z)) for t in times)
        # In a span of tensors, slopes are rates in progress, as the kernel's are.
        span = Span(torch.as_tensor(t0, dtype=z.dtype, device=z.device), t1, z).detached()
        start, end = span.tensor(span.start), span.tensor(span.end)
        return Result(
            solve_fused(request, Kernel(built, route, tableau, start, end, threads), span)
        )


def _is_differentiated(t: float | Tensor) -> bool:
    return isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled()


def _bytes_a_thread(weights: PerceptronWeights, rows: int, evaluations: int) -> int:
    """Bound a thread's memory: its tile's jets in the widest vectors, and its own gradients."""
    units = sum(map(len, weights.matrices))
    gradients = sum(tensor.nbytes for tensor in tensors_of(weights))
    return 64 * (rows + 12) * units * (3 * evaluations + 6) + gradients
