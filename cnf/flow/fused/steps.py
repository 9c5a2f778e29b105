"""A solver's steps, taken by the kernel."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cnf.flow.fused.kernel import Bound
from solvers import Solver, Stats
from solvers.control import DIFFERENTIATED_STEP
from solvers.methods.runge_kutta import Step, Tableau
from solvers.problem import Problem
from solvers.state import SampleNorm, State
from solvers.stepping import Stepper, integrate
from solvers.times import SaveTimes, Span


def take_steps(
    kernel: Bound, state: Tensor, span: Span, solver: Solver, *, recorded: bool
) -> tuple[Tensor, list[float], list[Tensor]]:
    """Return the last state, the grid of the steps and, if `recorded`, the state before each."""
    if solver.steps is not None:
        grid = [index / solver.steps for index in range(solver.steps + 1)]
        starts = [torch.empty_like(state) for _ in range(solver.steps * recorded)]
        return kernel.steps(grid, state, starts), grid, starts
    if recorded and solver.max_step_size is None and (duration := span.longest()) > 0:
        solver = replace(solver, max_step_size=DIFFERENTIATED_STEP * duration)
    norm = SampleNorm(len(state))
    problem = Problem(lambda progress, y: (kernel.slope(progress, y[0]),), span, norm, Stats())
    stepper = _Stepper(problem, kernel=kernel, starts={} if recorded else None)
    (last,), _ = integrate(stepper, (state,), solver, SaveTimes())
    visited = stepper.starts or {}
    return last, [*visited, 1.0], list(visited.values())


@dataclass(frozen=True, kw_only=True)
class _Stepper(Stepper):
    """Leaves the control of adaptive steps to the solver layer."""

    kernel: Bound
    starts: dict[float, Tensor] | None
    """The states that steps were tried from: all ends of accepted steps, by their progress."""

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
        assert slope is not None
        if self.starts is not None:
            self.starts[start] = y[0]
        after, last, error = self.kernel.attempt(start, end, y[0], slope[0])
        return _Step(tableau, start, end, end - start, y, (after,), [(last,)], estimate=error)


@dataclass
class _Step(Step):
    estimate: Tensor = field(kw_only=True)

    def error(self) -> State:
        return (self.estimate,)
