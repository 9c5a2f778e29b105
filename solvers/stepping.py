"""The stepping loops of the built-in methods, with equal steps or adaptive ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from solvers.checkpoint import Checkpoints
from solvers.control import Controller, require_finite
from solvers.methods.runge_kutta import TABLEAUS, Step, Tableau, take_step
from solvers.options import Solver
from solvers.problem import Problem, Stats
from solvers.state import State, per_sample
from solvers.times import SaveTimes

# Lets the last step absorb the rounding in a sum of equal steps.
_STRETCH = 1 + 1e-9


@dataclass(frozen=True)
class Stepper:
    """Takes the steps of a problem, each as a checkpointed segment if there are `checkpoints`."""

    problem: Problem
    checkpoints: Checkpoints | None = None
    backward_stats: Stats | None = None

    def slope(self, progress: float, y: State) -> State:
        if self.checkpoints is None:
            return self.problem.evaluate(progress, y)

        def compute(y: State, again: bool) -> tuple[State, State]:
            slope = self._counted(again).evaluate(progress, y)
            return slope, slope

        return self.checkpoints.run(compute, y)

    def step(
        self,
        tableau: Tableau,
        start: float,
        end: float,
        y: State,
        slope: State | None,
        *,
        end_slope: bool,
    ) -> Step:
        if self.checkpoints is None:
            return take_step(self.problem, tableau, start, end, y, slope, end_slope=end_slope)
        parts = len(y)

        def compute(inputs: State, again: bool) -> tuple[Step, State]:
            problem, y, slope = self._counted(again), inputs[:parts], inputs[parts:]
            step = take_step(problem, tableau, start, end, y, slope, end_slope=end_slope)
            return step, step.after

        return self.checkpoints.run(compute, y + (slope or ()))

    def _counted(self, again: bool) -> Problem:
        """The problem, with recomputation charged to the backward pass."""
        return (
            replace(self.problem, stats=self.backward_stats or Stats()) if again else self.problem
        )


class Recorder:
    """Collects the states at the save times from steps that arrive in order."""

    def __init__(self, saves: SaveTimes) -> None:
        self._saves = saves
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
            return step.interpolate(fraction)
        # Samples that are not there yet get a stand-in, which a later step replaces.
        if self._saves.bounds[index][1] > step.end:
            fraction = torch.where(fraction > 2, 0.0, fraction)
        if index not in self._states:
            return step.interpolate(fraction)
        reached = fraction > 0
        state = step.interpolate(torch.where(reached, fraction, 0.0))
        return tuple(
            torch.where(per_sample(reached, new), new, old)
            for new, old in zip(state, self._states[index], strict=True)
        )


def integrate(
    stepper: Stepper, y0: State, solver: Solver, saves: SaveTimes
) -> tuple[State, list[State]]:
    """The final state, and the state at each save time."""
    tableau, recorder = TABLEAUS[solver.method], Recorder(saves)
    if solver.steps is None:
        y1 = _adaptive_steps(stepper, tableau, y0, solver, recorder)
    else:
        y1 = _equal_steps(stepper, tableau, y0, solver.steps, recorder)
    return y1, recorder.states()


def _equal_steps(
    stepper: Stepper, tableau: Tableau, y: State, steps: int, recorder: Recorder
) -> State:
    slope = None
    for index in range(steps):
        start, end = index / steps, (index + 1) / steps
        # With no error to estimate, only the interpolant needs the slope at the step's end.
        end_slope = bool(tableau.error) and recorder.is_due(end)
        step = stepper.step(tableau, start, end, y, slope, end_slope=end_slope)
        recorder.record(step)
        stepper.problem.stats.accepted += 1
        y, slope = step.after, step.end_slope
    return y


def _adaptive_steps(
    stepper: Stepper, tableau: Tableau, y: State, solver: Solver, recorder: Recorder
) -> State:
    problem = stepper.problem
    controller = Controller(problem, solver, tableau.order, y)
    slope = stepper.slope(0.0, y)
    progress, size = 0.0, controller.first_size(y, slope)
    largest = controller.largest_size(y, slope)
    while progress < 1:
        size = min(size, largest)
        controller.begin_attempt(progress, size)
        end = 1.0 if progress + size * _STRETCH >= 1 else progress + size
        step = stepper.step(tableau, progress, end, y, slope, end_slope=True)
        ratio = controller.error_ratio(step.error(), y, step.after)
        # f may meet its first tensor that needs a gradient part of the way through the span.
        largest = min(largest, controller.largest_size(step.after))
        fits = size <= largest
        size = controller.next_size(end - progress, ratio)
        if ratio <= 1 and fits:
            recorder.record(step)
            problem.stats.accepted += 1
            progress, y, slope = end, step.after, step.stages[-1]
        else:
            problem.stats.rejected += 1
    # A state that has overflowed has an infinite tolerance, so its steps are all accepted.
    require_finite(problem, 1.0, y)
    return y
