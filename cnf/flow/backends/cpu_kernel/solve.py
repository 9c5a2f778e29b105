"""The kernel's steps under the solver layer's control, and their place in autograd's graph."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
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
from cnf.flow.backends.base import Request, rate
from cnf.flow.backends.cpu_kernel.binding import BoundKernel, Kernel, pack, unpack
from cnf.flow.dynamics import Parts, System
from solvers import AdjointError, Solver, Stats
from solvers.control import DIFFERENTIATED_STEP
from solvers.methods.runge_kutta import Step, Tableau, take_step
from solvers.problem import Problem
from solvers.state import SampleNorm
from solvers.stepping import Stepper, integrate
from solvers.times import SaveTimes, Span
from solvers.trusted import TrustedFunction


def solve_fused(request: Request, kernel: Kernel, span: Span) -> Parts:
    """Return the request's last state, differentiable in its first state and its inputs."""
    plan = _Plan(kernel, span, request.solver, request.system, request.gradients)
    return _Solve.apply(plan, *request.state, *request.inputs)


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
            for x in tensors
        )
    )


@dataclass(frozen=True)
class _Plan:
    """What a solve's graph keeps besides its tensors."""

    kernel: Kernel
    span: Span
    solver: Solver
    system: System
    recorded: bool

    def split(self, tensors: Any) -> tuple[Any, Any]:
        """Split anything that is ordered like a solve's tensors into the state and the inputs."""
        count = len(self.system.state.batch_axes)
        return tuple(tensors[:count]), tuple(tensors[count:])


class _Solve(TrustedFunction):
    """A fused solve. It keeps the state before each step, under `direct` as under `checkpoint`."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, *tensors: Tensor) -> Parts:
        parts, inputs = plan.split(tensors)
        state = plan.system.state.fill(parts)
        first = pack(state)
        kernel = BoundKernel(plan.kernel, plan.system.inputs, inputs, first, [None] * len(inputs))
        last, ctx.grid, starts = _take_steps(
            kernel, first, plan.span, plan.solver, recorded=plan.recorded
        )
        ctx.plan, ctx.count = plan, len(tensors)
        saved = (*tensors, plan.kernel.t0, plan.kernel.t1, *starts)
        ctx.save_for_backward(*saved)
        ctx.metadata_at_solve = _metadata(saved)
        return unpack(last, state)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved, needed = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[1:]
        # Autograd misses this, and the kernel would misread them.
        if _metadata(saved) != ctx.metadata_at_solve:
            raise AdjointError(
                "A weight was cast, moved or replaced between a solve and its backward pass: "
                "call backward first."
            )
        tensors, starts = saved[: ctx.count], [x.contiguous() for x in saved[ctx.count + 2 :]]
        plain = are_plain(cotangents) and all(map(can_read, cotangents))
        if torch.is_grad_enabled() or not plain:
            return None, *_eager_gradients(plan, ctx.grid, tensors, needed, cotangents)
        inputs, wanted = plan.split(tensors)[1], plan.split(needed)[1]
        pairs = zip(inputs, wanted, strict=True)
        gradients = [x.new_zeros(x.shape) if need else None for x, need in pairs]
        of_state = plan.system.state.fill(cotangents)
        packed = pack(of_state)
        kernel = BoundKernel(plan.kernel, plan.system.inputs, inputs, packed, gradients)
        kernel.pull_back(ctx.grid, starts, packed)
        return None, *unpack(packed, of_state), *gradients


def _metadata(tensors: Parts) -> list[tuple]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _eager_gradients(
    plan: _Plan, grid: list[float], tensors: Parts, needed: tuple[bool, ...], cotangents: Parts
) -> list[Tensor | None]:
    """Take the same steps in torch, for a backward pass that is differentiated or vmapped."""
    with autocast_disabled(), Tape() as tape:
        watched = [tape.watch(x) if need else x for x, need in zip(tensors, needed, strict=True)]
        (state, inputs), system = plan.split(watched), plan.system
        problem = Problem.of(
            lambda t, y: rate(system, system.state, t, y, *inputs),
            plan.span,
            SampleNorm(None),
            Stats(),
        )
        for start, end in pairwise(grid):
            step = take_step(problem, plan.kernel.tableau, start, end, state, None, end_slope=False)
            state = step.after
        varied = [x for x, need in zip(watched, needed, strict=True) if need]
        found = iter(tape.gradient(state, varied, cotangents, last=True))
    return [next(found) if need else None for need in needed]


def _take_steps(
    kernel: BoundKernel, state: Tensor, span: Span, solver: Solver, *, recorded: bool
) -> tuple[Tensor, list[float], list[Tensor]]:
    """Return the last state, the grid of the steps and, if `recorded`, the state before each."""
    if solver.steps is not None:
        grid = [index / solver.steps for index in range(solver.steps + 1)]
        starts = [torch.empty_like(state) for _ in range(solver.steps * recorded)]
        return kernel.steps(grid, state, starts), grid, starts
    if recorded and solver.max_step_size is None and (duration := span.longest()) > 0:
        solver = replace(solver, max_step_size=DIFFERENTIATED_STEP * duration)
    norm = SampleNorm(len(state))
    problem = Problem(lambda progress, y: (kernel.slope(progress, y[0]),), span, norm, Stats())
    stepper = _Stepper(problem, kernel=kernel, starts={} if recorded else None)
    (last,), _ = integrate(stepper, (state,), solver, SaveTimes())
    visited = stepper.starts or {}
    return last, [*visited, 1.0], list(visited.values())


@dataclass(frozen=True, kw_only=True)
class _Stepper(Stepper):
    """Attempts each adaptive step by the kernel, and leaves their control to the solver layer."""

    kernel: BoundKernel
    starts: dict[float, Tensor] | None
    """The states that steps were tried from: all ends of accepted steps, by their progress."""

    def step(
        self,
        tableau: Tableau,
        start: float,
        end: float,
        y: Parts,
        slope: Parts | None,
        *,
        end_slope: bool,
    ) -> Step:
        assert slope is not None
        if self.starts is not None:
            self.starts[start] = y[0]
        after, last, error = self.kernel.attempt(start, end, y[0], slope[0])
        return _Step(tableau, start, end, end - start, y, (after,), [(last,)], estimate=error)


@dataclass
class _Step(Step):
    """A step whose error estimate the kernel has already formed."""

    estimate: Tensor = field(kw_only=True)

    def error(self) -> Parts:
        return (self.estimate,)
