"""The entry point: `solve`, and what it returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solvers.ambient import modules_of
from solvers.checkpoint import Checkpoints
from solvers.norm import SampleNorm
from solvers.options import Solver
from solvers.problem import Field, Problem, Stats
from solvers.saving import locate
from solvers.span import Span, as_time
from solvers.state import State, as_state, batch_size, structured_like
from solvers.stepping import Stepper, integrate

_DEFAULT_SOLVER = Solver()


@dataclass(frozen=True)
class Solution:
    """The state `y` at t1, and the states `saved` at `save_at`, both structured like y0.

    `saved` has time as a new first axis, and is None without `save_at`. `backward_stats` starts at
    zero, and each backward pass adds the evaluations and steps that it needs.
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
    """Integrate dy/dt = f(t, y, *args) from y(t0) = y0 to t1.

    `y0` is a tensor or a tuple of tensors, batch first. `t0` and `t1` are in either order, and
    shared or of shape (batch,); `f` then gets `t` with shape () or (batch, 1). `save_at` holds
    times within the span, in any order. `params` names the tensors that `f` closes over, which
    only `backsolve` needs to be told.

    >>> solution = solve(lambda t, y: -y, torch.ones(1), 0.0, 1.0)
    >>> round(solution.y.item(), 4)
    0.3679
    """
    _check_call(f, solver, args)
    state = as_state(y0)
    like, batch = state[0], batch_size(state)
    span = Span(as_time("t0", t0, like, batch), as_time("t1", t1, like, batch), like)
    saves = locate(save_at, span, batch)
    field = Field(f, y0, tuple(args))
    stats, backward_stats = Stats(), Stats()

    checkpoints = None
    if solver.adjoint == "checkpoint":
        checkpoints = Checkpoints.if_useful(modules_of(f, args), like.device)
    problem = Problem.of(field, span, SampleNorm(batch), stats)
    y1, saved = integrate(Stepper(problem, checkpoints, backward_stats), state, solver, saves)

    stacked = None if save_at is None else structured_like(y0, _stack(saved, state))
    return Solution(structured_like(y0, y1), stacked, stats, backward_stats)


def _check_call(f: object, solver: object, args: object) -> None:
    if not callable(f):
        raise TypeError(f"f must be callable as f(t, y, *args), not a {type(f).__name__}.")
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a Solver, such as Solver('tsit5'), not {solver!r}.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}: write args=(value,).")


def _stack(states: list[State], like: State) -> State:
    if not states:
        return tuple(part.new_empty(0, *part.shape) for part in like)
    return tuple(torch.stack(parts) for parts in zip(*states, strict=True))
