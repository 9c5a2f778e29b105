"""The continuous adjoint, `backsolve`: gradients from a second solve, from t1 back to t0.

With a = dL/dy and g = dL/dθ, that solve integrates dy/dt = f, da/dt = -a ∂f/∂y and
dg/dt = -a ∂f/∂θ, in legs between the save times. It must arrive where the forward one started.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvers import backends
from solvers._torch_compat import can_read
from solvers.adjoints.base import Adjoint, Piece
from solvers.adjoints.discrete import Direct
from solvers.adjoints.sources import Pullback, Sources, real_size, shaped_like
from solvers.checkpoint import assert_reproduced
from solvers.checks import flag, non_negative_number, positive_number
from solvers.control import DIFFERENTIATED_STEP
from solvers.errors import AdjointError, ReconstructionError, warn
from solvers.failures import require_plain_autograd
from solvers.problem import Problem, Stats
from solvers.settings import Grid, Stepping, numbers_in
from solvers.state import (
    SampleNorm,
    State,
    Tolerance,
    batch_size,
    detached,
    flatten,
    inner_product,
    select,
    stack,
    true_indices,
)
from solvers.stepper import Ending, Stepper
from solvers.times import SaveTimes, Span, Time
from solvers.trusted import LimitedOrder, TrustedFunction, detach

# A healthy solve and its reverse can differ by tens of local tolerances.
_TOLERANCES_ALLOWED = 1000
_LEAST_ALLOWED, _MOST_ALLOWED = 1e-4, 0.1
# With few steps, which have had their warning, only an explosion is an error.
_EXPLOSION = 1e3
_WARNING_FRACTION = 0.1
_FIRST_ONLY = (
    "adjoint='backsolve' gives first derivatives only: "
    "use adjoint='checkpoint' or 'direct' to differentiate a gradient."
)


@dataclass(frozen=True)
class Backsolve(Adjoint):
    """The adjoint `"backsolve"`, which finds gradients by a backward solve.

    Args:
        rtol: The relative tolerance of that solve; by default the solver's tightest.
        atol: Its absolute tolerance, likewise.
        seminorm: Leave the integrals that become parameter gradients out of its step control,
            since nothing depends on them.
    """

    rtol: float | None = None
    atol: float | None = None
    seminorm: bool = True

    def __post_init__(self) -> None:
        if self.rtol is not None:
            non_negative_number("rtol", self.rtol)
        if self.atol is not None:
            positive_number("atol", self.atol)
        flag("seminorm", self.seminorm)

    def check(self, solver: Stepping) -> None:
        if solver.scheme.implicit:
            raise ValueError(
                f"method={solver.method!r} is for stiff problems, which adjoint='backsolve' cannot "
                "retrace: use adjoint='checkpoint'."
            )

    def integrate(self, piece: Piece) -> tuple[State, State, Ending | None]:
        return _integrate(piece, self) if torch.is_grad_enabled() else Direct().integrate(piece)


@dataclass(frozen=True)
class _Record:
    """The forward solve's results that the backward one needs, all detached but for `sources`.

    `path`, where there is one, gives the state at any progress, so that it need not be retraced.
    """

    sources: Sources
    solver: Stepping
    options: Backsolve
    span: Span
    saves: SaveTimes
    y0: State
    y1: State
    saved: State
    end_velocity: State
    path: Callable[[float], State] | None
    stats: Stats


class _Waypoint(NamedTuple):
    """A point at which the state is known and the loss adds to the adjoint."""

    progress: Time
    y: State
    cotangent: State


def _integrate(piece: Piece, options: Backsolve) -> tuple[State, State, Ending | None]:
    solver, span, stats = piece.solver, piece.span, piece.stats
    _require_support(piece)
    sources = Sources(piece.field, piece.params, span.device)
    inputs = [*piece.y0, span.start, span.end, *piece.saves.times, *sources.tensors]
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    y0, saves = detached(piece.y0), piece.saves.detached()

    trajectory = None
    with sources.checked() as checked, torch.no_grad():
        stepper = Stepper(piece.problem(checked, span.detached()), differentiated=needed)
        if needed and solver.scheme.backend == "scipy" and any(x.numel() for x in y0):
            # A stiff solution cannot be retraced, so here it is kept.
            from solvers.backends import with_scipy

            trajectory = with_scipy.Trajectory(y0)
            y1, states, ending = with_scipy.integrate(stepper, y0, solver, saves, trajectory)
        else:
            y1, states, ending = backends.integrate(stepper, y0, solver, saves, piece.stops)
    saved = stack(states, y0)
    if not needed:
        return y1, saved, ending
    if ending is not None and (ending.progress < 1).any():
        # Each sample is retraced from where it ended, and one that failed has nothing to retrace.
        reached = ending.progress.masked_fill(ending.failed, 0.0)
        span, y0 = span.part(span.start, span.at(reached)), select(reached == 0, y1, y0)
        progress = [(at / reached).nan_to_num().clamp(0, 1) for at in saves.progress]
        saves = SaveTimes((), [at.to(span.time_dtype) for at in progress])
        inputs[len(y0) : len(y0) + 2] = span.start, span.end
    span = span.detached()
    with sources.checked() as checked, torch.no_grad():
        stats.evaluations += 1
        velocity = checked(span.time(1.0), y1)

    _warn_if_few_steps(solver)
    path, stats = None if trajectory is None else trajectory.at, piece.backward_stats
    record = _Record(sources, solver, options, span, saves, y0, y1, saved, velocity, path, stats)
    outputs = _Solve.apply(record, *inputs)
    return outputs[: len(y0)], outputs[len(y0) :], ending


def _require_support(piece: Piece) -> None:
    require_plain_autograd("adjoint='backsolve' does not work", "use adjoint='direct'")
    if isinstance(piece.solver.control, Grid) and piece.stops is not None:
        raise AdjointError(
            "adjoint='backsolve' cannot retrace a Grid with an event or with times per sample: "
            "use adjoint='checkpoint', or steps."
        )


class _Solve(TrustedFunction):
    """The one autograd node that stands for a whole solve."""

    @staticmethod
    def forward(ctx: Any, record: _Record, *inputs: Tensor | float) -> State:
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
            found = _gradients(ctx.record, plain[:parts], plain[parts:], times)
        found = [None if x is None else g for x, g in zip(wanted, found, strict=True)]
        if torch.is_grad_enabled():
            causes = [x for x in (*wanted, *cotangents) if x is not None]
            limit = partial(LimitedOrder.apply, 0, _FIRST_ONLY)
            found = [None if g is None else limit(g, *causes) for g in found]
        return (None, *found)


def _gradients(
    record: _Record, final: State, saved: State, times: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients in y0, in `times` (t0, t1 and the save times), and in the sources.

    `final` and `saved` are the gradients in the outputs; a time that is None needs no gradient.
    """
    sources = record.sources
    with sources.checked() as field:
        record.stats.evaluations += 1
        repeated = field(record.span.time(1.0), record.y1)
    for expected, found in zip(record.end_velocity, repeated, strict=True):
        assert_reproduced(expected, found)

    adjoint, in_sources = _sweep(record, final, saved)

    # Moving the time of an output moves it along f; moving t0 moves everything against it.
    waypoints = [
        _Waypoint(0.0, record.y0, tuple(-part for part in adjoint)),
        _Waypoint(1.0, record.y1, final),
        *_waypoints(record.saves.progress, record.saved, saved),
    ]
    in_times: list[Tensor | None] = [None] * len(times)
    with sources.checked() as field:
        for index, (time, point) in enumerate(zip(times, waypoints, strict=True)):
            if time is not None:
                record.stats.evaluations += 1
                velocity = field(record.span.time(point.progress), point.y)
                gradient = inner_product(point.cotangent, velocity, time.numel())
                in_times[index] = gradient.reshape(time.shape).to(time.dtype)
    return [*adjoint, *in_times, *in_sources]


def _sweep(record: _Record, final: State, saved: State) -> tuple[State, list[Tensor | None]]:
    """Solve backwards through the waypoints, for the adjoint at t0 and the sources' gradients."""
    like, tensors = record.y0[0], record.sources.tensors
    # The adjoint is linear in the loss, whose scale must not decide what atol means.
    magnitudes = flatten((*final, *saved, like.new_zeros(1))).abs().nan_to_num(0.0, 0.0)
    unit = magnitudes.max()
    unit = torch.where(unit > 0, unit, 1.0)
    final, saved = (tuple(part / unit for part in state) for state in (final, saved))

    here = _Waypoint(1.0, record.y1, final)
    start = _Waypoint(0.0, record.y0, tuple(map(torch.zeros_like, final)))
    adjoint, integral = final, like.new_zeros(sum(map(real_size, tensors)))
    with record.sources.differentiable() as pullback:
        for there in [*_latest_first(record, saved), start]:
            adjoint, integral = _leg(record, pullback, here, there, adjoint, integral)
            adjoint, here = tuple(map(torch.add, adjoint, there.cotangent)), there
    pieces = (integral * unit).split(list(map(real_size, tensors)))
    return tuple(part * unit for part in adjoint), [
        shaped_like(piece, tensor) if index in pullback.used else None
        for index, (piece, tensor) in enumerate(zip(pieces, tensors, strict=True))
    ]


def _leg(
    record: _Record,
    pullback: Pullback,
    here: _Waypoint,
    there: _Waypoint,
    adjoint: State,
    integral: Tensor,
) -> tuple[State, Tensor]:
    """Carry the adjoint and the integral from one waypoint to the next earlier one."""
    known = not isinstance(here.progress, Tensor) and not isinstance(there.progress, Tensor)
    origin = float(here.progress) if known else 1.0
    fraction = origin - float(there.progress) if known else 1.0
    if fraction == 0:
        return adjoint, integral
    span = record.span.part(record.span.at(here.progress), record.span.at(there.progress))
    parts = len(adjoint)

    def slope(progress: float, state: State) -> State:
        y = record.path(origin - progress * fraction) if record.path else state[parts:-1]
        y = tuple(detach(part).requires_grad_() for part in y)
        with torch.enable_grad():
            velocity = span.stretch(pullback.field(span.time(progress), y))
        in_state, in_sources = pullback(velocity, y, tuple(-part for part in state[:parts]))
        return (*in_state, *(() if record.path else detached(velocity)), in_sources)

    solver = _backward_solver(record, fraction)
    norm = SampleNorm(
        batch_size(adjoint),
        groups=(slice(parts),) if record.path else (slice(parts), slice(parts, -1)),
        shared=slice(0) if record.options.seminorm else slice(-1, None),
    )
    state = (*adjoint, *(() if record.path else here.y), integral)
    tolerance = Tolerance((solver.rtol,) * len(state), (solver.atol,) * len(state))
    stepper = Stepper(Problem(slope, span, norm, record.stats, tolerance))
    state = backends.integrate(stepper, state, solver, SaveTimes()).y
    if not record.path:
        _check_reconstruction(state[parts:-1], there.y, here.y, span, record.solver, solver)
    return state[:parts], state[-1]


def _backward_solver(record: _Record, fraction: float) -> Stepping:
    """The solver of a leg. The batch shares its steps, since it shares the integral."""
    solver, options = record.solver, record.options
    changes: dict[str, Any] = {
        "rtol": min(numbers_in(solver.rtol)) if options.rtol is None else options.rtol,
        "atol": min(numbers_in(solver.atol)) if options.atol is None else options.atol,
    }
    if solver.steps is not None:
        changes["steps"] = max(1, math.ceil(solver.steps * fraction - 1e-9))
    elif solver.adaptive:
        # The seminorm is blind to the integral, which can vary while the state and adjoint rest.
        largest = DIFFERENTIATED_STEP * record.span.whole.longest()
        changes["max_step_size"] = solver.max_step_size or largest or None
    return replace(solver, per_sample=False, **changes)


def _waypoints(progress: Sequence[Time], states: State, cotangents: State) -> list[_Waypoint]:
    return [
        _Waypoint(at, tuple(y[index] for y in states), tuple(a[index] for a in cotangents))
        for index, at in enumerate(progress)
    ]


def _latest_first(record: _Record, cotangents: State) -> list[_Waypoint]:
    progress = record.saves.progress
    if not any(isinstance(at, Tensor) for at in progress):
        return sorted(
            _waypoints(progress, record.saved, cotangents), key=lambda point: -point.progress
        )
    # Each sample may meet the save times in an order of its own.
    stacked = torch.stack(torch.broadcast_tensors(*map(record.span.tensor, progress)))
    stacked, order = stacked.sort(dim=0, descending=True)

    def reordered(part: Tensor) -> Tensor:
        index = order.reshape(*order.shape[:2], *[1] * (part.ndim - min(order.ndim, 2)))
        return part.gather(0, index.expand_as(part))

    states, cotangents = (tuple(map(reordered, state)) for state in (record.saved, cotangents))
    return _waypoints(list(stacked), states, cotangents)


def _count_of_steps(solver: Stepping) -> int | None:
    return len(solver.control.times) - 1 if isinstance(solver.control, Grid) else solver.steps


def _has_few_steps(solver: Stepping) -> bool:
    """Whether a smooth problem's error is likely to be 0.1% or more.

    The miss in the state cannot tell, since errors partly cancel on the way back.
    """
    steps = _count_of_steps(solver)
    return steps is not None and (steps < 10 or steps**solver.scheme.order < 1000)


def _warn_if_few_steps(solver: Stepping) -> None:
    if _has_few_steps(solver):
        warn(
            f"With steps={_count_of_steps(solver)} of {solver.method!r}, the gradient from "
            "adjoint='backsolve' can be far from that of the steps taken: "
            "use adjoint='checkpoint', or more steps."
        )


def _check_reconstruction(
    found: State, expected: State, origin: State, span: Span, forward: Stepping, backward: Stepping
) -> None:
    """Warn or raise if a solve from `origin` over `span` has missed the `expected` state."""
    if not can_read(found[0]):
        return
    rtol = max(numbers_in((forward.rtol, backward.rtol)))
    atol = max(numbers_in((forward.atol, backward.atol)))
    floor = max(min(_TOLERANCES_ALLOWED * atol, _MOST_ALLOWED), atol)
    relative = min(max(_TOLERANCES_ALLOWED * rtol, _LEAST_ALLOWED), _MOST_ALLOWED)
    if not forward.adaptive:
        relative = _EXPLOSION if _has_few_steps(forward) else _MOST_ALLOWED

    norm = SampleNorm(batch_size(found))
    misses = []
    for part, target, start in zip(found, expected, origin, strict=True):
        size = torch.maximum(norm((target,)), norm((start,)))
        miss = (norm((part - target,)) / (floor + relative * size)).nan_to_num(nan=torch.inf)
        # A sample that was NaN on the way forward has nothing to retrace.
        misses.append(torch.where(size.isfinite(), miss, 0.0))
    miss = torch.stack(misses).amax(dim=0)

    remedy = "use adjoint='checkpoint', or " + (
        "tighter tolerances, or a 'scipy:' method if it is stiff"
        if forward.adaptive
        else "more steps"
    )
    if samples := true_indices(miss > 1):
        raise ReconstructionError(
            "The backward solve of adjoint='backsolve' has strayed from the solution",
            remedy,
            span.time_of(samples[0], 1.0),
            samples,
        )
    if true_indices(miss > _WARNING_FRACTION):
        warn(
            "The backward solve of adjoint='backsolve' drifted from the solution, so its gradient "
            f"is less accurate than the settings suggest: {remedy}."
        )
