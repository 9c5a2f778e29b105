"""The stepping loops of our own methods for steps that the batch shares, fixed or adaptive."""

from itertools import pairwise

import torch
from torch import Tensor

from solvers.control import STRETCH, Controller, scaled_errors
from solvers.failures import require_finite, require_values, unsolved
from solvers.methods.runge_kutta import Step
from solvers.methods.tableau import Tableau
from solvers.probes import JumpWatch
from solvers.settings import Grid, Stepping
from solvers.state import State, is_recorded, select, true_indices
from solvers.stepper import Outcome, Stepper
from solvers.times import SaveTimes, Span


class Recorder:
    """Collects the states at the save times from steps that arrive in order."""

    def __init__(self, stepper: Stepper, saves: SaveTimes) -> None:
        self._stepper, self._saves = stepper, saves
        self._states: dict[int, State] = {}
        self._waiting = sorted(range(len(saves.bounds)), key=lambda i: -saves.bounds[i][0])

    def is_due(self, end: float) -> bool:
        """Whether a step that ends at this progress may hold a save time."""
        return bool(self._waiting) and self._saves.bounds[self._waiting[-1]][0] <= end

    def record(self, step: Step) -> None:
        unfinished = []
        while self.is_due(step.end):
            index = self._waiting.pop()
            self._states[index] = self._interpolate(index, step)
            if self._saves.bounds[index][1] > step.end:
                unfinished.append(index)
        self._waiting += reversed(unfinished)

    def states(self) -> list[State]:
        return [self._states[index] for index in range(len(self._states))]

    def _interpolate(self, index: int, step: Step) -> State:
        progress = self._saves.progress[index]
        fraction = (progress - step.start) / (step.end - step.start)
        if not isinstance(fraction, Tensor):
            return self._stepper.state_at(step, fraction)
        # Samples that are not there yet get a stand-in, which a later step replaces.
        if self._saves.bounds[index][1] > step.end:
            fraction = torch.where(fraction > 2, 0.0, fraction)
        if index not in self._states:
            return self._stepper.state_at(step, fraction)
        reached = fraction > 0
        state = self._stepper.state_at(step, torch.where(reached, fraction, 0.0))
        return select(reached, state, self._states[index])


def integrate(stepper: Stepper, y0: State, solver: Stepping, saves: SaveTimes) -> Outcome:
    """The final state, and the state at each save time."""
    tableau, recorder = solver.scheme.tableau, Recorder(stepper, saves)
    assert tableau is not None
    if solver.adaptive:
        y1 = _adaptive_steps(stepper, tableau, y0, solver, recorder)
    else:
        y1 = _fixed_steps(stepper, tableau, y0, _grid(solver, stepper.problem.span), recorder)
    return Outcome(y1, recorder.states())


def _grid(solver: Stepping, span: Span) -> list[float]:
    """The progress at the ends of all the fixed steps."""
    if solver.steps is not None:
        return [index / solver.steps for index in range(solver.steps + 1)]
    assert isinstance(solver.control, Grid)
    if isinstance(span.length, Tensor):
        require_values(span.length, "A grid reads t0 and t1", "give them as numbers")
    start, end = span.time_of(0, 0.0), span.time_of(0, 1.0)
    within = [t for t in solver.control.times if min(start, end) < t < max(start, end)]
    return sorted({0.0, 1.0, *((t - start) / (end - start) for t in within)})


def _fixed_steps(
    stepper: Stepper, tableau: Tableau, y: State, grid: list[float], recorder: Recorder
) -> State:
    slope = None
    for start, end in pairwise(grid):
        # With no error to estimate, only the interpolant needs the slope at the step's end.
        interpolated = bool(tableau.error and tableau.dense) and recorder.is_due(end)
        end_slope = interpolated or tableau.ends_on_last_stage
        step = stepper.step(tableau, start, end, y, slope, end_slope=end_slope)
        if step.unsolved is not None:
            _require_solved(stepper, step)
        recorder.record(step)
        stepper.problem.stats.accepted += 1
        y, slope = step.after, step.end_slope
    return y


def _require_solved(stepper: Stepper, step: Step) -> None:
    """Raise unless an implicit step was found for each sample, apart from those that were NaN."""
    assert step.unsolved is not None
    problem = stepper.problem
    if failed := true_indices(step.unsolved[:, 0] != 0):
        poisoned = problem.norm.non_finite(step.after)
        if samples := sorted(set(failed) - set(poisoned)):
            raise unsolved(problem, step.start, samples)


def _adaptive_steps(
    stepper: Stepper, tableau: Tableau, y: State, solver: Stepping, recorder: Recorder
) -> State:
    problem = stepper.problem
    controller, watch = Controller(problem, solver, tableau.order, y), JumpWatch(problem.norm)
    slope = stepper.slope(0.0, y)
    progress, size = 0.0, controller.first_size(y, slope)
    largest = controller.largest_size(y, slope)
    while progress < 1:
        size = min(size, largest)
        controller.begin_attempt(progress, size)
        end = 1.0 if progress + size * STRETCH >= 1 else progress + size
        step = stepper.step(tableau, progress, end, y, slope, end_slope=True, retry=True)
        ratio = controller.worst_ratio(scaled_errors(step, problem.tolerance.scale(y, step.after)))
        # f may meet its first tensor that needs a gradient part of the way through the span.
        largest = min(largest, controller.largest_size(step.after))
        fits = size <= largest
        size = controller.next_size(end - progress, ratio)
        if ratio <= 1 and fits:
            recorder.record(step)
            problem.stats.accepted += 1
            watch.accept(end - progress, slope, step.stages[-1])
            progress, y, slope = end, step.after, step.stages[-1]
        else:
            problem.stats.rejected += 1
            if stepper.differentiated or is_recorded(step.after):
                watch.alert()
    # A state that has overflowed has an infinite tolerance, so its steps are all accepted.
    require_finite(problem, 1.0, y)
    watch.report()
    return y
