"""The forward solve without a graph, and the one autograd node that stands for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from solvers import backends
from solvers.backsolve.backward import Record, gradients
from solvers.backsolve.reconstruction import warn_if_few_steps
from solvers.backsolve.sources import Sources
from solvers.errors import AdjointError
from solvers.host import is_forward_mode, is_transformed
from solvers.methods import METHODS
from solvers.norm import SampleNorm
from solvers.options import Solver
from solvers.problem import Field, Problem, Stats
from solvers.saving import SaveTimes
from solvers.span import Span
from solvers.state import State, batch_size, detached, stack
from solvers.stepping import Stepper


def integrate(
    field: Field,
    y0: State,
    span: Span,
    solver: Solver,
    saves: SaveTimes,
    params: Sequence[Tensor],
    stats: Stats,
    backward_stats: Stats,
) -> tuple[State, State]:
    """The final state and the stacked saved states, with gradients by the continuous adjoint."""
    if is_transformed() or is_forward_mode():
        raise AdjointError(
            "adjoint='backsolve' does not work under torch.func transforms or in forward mode: "
            "use adjoint='direct'."
        )
    sources = Sources(field, params, y0[0].device)
    times = [span.start, span.end, *saves.times]
    inputs = [*y0, *times, *sources.tensors]
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    y0, span, saves = detached(y0), span.detached(), saves.detached()

    trajectory = None
    with sources.watched() as watched, torch.no_grad():
        problem = Problem.of(watched, span, SampleNorm(batch_size(y0)), stats)
        if needed and METHODS[solver.method].backend == "scipy" and any(x.numel() for x in y0):
            # A stiff solution cannot be retraced, so here it is kept.
            from solvers.backends import with_scipy

            trajectory = with_scipy.Trajectory(y0)
            y1, saved = with_scipy.integrate(problem, y0, solver, saves, trajectory)
        else:
            y1, saved = backends.integrate(Stepper(problem), y0, solver, saves)
        if not needed:
            return y1, stack(saved, y0)
        stats.evaluations += 1
        end_velocity = watched(span.time(1.0), y1)

    warn_if_few_steps(solver)
    path = None if trajectory is None else trajectory.at
    record = Record(
        sources, solver, span, saves, y0, y1, stack(saved, y0), end_velocity, path, backward_stats
    )
    outputs = _Solve.apply(record, *inputs)
    return outputs[: len(y0)], outputs[len(y0) :]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Record, *inputs: Tensor | float) -> State:
        ctx.record = record
        # Saved so that autograd notices a change in place.
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        return tuple(part.clone() for part in (*record.y1, *record.saved))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, parts = ctx.saved_tensors, len(ctx.record.y0)
        wanted = [x if x is not None and x.requires_grad else None for x in inputs]
        times = wanted[parts : len(wanted) - len(ctx.record.sources.tensors)]
        with torch.no_grad():
            plain = detached(cotangents)
            found = gradients(ctx.record, plain[:parts], plain[parts:], times)
        found = [None if x is None else g for x, g in zip(wanted, found, strict=True)]
        if torch.is_grad_enabled():
            causes = [x for x in (*wanted, *cotangents) if x is not None]
            found = [None if g is None else _Final.apply(g, *causes) for g in found]
        return (None, *found)


class _Final(torch.autograd.Function):
    """A gradient that raises when differentiated.

    It hangs on all that the gradient depends on. Otherwise, as with `once_differentiable`,
    `autograd.grad(inputs=...)` would prune the node and return the other paths' share alone.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *causes: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise AdjointError(
            "adjoint='backsolve' gives first derivatives only: "
            "use adjoint='checkpoint' or 'direct' to differentiate a gradient."
        )
