"""The back end that runs whole solves of a perceptron's flow in one fused CPU kernel.

The C++ in `source/`, which is built at first use, repeats the mathematics of
`cnf.fields.mlp_closed_form`, `cnf.flow.dynamics` and `solvers`, and adds their transposes for the
backward pass.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.calculus.directions import axes
from cnf.calculus.jet import Frame
from cnf.calculus.memory import DEFAULT_BUDGET
from cnf.fields.mlp_closed_form import PerceptronWeights
from cnf.flow.backends.base import Backend, Declined, Request, Result, Workload
from cnf.flow.backends.cpu_kernel import library
from cnf.flow.backends.cpu_kernel.binding import BoundKernel, PerceptronKernel
from cnf.flow.backends.cpu_kernel.library import Variant
from cnf.flow.backends.cpu_kernel.steps import method_of, steps_of
from cnf.flow.backends.fused import check_tensors, check_workload, solve_fused, span_of
from cnf.flow.dynamics import (
    Density,
    DensityJets,
    HessianTransport,
    Parts,
    Position,
    ScoreTransport,
    flatten,
    tensors_of,
)
from cnf.flow.estimators import Hutchinson, HutchPlusPlus

_MOST_ROWS = 2048  # A few jets stand on each thread's stack.
_MOST_AXES = 8  # Beyond, the jets of all pairs of axes outgrow the cache.
_SYSTEMS = (Position, Density, DensityJets, ScoreTransport, HessianTransport)
_ESTIMATORS = (type(None), Hutchinson, HutchPlusPlus)  # A flow turns the last into Hutchinson's.


class CpuKernel(Backend):
    """The back end of the fused C++ kernel for perceptrons.

    It takes a tile of samples through every step of a solve while their jets stay in the cache.
    """

    description = "whole solves by the fused kernel"
    build_seconds = 5.0

    def check(self, workload: Workload) -> None:
        check_workload(workload)
        dynamics = workload.dynamics
        estimator = getattr(dynamics, "estimator", None)
        if type(dynamics) not in _SYSTEMS or type(estimator) not in _ESTIMATORS:
            raise Declined("it does not know the system or its estimator")
        library.check_usable(workload)

    def solve(self, request: Request) -> Result:
        request = _with_probes(request)
        return solve_fused(request, _kernel(request, each_sample=False))

    def solve_with_pullback(
        self, request: Request, *, recorded: bool
    ) -> tuple[Parts, Callable[[Parts], Parts]]:
        """Return the last state, and the map from its cotangents to each sample's gradients.

        Those are `(batch, *weight.shape)`, for each of the flat weights in turn. Unless `recorded`,
        the map has to solve again. One kernel serves both.
        """
        request = _with_probes(request)
        bound = BoundKernel(_kernel(request, each_sample=True), request.state, request.inputs)
        results, trail, most_steps = bound.solve(recorded=recorded)
        batch = len(request.state[0])
        weights = list(zip(request.inputs, request.system.inputs.batch_axes, strict=True))

        def pullback(cotangents: Parts) -> Parts:
            found = [x.new_empty(batch, *x.shape) if axis is None else None for x, axis in weights]
            bound.pull_back(cotangents, trail, most_steps, found)
            return tuple(gradient for gradient in found if gradient is not None)

        return results, pullback


def _with_probes(request: Request) -> Request:
    """Give an exact Jacobian norm the axes as its probes, at the length that suits their mean."""
    system, z = request.system, request.state[0]
    if not (isinstance(system.dynamics, Density) and system.dynamics.regularize):
        return request
    if (inputs := system.inputs.fill(request.inputs)).probes is not None:
        return request
    dim = z.shape[1]
    probes = (axes(z.detach()) * dim**0.5).expand(dim, *z.shape)
    layout, tensors = flatten(inputs._replace(probes=probes))
    return replace(request, system=replace(system, inputs=layout), inputs=tensors)


def _kernel(request: Request, *, each_sample: bool) -> PerceptronKernel:
    """Return the kernel for a request, or decline it."""
    check_tensors(request)
    inputs = request.system.inputs.fill(request.inputs)
    if request.save_at is not None and not _has_plain_saves(request):
        raise Declined("it saves no jets, and only at times that are shared and can be read")
    if getattr(request.dynamics, "units", ()) and inputs.weights.embedding is None:
        raise Declined("it knows a space's units only from a field that was built in it")
    variant, budget = _variant(request, each_sample), request.memory_budget or DEFAULT_BUDGET
    rows = 1 + variant.directions + Frame(variant.curvature).rows(variant.directions)
    need = _bytes_a_thread(inputs.weights, rows, each_sample)
    threads = min(torch.get_num_threads(), budget // need)
    if not threads or rows > _MOST_ROWS:
        raise Declined("one tile is too large for the stack or the memory budget")
    built, span = library.built(variant), span_of(request)
    method, steps = method_of(request.solver.method), steps_of(request, span)
    return PerceptronKernel(
        built,
        variant,
        request.system,
        request.solver,
        method,
        steps,
        span,
        threads,
        rows,
        budget // 4,
    )


def _variant(request: Request, each_sample: bool) -> Variant:
    dynamics, state = request.dynamics, request.system.state.fill(request.state)
    plain = Variant(request.dtype, each_sample=each_sample)
    if isinstance(dynamics, DensityJets):
        (_, directions, dim), curvature = state.z_rows[0].shape, dynamics.frame.curvature
        weights = request.block.weights
        deep = len(weights.matrices) > 3 and weights.embedding is None
        if deep and curvature == "sum" and directions == dim <= _MOST_AXES:
            return plain._replace(system="laplacian", directions=dim, curvature="pairs")
        return plain._replace(directions=directions, curvature=curvature)
    if isinstance(dynamics, ScoreTransport):
        return plain._replace(system="score", directions=1)
    if isinstance(dynamics, HessianTransport):
        return plain._replace(system="hessian", directions=state.z.shape[1], curvature="pairs")
    if dynamics not in (Position(), Density()):
        return plain._replace(system="training_pass")
    return plain._replace(narrow=len(state.z) == 1 and not each_sample)


def _has_plain_saves(request: Request) -> bool:
    times = request.save_at
    if isinstance(request.dynamics, DensityJets) or isinstance(request.t0 - request.t1, Tensor):
        return False
    if isinstance(times, Tensor):
        return times.ndim == 1 and can_read(times)
    return not any(isinstance(t, Tensor) for t in times or ())


def _bytes_a_thread(weights: PerceptronWeights, rows: int, each_sample: bool) -> int:
    """Bound a thread's memory: its tile's jets in the widest vectors, and its own gradients."""
    units = sum(map(len, weights.matrices)) + weights.matrices[0].shape[1]
    gradients = sum(tensor.nbytes for tensor in tensors_of(weights))
    return 64 * (rows + 12) * units * 12 + gradients * (64 if each_sample else 1)
