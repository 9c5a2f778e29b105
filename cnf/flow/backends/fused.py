"""What the fused kernels share: the solves that they take, and their place in autograd's graph."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from cnf._torch_compat import (
    autocast_disabled,
    has_memory,
    is_forward_mode,
    is_intercepted,
    is_transformed,
)
from cnf.calculus.tape import Tape
from cnf.fields.mlp_closed_form import Perceptron
from cnf.flow.backends.base import Declined, Request, Result, Workload, integrate
from cnf.flow.backends.perceptron import is_well_formed
from cnf.flow.dynamics import Parts
from solvers import AdjointError, Checkpoint, Direct, Solver
from solvers.control import DIFFERENTIATED_STEP
from solvers.methods.runge_kutta import TABLEAUS
from solvers.times import Span, as_time
from solvers.trusted import TrustedFunction, detach


class Record(NamedTuple):
    """What a forward pass leaves for the backward pass. Autograd saves and watches the tensors."""

    tensors: tuple[Any, ...]
    notes: Any = None


class Kernel(Protocol):
    """A kernel with all of one solve but its flat state and inputs."""

    def forward(self, state: Parts, inputs: Parts, *, recorded: bool) -> tuple[Parts, Record]:
        """Return the last state and then any saved ones, with a record if one is wanted."""

    def backward(
        self, state: Parts, inputs: Parts, record: Record, cotangents: Parts, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Return the gradients of the state, then those of the inputs that are `needed`."""


def check_workload(workload: Workload) -> None:
    """Decline the fields and solvers that no fused kernel has."""
    route, solver = workload.block.route, workload.solver
    if not isinstance(route, Perceptron) or not route.activations:
        raise Declined("the field is no perceptron with a hidden layer")
    if solver.method not in TABLEAUS:
        raise Declined("it has only the solver layer's named explicit methods")
    by_part = not (isinstance(solver.rtol, Real) and isinstance(solver.atol, Real))
    if solver.per_sample or solver.control or by_part:
        raise Declined("it has only the default step control, with one tolerance for all parts")
    if workload.gradients and not has_discrete_adjoint(solver):
        raise Declined("it has no continuous adjoint")


def check_tensors(request: Request) -> None:
    """Decline the tensors that no fused kernel can read or differentiate."""
    route, inputs = request.block.route, request.system.inputs.fill(request.inputs)
    assert isinstance(route, Perceptron)
    check_plain(request)
    if any(map(is_differentiated, (request.t0, request.t1, request.save_at, inputs.probes))):
        raise Declined("it differentiates neither times nor probes")
    if not is_well_formed(route, inputs, *request.state[0].shape):
        raise Declined("the weights' shapes do not fit together")


def check_plain(request: Request) -> None:
    """Decline a request unless its state and its inputs `are_plain`."""
    if not are_plain(request.state + request.inputs, request.device, request.dtype):
        raise Declined("a tensor is empty, traced or not plain numbers of one type")


def has_discrete_adjoint(solver: Solver) -> bool:
    """Say whether a solver's gradients are those of its own steps, as a kernel's are."""
    return type(solver.differentiation) in (Direct, Checkpoint)


def span_of(request: Request) -> Span:
    """Return the span as tensors. Its slopes are then rates in progress, as a kernel's are."""
    z = request.state[0]
    t0, t1 = (as_time("t", t, z, len(z)) for t in (request.t0, request.t1))
    start, end = (detach(t) if isinstance(t, Tensor) else z.new_full((), t) for t in (t0, t1))
    return Span(start, end, z)


def largest_step(request: Request, span: Span) -> float:
    """Return the most progress that an adaptive step may make."""
    if not (duration := span.longest()) > 0:
        return 1.0
    if request.solver.max_step_size is not None:
        return min(request.solver.max_step_size / duration, 1.0)
    return DIFFERENTIATED_STEP if request.gradients else 1.0


def packed_scales(scales: Parts, like: Tensor) -> Tensor | None:
    """Return each sample's scale for every row of its jet, `(batch, rows)`, if it has any."""
    if not scales:
        return None
    columns = [like.new_ones(len(like), 1), *(scale[..., 0].T for scale in scales)]
    return torch.cat(columns, 1).contiguous()


def solve_fused(request: Request, kernel: Kernel) -> Result:
    """Return the request's states, differentiable in its first state and its inputs."""
    count, bare = len(request.state), replace(request, state=(), inputs=())
    if request.gradients:
        parts = _Solve.apply(kernel, bare, *request.state, *request.inputs)
    else:
        parts = kernel.forward(request.state, request.inputs, recorded=False)[0]
    return Result(parts[:count], parts[count:])


class _Solve(TrustedFunction):
    """A fused solve as a node of autograd. It saves the same under `direct` and `checkpoint`."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, request: Request, *tensors: Tensor) -> Parts:
        results, record = kernel.forward(*_split(request, tensors), recorded=True)
        ctx.kernel, ctx.request, ctx.notes = kernel, request, record.notes
        ctx.save_for_backward(*tensors, *record.tensors)
        ctx.metadata_at_solve = _metadata(tensors + record.tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        request, kept, needed = ctx.request, ctx.saved_tensors, ctx.needs_input_grad[2:]
        # Autograd misses this, and the kernel would misread them.
        if _metadata(kept) != ctx.metadata_at_solve:
            raise AdjointError(
                "A weight was cast, moved or replaced between a solve and its backward pass: "
                "call backward first."
            )
        tensors, record = kept[: len(needed)], Record(kept[len(needed) :], ctx.notes)
        plain = are_plain(cotangents, request.device, request.dtype) and all(
            map(has_memory, cotangents)
        )
        if torch.is_grad_enabled() or not plain:
            return None, None, *_eager_gradients(request, tensors, needed, cotangents)
        (state, inputs), wanted = _split(request, tensors), _split(request, needed)[1]
        return None, None, *ctx.kernel.backward(state, inputs, record, cotangents, wanted)


def are_plain(tensors: Parts, device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether these are all just numbers of this type, in this device's memory."""
    return (
        not (is_transformed() or is_forward_mode() or is_intercepted())
        and has_memory(tensors[0])
        and all(
            type(x) in (Tensor, nn.Parameter)
            and x.device == device
            and x.dtype == dtype
            and x.layout == torch.strided
            and x.numel()
            and x.data_ptr()  # Autograd has zeros that take no memory.
            and not x.is_neg()
            for x in tensors
        )
    )


def is_differentiated(value: object) -> bool:
    """Say whether autograd would record a use of the value."""
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _split(request: Request, items: Any) -> tuple[Any, Any]:
    """Split off as many items as the state has parts."""
    count = len(request.system.state.batch_axes)
    return tuple(items[:count]), tuple(items[count:])


def _metadata(tensors: tuple[Any, ...]) -> list[tuple]:
    return [(x.shape, x.dtype, x.device) for x in tensors if x is not None]


def _eager_gradients(
    request: Request, tensors: Any, needed: tuple[bool, ...], cotangents: Parts
) -> list[Tensor | None]:
    """Solve again in torch, for a backward pass that is differentiated or vmapped."""
    with autocast_disabled(), Tape() as tape:
        watched = [tape.watch(x) if need else x for x, need in zip(tensors, needed, strict=True)]
        state, inputs = _split(request, watched)
        solver = replace(request.solver, adjoint="direct")
        again = replace(request, state=state, inputs=inputs, solver=solver)
        last, saved = integrate(again, request.system)
        varied = [x for x, need in zip(watched, needed, strict=True) if need]
        found = iter(tape.gradient((*last, *saved), varied, cotangents, last=True))
    return [next(found) if need else None for need in needed]
