"""Explicit Runge-Kutta methods: their tableaus, and one step with its interpolant."""

from dataclasses import dataclass

import torch
from torch import Tensor

from solvers.methods.tableau import Tableau
from solvers.problem import Problem
from solvers.state import State, combine, detached, difference, per_sample
from solvers.times import Progress

# fmt: off
TABLEAUS = {
    "euler": Tableau(order=1, nodes=(), couplings=(), weights=(1.0,)),
    "midpoint": Tableau(
        order=2, nodes=(1 / 2,), couplings=((1 / 2,),), weights=(0.0, 1.0), dense=((1.0,),),
    ),
    # Kutta's 3/8 rule
    "rk4": Tableau(
        order=4,
        nodes=(1 / 3, 2 / 3, 1.0),
        couplings=((1 / 3,), (-1 / 3, 1.0), (1.0, -1.0, 1.0)),
        weights=(1 / 8, 3 / 8, 3 / 8, 1 / 8),
        dense=((15 / 8, 3 / 8, -3 / 8), (-3 / 2, 0.0, 1 / 2)),
    ),
    # Bogacki and Shampine's 3(2) pair
    "bosh3": Tableau(
        order=3,
        nodes=(1 / 2, 3 / 4),
        couplings=((1 / 2,), (0.0, 3 / 4)),
        weights=(2 / 9, 1 / 3, 4 / 9),
        error=(5 / 72, -1 / 12, -1 / 9, 1 / 8),
        dense=((1.0, 4 / 3, -1.0), (-2 / 3, -8 / 9, 1.0)),
    ),
    # Tsitouras's 5(4) pair
    "tsit5": Tableau(
        order=5,
        nodes=(0.161, 0.327, 0.9, 0.9800255409045097, 1.0),
        couplings=(
            (0.161,),
            (-0.008480655492356989, 0.335480655492357),
            (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
            (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
            (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
             -0.028269050394068383),
        ),
        weights=(0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742,
                 -3.290069515436081, 2.324710524099774),
        error=(-0.001780011052225777, -0.0008164344596567469, 0.007880878010261995,
               -0.1447110071732629, 0.5823571654525552, -0.45808210592918697, 1 / 66),
        dense=(
            (0.1317, 3.9302962368947516, -12.411077166933676, 37.50931341651104,
             -27.896526289197286, 1.5),
            (-0.2234, -5.941033872131505, 30.33818863028232, -88.1789048947664,
             65.09189467479366, -4.0),
            (0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
             -34.87065786149661, 2.5),
        ),
    ),
    # Dormand and Prince's 5(4) pair, with Shampine's interpolant
    "dopri5": Tableau(
        order=5,
        nodes=(1 / 5, 3 / 10, 4 / 5, 8 / 9, 1.0),
        couplings=(
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        ),
        weights=(35 / 384, 0.0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
        error=(-71 / 57600, 0.0, 71 / 16695, -71 / 1920, 17253 / 339200, -22 / 525, 1 / 40),
        dense=(
            (0.0, 131558114200 / 32700410799, -1754552775 / 470086768,
             127303824393 / 49829197408, -282668133 / 205662961, 40617522 / 29380423),
            (0.0, -68118460800 / 10900136933, 14199869525 / 1410260304,
             -318862633887 / 49829197408, 2019193451 / 616988883, -110615467 / 29380423),
            (0.0, 87487479700 / 32700410799, -10690763975 / 1880347072,
             701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423),
        ),
    ),
}
# fmt: on


@dataclass
class Step:
    """A step from progress `start` to `end`; `size` is its length times the span's factor.

    An implicit step's `unsolved` is zero for each sample whose stages were found, NaN where f was
    not finite, and otherwise an error ratio that is sure to reject the step.
    """

    tableau: Tableau
    start: Progress
    end: Progress
    size: float | Tensor
    before: State
    after: State
    stages: list[State]
    unsolved: Tensor | None = None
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
                    torch.addcmul(c, v, per_sample(fraction, v).to(v.dtype))
                    for c, v in zip(coefficient, value, strict=True)
                )
            else:
                value = combine(coefficient, [value], [1.0], fraction)
        return value

    def _fit(self) -> list[State]:
        """The interpolant's coefficients, lowest power first."""
        # The large coefficients meet only differences of stages, which keeps rounding small.
        first, *later = self.stages[: len(self.tableau.error or self.tableau.weights)]
        changes = [difference(stage, first) for stage in later]
        higher = [combine(None, changes, row, self.size) for row in self.tableau.dense]
        return [self.before, combine(None, [first], [1.0], self.size), *higher]


def take_step(
    problem: Problem,
    tableau: Tableau,
    start: Progress,
    end: Progress,
    y: State,
    slope: State | None,
    *,
    end_slope: bool,
) -> Step:
    """Step from `y`, reusing its `slope` if that is known."""
    size = problem.size(start, end)
    stages = [slope or problem.evaluate(start, y)]
    for node, couplings in zip(tableau.nodes, tableau.couplings, strict=True):
        stages.append(problem.at_node(start, end, node)(combine(y, stages, couplings, size)))
    after = combine(y, stages, tableau.weights, size)
    if end_slope:
        stages.append(stages[-1] if tableau.ends_on_last_stage else problem.evaluate(end, after))
    return Step(tableau, start, end, size, y, after, stages)
