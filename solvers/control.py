"""Step size control, on the host and in units of progress."""

import math

import torch
from torch import Tensor

from solvers._torch_compat import is_forward_mode
from solvers.failures import require_finite, require_values, too_many_steps, underflow
from solvers.methods.runge_kutta import Step
from solvers.problem import Problem
from solvers.settings import Stepping
from solvers.state import (
    State,
    combine,
    detached,
    difference,
    is_recorded,
    per_sample,
    true_indices,
)

# Tolerances bound the state but not its gradient, which can vary where the state does not.
DIFFERENTIATED_STEP = 0.1

# Lets the last step absorb the rounding in a sum of equal steps.
STRETCH = 1 + 1e-9
SMALLEST_STEP = 1e-30
# In roundings of the progress: a shorter step has stalled, and NaN in a shorter one is final.
STALLED_STEP, SHORT_STEP = 4, 64
# The first step's probe has a fixed length where the state or its slope is negligible.
FALLBACK_PROBE, NEGLIGIBLE = 1e-4, 1e-5
# The floor under an error or a derivative that a step size is divided by.
SMALLEST_ERROR = 1e-15
# A controller remembers no error as smaller than this, or one exact step would shrink the next.
SMALLEST_REMEMBERED = 1e-4


class Controller:
    """The step size controller of one solve, for an error estimate that is O(size ** order)."""

    def __init__(self, problem: Problem, solver: Stepping, order: int, y0: State) -> None:
        require_values(y0[0])
        self.problem, self.solver, self.order = problem, solver, order
        self._duration = problem.span.longest()
        whole = problem.span.whole
        self._whole_duration = self._duration if whole is problem.span else whole.longest()
        self._resolution = torch.finfo(y0[0].dtype).eps
        self._attempts = 0
        self._just_rejected = False
        self._remembered = (1.0, 1.0)
        # Errors in units of the tolerance: of the last attempt, and of the last that failed.
        self._errors: State = ()
        self._failed_errors: State = ()

    def largest_size(self, *states: State) -> float:
        """The limit on a step, which is tighter if derivatives of `states` are being recorded."""
        if not self._duration > 0:
            return 1.0
        if self.solver.max_step_size is not None:
            return min(1.0, self.solver.max_step_size / self._duration)
        if is_recorded(*states) or is_forward_mode():
            return min(1.0, DIFFERENTIATED_STEP * (self._whole_duration / self._duration))
        return 1.0

    def first_size(self, y0: State, slope: State) -> float:
        """Estimate the step from the first two derivatives, probing only inside the span."""
        problem, factor = self.problem, self.problem.span.factor
        scale = problem.tolerance.scale(y0)

        def measure(state: State) -> float:
            return _read(problem.norm.worst(tuple(map(torch.div, detached(state), scale))))

        distance, speed = measure(y0), measure(slope) * abs(factor)
        if not math.isfinite(distance + speed):
            require_finite(problem, 0.0, y0, slope)
        if self._duration == 0:
            return 1.0
        probe = 0.01 * distance / speed if min(distance, speed) > NEGLIGIBLE else FALLBACK_PROBE
        probe = min(1.0, probe) if probe > SMALLEST_STEP else FALLBACK_PROBE
        ahead = problem.evaluate(probe, combine(y0, [slope], [1.0], probe * factor))
        bend = measure(difference(ahead, slope)) * abs(factor) / probe
        if not math.isfinite(speed + bend):
            return probe
        return min(1.0, 100 * probe, (0.01 / max(speed, bend, SMALLEST_ERROR)) ** (1 / self.order))

    def worst_ratio(self, errors: State) -> float:
        """The worst sample's error, in tolerances: a step's one host read. NaN becomes infinity."""
        self._errors = errors
        ratio = _read(self.problem.norm.worst(errors))
        if not ratio <= 1:
            self._failed_errors = errors
        return math.inf if math.isnan(ratio) else ratio

    def next_size(self, size: float, ratio: float) -> float:
        """The size of the next attempt, after one whose error was `ratio` times the tolerance."""
        rule = self.solver.controller
        growth = rule.growth((max(ratio, SMALLEST_ERROR), *self._remembered), self.order)
        limit = rule.safety if ratio > 1 else 1.0 if self._just_rejected else rule.max_growth
        self._just_rejected = ratio > 1
        if ratio <= 1:
            self._remembered = (max(ratio, SMALLEST_REMEMBERED), self._remembered[0])
        return size * min(limit, max(rule.min_growth, growth))

    def begin_attempt(self, progress: float, size: float, *, stalled: bool = False) -> None:
        """Count an attempt at a step, or raise the reason why the solve cannot go on."""
        self._attempts += 1
        stalled = stalled or size < max(STALLED_STEP * math.ulp(progress), SMALLEST_STEP)
        exhausted = self._attempts > self.solver.max_steps
        # A long trial step may leave the domain of f, so NaN is final only in a very short one.
        nan_is_final = (
            self._errors is self._failed_errors and size < SHORT_STEP * self._resolution * progress
        )
        if not (stalled or exhausted or nan_is_final):
            return
        if self._failed_errors and (self._errors is self._failed_errors or exhausted):
            require_finite(self.problem, progress, self._failed_errors)
        if stalled:
            raise underflow(self.problem, progress, self._hardest_samples())
        if exhausted:
            raise too_many_steps(self.problem, self.solver, progress, self._hardest_samples())

    def _hardest_samples(self) -> list[int]:
        if not self._errors:
            return []
        sizes = self.problem.norm(self._errors)
        return true_indices(sizes >= 0.5 * sizes.max().clamp(max=2)) if sizes.numel() else []


def scaled_errors(step: Step, scale: State) -> State:
    """A step's errors in units of the tolerance. A stage that was not found counts as large."""
    errors = tuple(map(torch.div, step.error(), scale))
    if step.unsolved is None:
        return errors
    return tuple(part.abs() + per_sample(step.unsolved, part) for part in errors)


def _read(value: Tensor) -> float:
    require_values(value)
    return value.item()
