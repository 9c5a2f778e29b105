"""The entry point: `solve`, and what it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solvers.adjoints import continuous, discrete
from solvers.options import Solver
from solvers.problem import BufferGuard, Field, Stats
from solvers.state import as_state, batch_size, structured_like
from solvers.times import Span, as_time, locate

_DEFAULT_SOLVER = Solver()


@dataclass(frozen=True)
class Solution:
    """The result of `solve`.

    Attributes:
        y: The state at t1, structured like y0.
        saved: The states at `save_at`, structured like y0, with time as a new first axis; or None.
        stats: The work of the solve.
        backward_stats: The work of its gradients: zero at first, and each backward pass adds to it.
    """

    y: Any
    saved: Any
    stats: Stats
    backward_stats: Stats


def solve(
    f: Callable[..., Any],
    y0: Tensor | tuple[Tensor, ...],
    t0: float | Tensor,
    t1: float | Tensor,
    solver: Solver = _DEFAULT_SOLVER,
    *,
    args: Sequence[Any] = (),
    params: Iterable[Tensor] = (),
    save_at: Tensor | Sequence[float | Tensor] | None = None,
) -> Solution:
    """Integrate the ODE dy/dt = f(t, y, *args) from y(t0) = y0 to t1, differentiably.

    Args:
        f: Returns the derivative, structured like `y`. It gets `t` with shape (), or (batch, 1) if
            any time differs between samples.
        y0: A tensor or a tuple of tensors, batch first.
        t0: The initial time: a number, or a tensor of shape () or (batch,).
        t1: The final time, likewise. It may be before `t0`.
        solver: The method, the step control and the adjoint.
        args: Further arguments of `f`.
        params: The tensors that `f` closes over, which only `backsolve` needs to be told.
        save_at: Times within the span, in any order, of shape (times,) or (times, batch).

    Returns:
        The final state, the saved states and the counts of work.

    Raises:
        SolverError: If adaptive steps cannot reach `t1`.
        AdjointError: If the adjoint could not give a derivative that is needed.

    Examples:
        >>> solution = solve(lambda t, y: -y, torch.ones(1), 0.0, 1.0)
        >>> round(solution.y.item(), 4)
        0.3679
    """
    _check_call(f, solver, args)
    state = as_state(y0)
    like, batch = state[0], batch_size(state)
    span = Span(as_time("t0", t0, like, batch), as_time("t1", t1, like, batch), like)
    saves = locate(save_at, span, batch)
    if shapes := [t.shape for t in saves.times if isinstance(t, Tensor) and t.ndim]:
        # Backsolve runs between the save times, and f must get one shape of t throughout.
        span = Span(span.tensor(span.start).expand(shapes[0]), span.end, like)
    field = Field(f, y0, tuple(args), BufferGuard())
    params = _as_params(params)
    stats, backward_stats = Stats(), Stats()

    if solver.adjoint in ("direct", "checkpoint") or not torch.is_grad_enabled():
        y1, saved = discrete.integrate(field, state, span, solver, saves, stats, backward_stats)
    else:
        y1, saved = continuous.integrate(
            field, state, span, solver, saves, params, stats, backward_stats
        )
    stacked = None if save_at is None else structured_like(y0, saved)
    return Solution(structured_like(y0, y1), stacked, stats, backward_stats)


def _check_call(f: object, solver: object, args: object) -> None:
    if not callable(f):
        raise TypeError(f"f must be callable as f(t, y, *args), not a {type(f).__name__}.")
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a Solver, such as Solver('tsit5'), not {solver!r}.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}: write args=(value,).")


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
