"""Step control for each sample on its own: `control.py` with tensors in place of numbers.

The two share their constants but not their code: a shared step's rule runs on Python's floats,
which cost far less than operations on tensors.
"""

import math

import torch
from torch import Tensor

from solvers._torch_compat import is_forward_mode
from solvers.control import (
    DIFFERENTIATED_STEP,
    FALLBACK_PROBE,
    NEGLIGIBLE,
    SHORT_STEP,
    SMALLEST_ERROR,
    SMALLEST_REMEMBERED,
    SMALLEST_STEP,
    STALLED_STEP,
    STRETCH,
    scaled_errors,
)
from solvers.methods.runge_kutta import Step
from solvers.problem import Problem
from solvers.settings import PID, Grid, Stepping
from solvers.state import State, cast, combine, detached, difference, is_recorded
from solvers.trusted import detach

NON_FINITE, UNDERFLOW, TOO_MANY_STEPS, UNSOLVED = 1, 2, 3, 4


class SampleControl:
    """Proposes each sample's next step, and judges it. All its tensors have shape (batch, 1)."""

    def __init__(self, problem: Problem, solver: Stepping, zeros: Tensor) -> None:
        self.problem, self.solver, self._zeros = problem, solver, zeros

    def propose(self, progress: Tensor, y: State, slope: State) -> Tensor:
        """The progress at the end of the next attempt."""
        raise NotImplementedError

    def error_ratio(self, step: Step) -> Tensor:
        """At most 1 where the step is good, and NaN or infinite where it is not finite."""
        raise NotImplementedError

    def learn(self, progress: Tensor, end: Tensor, ratio: Tensor) -> Tensor:
        """Take note of an attempt, and say which samples may have failed in it."""
        raise NotImplementedError

    def failures(self, progress: Tensor, ratio: Tensor, attempts: int) -> Tensor:
        """The kind of each sample's failure in the last of so many attempts, or zero."""
        raise NotImplementedError

    def outdated(self, step: Step) -> bool:
        """Whether the step has shown that it should have been proposed otherwise."""
        return False

    def _norm(self, state: State) -> Tensor:
        return self._column(self.problem.norm(state))

    def _column(self, values: Tensor) -> Tensor:
        return cast(values[:, None], self._zeros.dtype)


class FixedControl(SampleControl):
    """Equal steps, or those of a grid, which each sample's span cuts in its own way."""

    def __init__(self, problem: Problem, solver: Stepping, zeros: Tensor) -> None:
        super().__init__(problem, solver, zeros)
        if isinstance(solver.control, Grid):
            span = problem.span.detached()
            start, length = zeros + span.start, zeros + span.length
            grid = ((zeros.new_tensor(solver.control.times) - start) / length).nan_to_num(1.0)
        else:
            steps = solver.steps or 1
            grid = zeros + zeros.new_tensor([index / steps for index in range(steps)])
        self._grid = torch.cat([grid.clamp(0, 1).sort(dim=1).values, zeros + 1], dim=1)

    def propose(self, progress: Tensor, y: State, slope: State) -> Tensor:
        following = torch.searchsorted(self._grid, progress, right=True)
        return self._grid.gather(1, following.clamp(max=self._grid.shape[1] - 1))

    def error_ratio(self, step: Step) -> Tensor:
        ratio = self._column(self.problem.norm.zero_if_finite(step.after + step.stages[-1]))
        return ratio if step.unsolved is None else ratio + step.unsolved

    def learn(self, progress: Tensor, end: Tensor, ratio: Tensor) -> Tensor:
        return ~(ratio <= 1)

    def failures(self, progress: Tensor, ratio: Tensor, attempts: int) -> Tensor:
        return torch.where(ratio.isnan(), NON_FINITE, torch.where(ratio > 1, UNSOLVED, 0))


class AdaptiveControl(SampleControl):
    """Steps that meet the tolerance. They are `limited` while the solve has more to resolve."""

    def __init__(self, problem: Problem, solver: Stepping, zeros: Tensor, limited: bool) -> None:
        super().__init__(problem, solver, zeros)
        self._order, self._rule = solver.scheme.order, solver.controller
        self._size: Tensor | None = None
        self._one, self._most = zeros + 1, zeros + self._rule.max_growth
        self._limit = self._most.clone()
        self._remembered = (zeros + 1, zeros + 1)
        self._remembers = (
            type(self._rule) is not PID or self._rule.proportional or self._rule.derivative
        )
        self._largest: Tensor | None = None
        if limited or solver.max_step_size is not None or is_forward_mode():
            self._set_largest()

    def propose(self, progress: Tensor, y: State, slope: State) -> Tensor:
        if self._size is None:
            self._size = self._first_size(detached(y), detached(slope))
            if self._largest is None and is_recorded(y, slope):
                self._set_largest()
        size = self._size if self._largest is None else self._size.minimum(self._largest)
        return (progress + size).masked_fill(progress.add(size, alpha=STRETCH) >= 1, 1.0)

    def outdated(self, step: Step) -> bool:
        # f may meet its first tensor that needs a gradient part of the way through the span.
        if late := self._largest is None and is_recorded(step.after):
            self._set_largest()
        return late

    def error_ratio(self, step: Step) -> Tensor:
        scale = self.problem.tolerance.scale(step.before, step.after)
        # A state that has overflowed has an infinite tolerance, and would pass.
        pairs = zip(scaled_errors(step, scale), scale, strict=True)
        return self._norm(tuple(error.add(size, alpha=0) for error, size in pairs))

    def learn(self, progress: Tensor, end: Tensor, ratio: Tensor) -> Tensor:
        rule, accepted = self._rule, ratio <= 1
        error = ratio.nan_to_num(math.inf, math.inf).clamp(min=SMALLEST_ERROR)
        growth = (self._zeros + rule.growth((error, *self._remembered), self._order)).nan_to_num()
        limit = torch.where(accepted, self._limit, rule.safety)
        self._size = (end - progress) * growth.clamp(min=rule.min_growth).minimum(limit)
        self._limit = torch.where(accepted, self._most, self._one)
        if self._remembers:
            last, before = self._remembered
            error = torch.where(accepted, error.clamp(min=SMALLEST_REMEMBERED), last)
            self._remembered = error, torch.where(accepted, last, before)
        return self._is_short(self._size, progress)

    def failures(self, progress: Tensor, ratio: Tensor, attempts: int) -> Tensor:
        size = self._size
        assert size is not None
        resolution = STALLED_STEP * torch.finfo(size.dtype).eps
        stalled = size < (resolution * progress).clamp(min=SMALLEST_STEP)
        exhausted = attempts >= self.solver.max_steps
        failure = torch.where(stalled, UNDERFLOW, TOO_MANY_STEPS if exhausted else 0)
        # A long trial step may leave the domain of f, so NaN is final only in a very short one.
        return failure.masked_fill(self._is_short(size, progress) & ratio.isnan(), NON_FINITE)

    def _is_short(self, size: Tensor, progress: Tensor) -> Tensor:
        resolution = SHORT_STEP * torch.finfo(self.problem.span.dtype).eps
        return size.sub(progress, alpha=resolution) < SMALLEST_STEP

    def _set_largest(self) -> None:
        span, longest = self.problem.span, self.solver.max_step_size
        whole, length = (
            self._zeros + (detach(x) if isinstance(x, Tensor) else x)
            for x in (span.whole.length, span.length)
        )
        limit = DIFFERENTIATED_STEP * whole if longest is None else longest
        self._largest = (limit / length).abs().nan_to_num(1.0).clamp(max=1)

    @torch.no_grad()
    def _first_size(self, y0: State, slope: State) -> Tensor:
        problem, scale = self.problem, self.problem.tolerance.scale(y0)

        def measure(state: State) -> Tensor:
            return self._norm(tuple(map(torch.div, detached(state), scale)))

        distance, speed = measure(y0), measure(slope) * abs(problem.span.factor)
        probe = 0.01 * distance / speed
        usable = (distance.minimum(speed) > NEGLIGIBLE) & (probe > SMALLEST_STEP)
        probe = torch.where(usable, probe.clamp(max=1), FALLBACK_PROBE)
        ahead = problem.evaluate(probe, combine(y0, [slope], [1.0], problem.size(0.0, probe)))
        bend = measure(difference(ahead, slope)) * abs(problem.span.factor) / probe
        size = (0.01 / speed.maximum(bend).clamp(min=SMALLEST_ERROR)) ** (1 / self._order)
        return torch.where(size > 0, size.minimum(100 * probe).clamp(max=1), probe)
