"""Checks on `f` for what would make a result wrong without any sign of it."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from solvers._torch_compat import can_read
from solvers.errors import warn
from solvers.problem import Problem
from solvers.replay_state import RandomState
from solvers.state import SampleNorm, State, detached, difference, flatten, select
from solvers.times import Span, Time, is_coarse

# A step holds a jump if f changes by this much of itself, and this much faster than on either side.
_JUMP_SIZE, _JUMP_STEEPNESS = 0.02, 50
# Steps shrink on the way to a jump, so the one that crosses it comes soon after a rejection.
_STEPS_WATCHED = 5
# A progress that is no simple fraction, at which a periodic factor of f is unlikely to vanish.
_INSIDE = 0.618
_LATER = 0.17


@torch.no_grad()
def mixes_samples(problem: Problem, y0: State, *, own_times: bool = False) -> bool:
    """Whether the slope of any sample depends on another's state, or with `own_times` its time.

    It looks a little away from the start, where a factor of t or of y may hide the dependence.
    """
    batch = problem.norm.batch or 0
    if batch < 2:
        return False
    y0, slope = detached(y0), _repeatable(problem, y0)
    near, moved = (tuple(part + by * (part + 1) for part in y0) for by in (0.003, 0.01))
    start = y0[0].new_zeros(batch, 1) if own_times else 0.0
    progress = start + _INSIDE
    if problem.norm.non_finite(expected := slope(progress, near)):
        progress, near, expected = start, y0, slope(start, y0)
    rounding = 16 * torch.finfo(y0[0].dtype).eps * problem.norm(expected)
    mixed = torch.zeros_like(rounding, dtype=torch.bool)
    for kept in torch.as_tensor(_halves(batch), device=mixed.device):
        at = progress + _LATER * ~kept[:, None] if own_times else progress
        found = slope(at, select(kept, near, moved))
        mixed |= kept & ~(problem.norm(difference(found, expected)) <= rounding)
    return bool((mixed & rounding.isfinite()).any())


def _halves(batch: int) -> np.ndarray:
    """Eight masks, of which one holds any given row and lacks any other.

    That is certain up to 70 rows. Beyond, it fails for one pair in 70, at random.
    """
    codes = [[mask in chosen for mask in range(8)] for chosen in combinations(range(8), 4)]
    return np.array(codes)[np.random.default_rng(0).permutation(batch) % len(codes)].T


@torch.no_grad()
def warn_if_time_is_coarse(
    name: str, problem_over: Callable[[Span], Problem], span: Span, y0: State, dtype: torch.dtype
) -> None:
    """Warn if a function depends on a time that its dtype cannot resolve, so far from zero."""
    if span.time_dtype == span.dtype or not (can_read(y0[0]) and y0[0].numel()):
        return
    start, end = span.time_of(0, 0.0), span.time_of(0, 1.0)
    if not is_coarse(start, end, dtype):
        return
    tick = math.copysign(torch.finfo(dtype).eps * start, end - start)
    slope = _repeatable(problem_over(span.part(span.start, span.start + tick)), y0)
    a, b = (flatten(slope(progress, detached(y0))) for progress in (0.0, 1.0))
    if (a - b).norm() > 1e-3 * a.norm():
        warn(
            f"{name} depends on t, which it gets in {dtype}, but the span is too far from zero for "
            "that to resolve it: count time from t0, or give y0 in float64."
        )


def _repeatable(problem: Problem, y0: State) -> Callable[[Time, State], State]:
    """The slope, with the same random numbers at every call."""
    random_state = RandomState(y0[0].device)

    def slope(progress: Time, y: State) -> State:
        with random_state.replayed():
            return problem.evaluate(progress, y)

    return slope


class JumpWatch:
    """Finds the discontinuities that adaptive steps cross, since a gradient misses their motion."""

    def __init__(self, norm: SampleNorm) -> None:
        self._norm, self._left = norm, 0
        self._skipped: tuple[float | Tensor, State, State] | None = None
        # Of the last two steps: the rate at which the slope changed. Of the last: if by much.
        self._rates: tuple[Tensor, Tensor, Tensor] | None = None
        self._found: Tensor | None = None

    def alert(self) -> None:
        """Watch the next few steps. Those that follow no alert cost nothing."""
        self._left = _STEPS_WATCHED
        if self._skipped is not None:
            self._rates = None
            self._measure(*self._skipped)
            self._skipped = None

    def accept(
        self, length: float | Tensor, before: State, after: State, taken: Tensor | None = None
    ) -> None:
        """Note the slopes at the ends of a step, which only some samples may have `taken`."""
        if self._left:
            self._left -= 1
            self._measure(length, before, after, taken)
        else:
            self._skipped = length, before, after

    def report(self) -> None:
        if self._found is not None and self._found.any():
            warn(
                "f jumps within the span, and the gradient misses any change in the time of the "
                "jump: name that time in jumps, or if the state decides it, stop there by an event."
            )

    def _measure(
        self, length: float | Tensor, before: State, after: State, taken: Tensor | None = None
    ) -> None:
        before, after = detached(before), detached(after)
        change = self._norm(difference(after, before))
        rate, large = change / length, change > _JUMP_SIZE * self._norm(after)
        unknown = torch.full_like(rate, math.inf)
        first, middle, was_large = old = self._rates or (unknown, unknown, large & False)
        found = was_large & (middle > _JUMP_STEEPNESS * first.maximum(rate))
        self._rates = middle, rate, large
        if taken is not None:
            found, (a, b, c) = found & taken, select(taken, self._rates, old)
            self._rates = a, b, c
        self._found = found if self._found is None else self._found | found
