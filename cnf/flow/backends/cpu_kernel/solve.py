"""A fused solve's place in autograd's graph, and its gradients for each sample."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cnf._torch_compat import (
    autocast_disabled,
    can_read,
    is_forward_mode,
    is_intercepted,
    is_transformed,
)
from cnf.calculus.tape import Tape
from cnf.flow.backends.base import Request, Result, integrate
from cnf.flow.backends.cpu_kernel.binding import BoundKernel, Kernel, Trail
from cnf.flow.dynamics import Parts
from solvers import AdjointError
from solvers.trusted import TrustedFunction

_ALIGNMENT = 64  # of the widest vectors, and of torch's own allocations


def solve_fused(request: Request, kernel: Kernel) -> Result:
    """Return the request's states, differentiable in its first state and its inputs."""
    count, bare = len(request.state), replace(request, state=(), inputs=())
    if request.gradients:
        parts = _Solve.apply(kernel, bare, *request.state, *request.inputs)
    else:
        parts = BoundKernel(kernel, request.state, request.inputs).solve(recorded=False)[0]
    return Result(parts[:count], parts[count:])


def solve_with_pullback(
    request: Request, kernel: Kernel, recorded: bool
) -> tuple[Parts, Callable[[Parts], Parts]]:
    """Return the last state, and the map from its cotangents to each sample's weight gradients.

    The kernel must be a variant for `each_sample`. A gradient is `(batch, *weight.shape)`.
    """
    bound, batch = BoundKernel(kernel, request.state, request.inputs), len(request.state[0])
    results, trail, most_steps = bound.solve(recorded=recorded)
    weights = list(zip(request.inputs, kernel.system.inputs.batch_axes, strict=True))

    def pullback(cotangents: Parts) -> Parts:
        found = [x.new_empty(batch, *x.shape) if axis is None else None for x, axis in weights]
        bound.pull_back(cotangents, trail, most_steps, found)
        return tuple(gradient for gradient in found if gradient is not None)

    return results, pullback


def are_plain(tensors: Parts) -> bool:
    """Say whether these are all just numbers of one type in the CPU's memory."""
    dtype = tensors[0].dtype
    return (
        not (is_transformed() or is_forward_mode() or is_intercepted())
        and can_read(tensors[0])
        and all(
            type(x) in (Tensor, nn.Parameter)
            and x.is_cpu
            and x.dtype == dtype
            and x.layout == torch.strided
            and x.numel()
            and x.data_ptr()  # Autograd has zeros that take no memory.
            and not x.is_neg()
            for x in tensors
        )
    )


class _Solve(TrustedFunction):
    """A fused solve. It keeps the same, under `direct` as under `checkpoint`."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, request: Request, *tensors: Tensor) -> Parts:
        bound = BoundKernel(kernel, *_split(kernel, tensors))
        results, trail, ctx.most_steps = bound.solve(recorded=True)
        ctx.kernel, ctx.request, ctx.steps = kernel, request, trail and trail[:2]
        kept = (*tensors, kernel.span.start, kernel.span.end, trail and trail.stages)
        ctx.save_for_backward(*kept)
        ctx.metadata_at_solve = _metadata(kept)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        kernel, kept, needed = ctx.kernel, ctx.saved_tensors, ctx.needs_input_grad[2:]
        # Autograd misses this, and the kernel would misread them.
        if _metadata(kept) != ctx.metadata_at_solve:
            raise AdjointError(
                "A weight was cast, moved or replaced between a solve and its backward pass: "
                "call backward first."
            )
        *tensors, _, _, stages = kept
        plain = are_plain(cotangents) and all(map(can_read, cotangents))
        if torch.is_grad_enabled() or not plain:
            return None, None, *_eager_gradients(kernel, ctx.request, tensors, needed, cotangents)
        state, inputs = _split(kernel, tensors)
        pairs = zip(inputs, _split(kernel, needed)[1], strict=True)
        gradients = [x.new_zeros(x.shape) if need else None for x, need in pairs]
        trail = ctx.steps and Trail._make([*ctx.steps, _aligned(stages)])
        bound = BoundKernel(kernel, state, inputs)
        return (
            None,
            None,
            *bound.pull_back(cotangents, trail, ctx.most_steps, gradients),
            *gradients,
        )


def _split(kernel: Kernel, items: Any) -> tuple[Any, Any]:
    """Split off as many items as the state has parts."""
    count = len(kernel.system.state.batch_axes)
    return tuple(items[:count]), tuple(items[count:])


def _aligned(stages: Tensor) -> Tensor:
    """Undo whatever a hook for saved tensors did to a trail's place in memory."""
    if stages.is_contiguous() and not stages.data_ptr() % _ALIGNMENT:
        return stages
    return stages.clone(memory_format=torch.contiguous_format)


def _metadata(tensors: tuple[Any, ...]) -> list[tuple]:
    return [(x.shape, x.dtype, x.device) for x in tensors if x is not None]


def _eager_gradients(
    kernel: Kernel, request: Request, tensors: Any, needed: tuple[bool, ...], cotangents: Parts
) -> list[Tensor | None]:
    """Solve again in torch, for a backward pass that is differentiated or vmapped."""
    with autocast_disabled(), Tape() as tape:
        watched = [tape.watch(x) if need else x for x, need in zip(tensors, needed, strict=True)]
        (state, inputs), solver = _split(kernel, watched), replace(kernel.solver, adjoint="direct")
        again = replace(request, state=state, inputs=inputs, solver=solver)
        last, saved = integrate(again, kernel.system)
        varied = [x for x, need in zip(watched, needed, strict=True) if need]
        found = iter(tape.gradient((*last, *saved), varied, cotangents, last=True))
    return [next(found) if need else None for need in needed]
