"""Which solves the kernel takes, and their place in autograd's graph."""

from collections.abc import Callable
from dataclasses import dataclass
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
from cnf.calculus.jet import Curvature
from cnf.calculus.memory import DEFAULT_BUDGET
from cnf.calculus.tape import Tape
from cnf.fields.closed_form import ClosedForm
from cnf.fields.route import CONTEXT, Tensors
from cnf.flow.fused.kernel import Kernel, pack, unpack
from cnf.flow.fused.library import library, usable
from cnf.flow.fused.steps import take_steps
from cnf.flow.fused.structures import is_well_formed
from cnf.flow.systems import Density, DensityJets, Position, State, System
from solvers import AdjointError, Solver, Stats
from solvers.methods.runge_kutta import TABLEAUS, take_step
from solvers.problem import Problem
from solvers.state import SampleNorm
from solvers.times import Span, as_time
from solvers.trusted import TrustedFunction

Rate = Callable[..., State]
"""The system as the solver layer calls it: `rate(t, state, *tensors)`."""

_MOST_ROWS = 2048  # A few jets stand on each thread's stack.


def solve_fused(
    system: System,
    rate: Rate,
    state: State,
    tensors: Tensors,
    times: tuple[float | Tensor, float | Tensor],
    solver: Solver,
    budget: int | None,
) -> State | None:
    """Return the state at the second of `times`, or `None` if the kernel cannot take this solve."""
    z, route, jets = state[0], system.route, _jets(system, state)
    if jets is None or not isinstance(route, ClosedForm) or not route.activations:
        return None
    inputs = (*state, *tensors.values())
    if solver.method not in TABLEAUS or not len(z) or not _are_plain(inputs):
        return None
    if not usable(z.device, z.dtype) or not all(map(_is_constant, times)):
        return None
    if not is_well_formed(route, tensors, *z.shape):
        return None
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if recorded and solver.adjoint not in ("direct", "checkpoint"):
        return None
    tableau = TABLEAUS[solver.method]
    rows = 1 + sum(part.shape[1] for part in state[1 : len(state) // 2])
    need = _bytes_a_thread(route, tensors, rows, len(tableau.weights) if recorded else 1)
    threads = min(torch.get_num_threads(), (budget or DEFAULT_BUDGET) // need)
    if not threads or rows > _MOST_ROWS or (built := library(z.dtype, *jets)) is None:
        return None
    t0, t1 = (as_time("t", t, z, len(z)) for t in times)
    # In a span of tensors, slopes are rates in progress, as the kernel's are.
    span = Span(torch.as_tensor(t0, dtype=z.dtype, device=z.device), t1, z).detached()
    kernel = Kernel(built, route, tableau, span.tensor(span.start), span.tensor(span.end), threads)
    plan = _Plan(kernel, span, solver, rate, tuple(tensors), [x.shape for x in state], recorded)
    return _Solve.apply(plan, *inputs)


def _jets(system: System, state: State) -> tuple[int, Curvature] | None:
    """Return the directions and the curvature of a system that the kernel knows."""
    if isinstance(system, DensityJets):
        return state[1].shape[1], system.frame.curvature
    return (0, "none") if system in (Position(system.route), Density(system.route)) else None


def _are_plain(tensors: State) -> bool:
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


def _is_constant(t: float | Tensor) -> bool:
    return not (isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled())


def _bytes_a_thread(route: ClosedForm, tensors: Tensors, rows: int, evaluations: int) -> int:
    """Bound a thread's memory: its tile's jets in the widest vectors, and its own gradients."""
    units = sum(len(tensors[f"weight{index}"]) for index in range(len(route.activations) + 1))
    weights = sum(x.nbytes for name, x in tensors.items() if name != CONTEXT)
    return 64 * (rows + 12) * units * (3 * evaluations + 6) + weights


@dataclass(frozen=True)
class _Plan:
    kernel: Kernel
    span: Span
    solver: Solver
    rate: Rate
    names: tuple[str, ...]
    shapes: list[torch.Size]
    recorded: bool

    def split(self, inputs: Any) -> tuple[Any, dict[str, Any]]:
        """Part anything that is ordered like the inputs: the state, then the tensors by name."""
        parts = len(self.shapes)
        return tuple(inputs[:parts]), dict(zip(self.names, inputs[parts:], strict=True))


class _Solve(TrustedFunction):
    """Keeps the state before each step, under `direct` as under `checkpoint`."""

    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> State:
        state, tensors = plan.split(inputs)
        first = pack(state)
        last, ctx.grid, starts = take_steps(
            plan.kernel.bind(tensors, first), first, plan.span, plan.solver, recorded=plan.recorded
        )
        ctx.plan, ctx.count = plan, len(inputs)
        saved = (*inputs, plan.kernel.t0, plan.kernel.t1, *starts)
        ctx.save_for_backward(*saved)
        ctx.layout = _layout(saved)
        return unpack(last, plan.shapes)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        plan, saved, needed = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if _layout(saved) != ctx.layout:  # Autograd misses this, and the kernel would misread them.
            raise AdjointError(
                "A weight was cast, moved or replaced between a solve and its backward pass: "
                "call backward first."
            )
        inputs, starts = saved[: ctx.count], [x.contiguous() for x in saved[ctx.count + 2 :]]
        if torch.is_grad_enabled() or not (
            _are_plain(cotangents) and all(map(can_read, cotangents))
        ):
            return None, *_eager_gradients(plan, ctx.grid, inputs, needed, cotangents)
        tensors, wanted = plan.split(inputs)[1], plan.split(needed)[1]
        gradients = {name: x.new_zeros(x.shape) for name, x in tensors.items() if wanted[name]}
        cotangent = pack(cotangents)
        plan.kernel.bind(tensors, cotangent, gradients).pull_back(ctx.grid, starts, cotangent)
        return None, *unpack(cotangent, plan.shapes), *map(gradients.get, plan.names)


def _layout(tensors: State) -> list[tuple]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _eager_gradients(
    plan: _Plan, grid: list[float], inputs: State, needed: tuple[bool, ...], cotangents: State
) -> list[Tensor | None]:
    """Take the same steps in torch, for a backward pass that is differentiated or vmapped."""
    with autocast_disabled(), Tape() as tape:
        watched = [tape.watch(x) if need else x for x, need in zip(inputs, needed, strict=True)]
        state, tensors = plan.split(watched)
        problem = Problem.of(
            lambda t, y: plan.rate(t, y, *tensors.values()), plan.span, SampleNorm(None), Stats()
        )
        for start, end in pairwise(grid):
            step = take_step(problem, plan.kernel.tableau, start, end, state, None, end_slope=False)
            state = step.after
        varied = [x for x, need in zip(watched, needed, strict=True) if need]
        found = iter(tape.gradient(state, varied, cotangents, last=True))
    return [next(found) if need else None for need in needed]
