"""The entry point: `solve`, which checks a call and joins the pieces of its span."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from solvers import events, probes
from solvers._torch_compat import can_read
from solvers.adjoints.base import Adjoint, Piece
from solvers.adjoints.discrete import Checkpoint, Direct
from solvers.callee import Callee
from solvers.errors import warn
from solvers.failures import require_plain_autograd, require_values
from solvers.jumps import as_jumps, cut, precision
from solvers.options import Solver
from solvers.problem import BufferGuard, Field, Problem, Stats
from solvers.settings import Grid
from solvers.solution import End, Solution
from solvers.state import State, is_recorded, per_sample, select, stack
from solvers.stepper import Stops
from solvers.structure import Structure
from solvers.times import Span, Time, as_span, locate

Times = Tensor | Sequence[float | Tensor]

_DEFAULT_SOLVER = Solver()


def solve(
    f: Callable[..., Any],
    y0: Any,
    t0: float | Tensor,
    t1: float | Tensor,
    solver: Solver = _DEFAULT_SOLVER,
    *,
    args: Sequence[Any] = (),
    params: Iterable[Tensor] = (),
    save_at: Times | None = None,
    jumps: Times | None = None,
    event: Callable[..., Tensor] | None = None,
) -> Solution:
    """Integrate the ODE dy/dt = f(t, y, *args) from y(t0) = y0 to t1, differentiably.

    Args:
        f: Returns the derivative, structured like `y`. It gets `t` with shape (), or (batch, 1) if
            any time differs between samples, as with an event or steps per sample.
        y0: A real or complex tensor, or tuples, lists and dicts of them, batch first.
        t0: The initial time: a number, or a tensor of shape () or (batch,).
        t1: The final time, likewise. It may be before `t0`.
        solver: The method, the step control and the adjoint.
        args: Further arguments of `f` and of `event`.
        params: The tensors that `f` closes over, which only `backsolve` needs to be told.
        save_at: Times within the span, in any order, of shape (times,) or (times, batch).
        jumps: Times at which `f` is discontinuous, likewise. Steps land on them, each side sees
            its own branch, and a tensor among them gets its gradient.
        event: `event(t, y, *args)` gives one number a sample, which stops where that first
            crosses zero.

    Returns:
        The final state, the saved states, where each sample ended and the counts of work.

    Raises:
        SolverError: If the steps cannot reach `t1`, unless they are per sample.
        AdjointError: If the adjoint could not give a derivative that is needed.

    Examples:
        >>> solution = solve(lambda t, y: -y, torch.ones(1), 0.0, 1.0)
        >>> round(solution.y.item(), 4)
        0.3679
        >>> halved = solve(lambda t, y: -y, torch.ones(1), 0.0, 1.0, event=lambda t, y: y - 0.5)
        >>> round(halved.t.item(), 4)
        0.6931
    """
    _check_call(f, solver, args, event)
    call = (f, y0, t0, t1, solver, tuple(args), _as_params(params), save_at, jumps, event)
    if torch.compiler.is_compiling() and not _is_traceable(solver, event):
        return torch.compiler.disable(_solve)(*call, compiled=True)
    return _solve(*call)


def _solve(
    f: Callable[..., Any],
    y0: Any,
    t0: float | Tensor,
    t1: float | Tensor,
    solver: Solver,
    args: tuple[Any, ...],
    params: list[Tensor],
    save_at: Times | None,
    jumps: Times | None,
    g: Callable[..., Tensor] | None,
    compiled: bool = False,
) -> Solution:
    structure = Structure(y0)
    own_steps, batch = solver.per_sample or g is not None, structure.batch
    if own_steps or solver.scheme.implicit:
        structure.need_batch(own_times=own_steps)
    state = structure.state(y0)
    span = as_span(t0, t1, [save_at, jumps], state[0], batch)
    saves, breaks = locate(save_at, span, batch, structure.dtype), as_jumps(jumps, span, batch)
    if shapes := [t.shape for t in (*saves.times, *breaks) if isinstance(t, Tensor) and t.ndim]:
        # Backsolve runs between the save times, and f must get one shape of t throughout.
        span = span.part(span.tensor(span.start).expand(shapes[0]), span.end)
    if isinstance(solver.control, Grid):
        _check_grid(solver.control, span)
        own_steps = own_steps or span.is_per_sample
    event = None if g is None else events.Event(g, args, structure, state)
    piece = Piece(
        field=Field(Callee(f, args), structure, BufferGuard()),
        y0=state,
        span=span,
        saves=saves,
        solver=solver,
        tolerance=structure.tolerance(solver.rtol, solver.atol, state),
        coupled=False,
        stops=Stops(event) if own_steps else None,
        params=params,
        stats=Stats(),
        backward_stats=Stats(),
        compiled=compiled,
    )
    _check_steps(piece)
    adjoint = solver.differentiation
    if breaks:
        y, saved, end = _across_jumps(adjoint, piece, breaks, precision(jumps, structure.dtype))
    else:
        y, saved, end = _between_jumps(adjoint, piece)
    if end.stopped is not None:
        y, saved = _ended_early(piece, y, saved, end)
    if not isinstance(adjoint, Direct) and is_recorded(y) and can_read(y[0]):
        piece.field.callee.release(params)
    stacked = None if save_at is None else structure.nest(structure.for_user(saved, leading=1))
    return Solution(
        structure.nest(structure.for_user(y)), stacked, piece.stats, piece.backward_stats, end
    )


def _functions(piece: Piece) -> dict[str, Callable[[Span], Problem]]:
    """The user's functions by name, each as the slope of a problem, which probes can evaluate."""
    functions: dict[str, Callable[[Span], Problem]] = {"f": partial(piece.problem, piece.field)}
    if piece.stops is not None and (event := piece.stops.event) is not None:
        uncounted = replace(piece, stats=Stats())
        functions["event"] = partial(uncounted.problem, lambda t, y: (event(t, y),))
    return functions


def _check_steps(piece: Piece) -> None:
    """Warn of a time that is too coarse, and refuse steps that the present transforms prevent."""
    solver, dtype = piece.solver, piece.field.structure.dtype
    for name, problem_over in _functions(piece).items():
        probes.warn_if_time_is_coarse(name, problem_over, piece.span, piece.y0, dtype)
    has_event = piece.stops is not None and piece.stops.event is not None
    if has_event or solver.scheme.implicit:
        name = "An event" if has_event else f"method={solver.method!r}"
        require_plain_autograd(f"{name} does not work", "use torch.autograd.grad")
        require_values(piece.y0[0], f"{name} reads its progress", "solve outside of that")
    elif piece.stops is not None:
        require_values(piece.y0[0], "Steps per sample are read", "share the times, and set steps")


def _with_coupling(piece: Piece) -> Piece:
    """The piece, marked if f mixes its samples, where that matters to its steps."""
    if piece.stops is None and not piece.solver.scheme.implicit:
        return piece
    if piece.stops is None:
        problem = piece.problem(piece.field, piece.span)
        return replace(piece, coupled=probes.mixes_samples(problem, piece.y0))
    for name, problem_over in _functions(piece).items():
        if probes.mixes_samples(problem_over(piece.span), piece.y0, own_times=True):
            raise ValueError(
                f"{name} mixes the rows of y or of t, so they cannot have steps or events of their "
                "own. The first axis of y0 is the batch: for a single system, pass y0[None]. t has "
                "shape (batch, 1): line it up with that axis."
            )
    return piece


def _between_jumps(adjoint: Adjoint, piece: Piece) -> tuple[State, State, End]:
    """The last state, the saved states and the end of a piece in which f has no jump."""
    y, saved, ending = adjoint.integrate(_with_coupling(piece))
    end = End(piece.span, piece.field.structure.batch, piece.span.end)
    if ending is None or piece.stops is None:
        return y, saved, end
    t = piece.span.tensor(piece.span.at(ending.progress))
    if (event := piece.stops.event) is not None:
        t, y = events.with_gradients(event, piece.field, t, y, ending.stopped, piece.stats)
    return y, saved, End(end.span, end.batch, t, ending.stopped, ending.failed, ending.errors)


def _across_jumps(
    adjoint: Adjoint, whole: Piece, jumps: list[Time], dtype: torch.dtype
) -> tuple[State, State, End]:
    y, saved, end, stops = whole.y0, [whole.y0] * len(whole.saves.times), None, whole.stops
    even = whole.solver.steps is not None
    for span, window, saves, owners in cut(whole.span, jumps, whole.saves, dtype, even=even):
        field = replace(whole.field, window=window)
        piece = replace(whole, field=field, y0=y, span=span, saves=saves, stops=stops)
        reached, found, later = _between_jumps(adjoint, piece)
        rows = zip(*(part.unbind() for part in found), strict=True)
        for (index, owner), state in zip(owners.items(), rows, strict=True):
            saved[index] = state if owner is None else select(owner, state, saved[index])
        y = reached if stops is None or stops.ended is None else select(stops.ended, y, reached)
        end = later if end is None else end.followed_by(later)
        if stops is not None:
            stops = stops._replace(ended=end.early)
            if end.early.all():
                break
    assert end is not None
    return y, stack(saved, y), end


def _ended_early(piece: Piece, y: State, saved: State, end: End) -> tuple[State, State]:
    """The states, held from a sample's event on, and NaN for a sample that failed."""
    assert end.stopped is not None
    assert end.failed is not None
    if piece.saves.times and end.stopped.any():
        lengths = [(time - end.time) * piece.span.length for time in piece.saves.times]
        held = torch.stack([end.stopped & (length > 0) for length in lengths])
        saved = tuple(
            torch.where(held.reshape(*part.shape[:2], *[1] * (part.ndim - 2)), last, part)
            for last, part in zip(y, saved, strict=True)
        )
    for error in end.errors:
        warn(f"{error} The result is NaN there.")
    if end.errors:
        failed = [per_sample(end.failed, part) for part in y]
        y, saved = (
            tuple(part.masked_fill(mask, torch.nan) for part, mask in zip(x, failed, strict=True))
            for x in (y, saved)
        )
    return y, saved


def _is_traceable(solver: Solver, event: object) -> bool:
    """Whether a compiler can follow the solve, which it cannot if values steer it."""
    method, discrete = solver.scheme, isinstance(solver.differentiation, Direct | Checkpoint)
    plain = solver.steps is not None and event is None and method.explicit
    return plain and (discrete or not torch.is_grad_enabled())


def _check_call(f: object, solver: object, args: object, event: object) -> None:
    if not callable(f):
        raise TypeError(f"f must be callable as f(t, y, *args), not a {type(f).__name__}.")
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a Solver, such as Solver('tsit5'), not {solver!r}.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}: write args=(value,).")
    if event is not None and not callable(event):
        raise TypeError(f"event must be callable as g(t, y, *args), not a {type(event).__name__}.")
    if event is not None and solver.scheme.backend:
        raise ValueError(
            f"method={solver.method!r} is another library's, which cannot stop each sample at an "
            "event: use 'tsit5' or 'kvaerno5'."
        )


def _check_grid(grid: Grid, span: Span) -> None:
    ends = [span.start, span.end]
    if isinstance(span.start, Tensor) and isinstance(span.end, Tensor):
        require_values(span.start, "A grid reads t0 and t1", "give them as numbers")
        both = torch.stack([span.start, span.end]).detach()
        ends = [x.item() for x in both[both.isfinite()].aminmax()] if both.isfinite().any() else []
    first, last = grid.times[0], grid.times[-1]
    slack = 1e-6 * (last - first)
    if ends and not first - slack <= min(ends) <= max(ends) <= last + slack:
        raise ValueError(
            f"The grid runs from {first:g} to {last:g}, but the span from {min(ends):g} to "
            f"{max(ends):g}: extend the grid over the span."
        )


def _as_params(params: Iterable[Tensor]) -> list[Tensor]:
    # Iterating over a lone tensor would declare its rows, which f never sees.
    tensors = [params] if isinstance(params, Tensor) else list(params)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"params must hold tensors, not a {type(tensor).__name__}: "
                "for a module, pass module.parameters()."
            )
    return tensors
