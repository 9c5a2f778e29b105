"""The backward solve, in legs between the save times.

With a = dL/dy and g = dL/dθ, it integrates dy/dt = f, da/dt = -a ∂f/∂y and dg/dt = -a ∂f/∂θ.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from solvers import backends
from solvers.backsolve.reconstruction import check_reconstruction
from solvers.backsolve.sources import Pullback, Sources
from solvers.checkpoint import assert_reproduced
from solvers.control import DIFFERENTIATED_STEP
from solvers.norm import SampleNorm
from solvers.options import Backsolve, Solver
from solvers.problem import Problem, Stats
from solvers.saving import SaveTimes
from solvers.span import Span, Time
from solvers.state import State, batch_size, detached, flatten
from solvers.stepping import Stepper


@dataclass(frozen=True)
class Record:
    """What the forward solve leaves for the backward one, all detached but for `sources`.

    `path`, where there is one, gives the state at any progress, so that it need not be retraced.
    """

    sources: Sources
    solver: Solver
    span: Span
    saves: SaveTimes
    y0: State
    y1: State
    saved: State
    end_velocity: State
    path: Callable[[float], State] | None
    stats: Stats


class _Stop(NamedTuple):
    """A point at which the state is known and the loss adds to the adjoint."""

    progress: Time
    y: State
    cotangent: State


def gradients(
    record: Record, final: State, saved: State, times: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients in y0, in `times` (t0, t1 and the save times), and in the sources.

    `final` and `saved` are the gradients in the outputs; a time that is None needs no gradient.
    """
    sources = record.sources
    with sources.watched() as field:
        record.stats.evaluations += 1
        repeated = field(record.span.time(1.0), record.y1)
    for expected, found in zip(record.end_velocity, repeated, strict=True):
        assert_reproduced(expected, found)

    adjoint, in_sources = _sweep(record, final, saved)

    # Moving the time of an output moves it along f; moving t0 moves everything against it.
    stops = [
        _Stop(0.0, record.y0, tuple(-part for part in adjoint)),
        _Stop(1.0, record.y1, final),
        *_stops(record.saves.progress, record.saved, saved),
    ]
    in_times: list[Tensor | None] = [None] * len(times)
    with sources.watched() as field:
        for index, (time, stop) in enumerate(zip(times, stops, strict=True)):
            if time is not None:
                record.stats.evaluations += 1
                velocity = field(record.span.tensor(record.span.at(stop.progress)), stop.y)
                in_times[index] = _inner_product(stop.cotangent, velocity, time)
    return [*adjoint, *in_times, *in_sources]


def _sweep(record: Record, final: State, saved: State) -> tuple[State, list[Tensor | None]]:
    """The adjoint at t0 and the sources' gradients."""
    like, tensors = record.y0[0], record.sources.tensors
    # The adjoint is linear in the loss, whose scale must not decide what atol means.
    magnitudes = flatten((*final, *saved, like.new_zeros(1))).abs().nan_to_num(0.0, 0.0)
    unit = magnitudes.max()
    unit = torch.where(unit > 0, unit, 1.0)
    final, saved = (tuple(part / unit for part in state) for state in (final, saved))

    here = _Stop(1.0, record.y1, final)
    start = _Stop(0.0, record.y0, tuple(map(torch.zeros_like, final)))
    adjoint, integral = final, like.new_zeros(sum(tensor.numel() for tensor in tensors))
    with record.sources.differentiable() as pullback:
        for there in [*_latest_first(record, saved), start]:
            adjoint, integral = _leg(record, pullback, here, there, adjoint, integral)
            adjoint, here = tuple(map(torch.add, adjoint, there.cotangent)), there
    pieces = (integral * unit).split([tensor.numel() for tensor in tensors])
    return tuple(part * unit for part in adjoint), [
        piece.reshape(tensor.shape).to(tensor) if index in pullback.used else None
        for index, (piece, tensor) in enumerate(zip(pieces, tensors, strict=True))
    ]


def _leg(
    record: Record, pullback: Pullback, here: _Stop, there: _Stop, adjoint: State, integral: Tensor
) -> tuple[State, Tensor]:
    """Carry the adjoint and the integral from one stop to the next earlier one."""
    known = not isinstance(here.progress, Tensor) and not isinstance(there.progress, Tensor)
    origin = float(here.progress) if known else 1.0
    share = origin - float(there.progress) if known else 1.0
    if share == 0:
        return adjoint, integral
    span = Span(record.span.at(here.progress), record.span.at(there.progress), record.y0[0])
    parts = len(adjoint)

    def slope(progress: float, state: State) -> State:
        y = record.path(origin - progress * share) if record.path else state[parts:-1]
        y = tuple(part.detach().requires_grad_() for part in y)
        with torch.enable_grad():
            velocity = span.stretch(pullback.field(span.time(progress), y))
        in_state, in_sources = pullback(velocity, y, tuple(-part for part in state[:parts]))
        return (*in_state, *(() if record.path else detached(velocity)), in_sources)

    options = record.solver.adjoint
    options = options if isinstance(options, Backsolve) else Backsolve()
    solver = _backward_solver(record, options, share)
    norm = SampleNorm(
        batch_size(adjoint),
        groups=(slice(parts),) if record.path else (slice(parts), slice(parts, -1)),
        shared=slice(0) if options.seminorm else slice(-1, None),
    )
    state = (*adjoint, *(() if record.path else here.y), integral)
    stepper = Stepper(Problem(slope, span, norm, record.stats))
    state, _ = backends.integrate(stepper, state, solver, SaveTimes())
    if not record.path:
        check_reconstruction(state[parts:-1], there.y, here.y, span, record.solver, solver)
    return state[:parts], state[-1]


def _backward_solver(record: Record, options: Backsolve, share: float) -> Solver:
    solver = record.solver
    if solver.steps is not None:
        return replace(solver, steps=max(1, math.ceil(solver.steps * share - 1e-9)))
    # The seminorm is blind to the integral, which can vary while the state and adjoint rest.
    largest = DIFFERENTIATED_STEP * record.span.longest()
    return replace(
        solver,
        rtol=solver.rtol if options.rtol is None else options.rtol,
        atol=solver.atol if options.atol is None else options.atol,
        max_step_size=solver.max_step_size or largest or None,
    )


def _stops(progress: Sequence[Time], states: State, cotangents: State) -> list[_Stop]:
    return [
        _Stop(at, tuple(y[index] for y in states), tuple(a[index] for a in cotangents))
        for index, at in enumerate(progress)
    ]


def _latest_first(record: Record, cotangents: State) -> list[_Stop]:
    progress = record.saves.progress
    if not any(isinstance(at, Tensor) for at in progress):
        return sorted(_stops(progress, record.saved, cotangents), key=lambda stop: -stop.progress)
    # Each sample may meet the save times in an order of its own.
    stacked = torch.stack(torch.broadcast_tensors(*map(record.span.tensor, progress)))
    stacked, order = stacked.sort(dim=0, descending=True)

    def reordered(part: Tensor) -> Tensor:
        index = order.reshape(*order.shape[:2], *[1] * (part.ndim - min(order.ndim, 2)))
        return part.gather(0, index.expand_as(part))

    states, cotangents = (tuple(map(reordered, state)) for state in (record.saved, cotangents))
    return _stops(list(stacked), states, cotangents)


def _inner_product(left: State, right: State, time: Tensor) -> Tensor:
    """Summed over the batch for a shared time, and for each sample otherwise."""
    rows = time.numel()
    products = [
        (a * b).reshape(rows, a.numel() // max(rows, 1)) for a, b in zip(left, right, strict=True)
    ]
    return torch.cat(products, dim=1).sum(dim=1).reshape(time.shape)
