"""One explicit Runge-Kutta step, with its error estimate and its interpolant."""

from dataclasses import dataclass

import torch
from torch import Tensor

from solvers.problem import Problem
from solvers.state import State, combine, detached, per_sample
from solvers.tableaus import Tableau


@dataclass
class Step:
    """A step from progress `start` to `end`; `size` is its length times the span's factor."""

    tableau: Tableau
    start: float
    end: float
    size: float
    before: State
    after: State
    stages: list[State]
    _polynomial: list[State] | None = None

    @property
    def end_slope(self) -> State | None:
        """The slope at the step's end, if it was evaluated."""
        return self.stages[-1] if len(self.stages) > len(self.tableau.weights) else None

    def error(self) -> State:
        stages = [detached(stage) for stage in self.stages]
        return combine(None, stages, self.tableau.error, self.size)

    def interpolate(self, fraction: float | Tensor) -> State:
        """The state at a fraction of the step, which may be shared or one for each sample."""
        if not isinstance(fraction, Tensor) and fraction in (0, 1):
            return self.after if fraction else self.before
        self._polynomial = self._polynomial or self._fit()
        value, *lower = reversed(self._polynomial)
        for coefficient in lower:
            if isinstance(fraction, Tensor):
                value = tuple(
                    torch.addcmul(c, v, per_sample(fraction, v))
                    for c, v in zip(coefficient, value, strict=True)
                )
            else:
                value = combine(coefficient, [value], [1.0], fraction)
        return value

    def _fit(self) -> list[State]:
        """The interpolant's coefficients, lowest power first."""
        # The large coefficients meet only differences of stages, which keeps rounding small.
        first, *later = self.stages
        changes = [tuple(map(torch.sub, stage, first)) for stage in later]
        higher = [combine(None, changes, row, self.size) for row in self.tableau.dense]
        return [self.before, combine(None, [first], [1.0], self.size), *higher]


def take_step(
    problem: Problem,
    tableau: Tableau,
    start: float,
    end: float,
    y: State,
    slope: State | None,
    *,
    end_slope: bool,
) -> Step:
    """Step from `y`, reusing its `slope` if that is known."""
    size = (end - start) * problem.span.factor
    stages = [slope or problem.evaluate(start, y)]
    for node, couplings in zip(tableau.nodes, tableau.couplings, strict=True):
        progress = end if node == 1 else start + node * (end - start)
        stages.append(problem.evaluate(progress, combine(y, stages, couplings, size)))
    after = combine(y, stages, tableau.weights, size)
    if end_slope:
        stages.append(problem.evaluate(end, after))
    return Step(tableau, start, end, size, y, after, stages)
