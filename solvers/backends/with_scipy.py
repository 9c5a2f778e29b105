"""SciPy's methods, stepped one by one in float64 on the host. No gradient passes through them."""

import bisect
import math
from typing import Any, NoReturn

import numpy as np
import scipy.integrate
import torch

from solvers.control import Controller
from solvers.failures import require_finite, too_many_steps, underflow
from solvers.probes import JumpWatch
from solvers.problem import Problem
from solvers.settings import Stepping, numbers_in
from solvers.state import State, detached, flatten, true_indices, unflatten
from solvers.stepper import Outcome, Stepper
from solvers.times import SaveTimes, clipped
from solvers.trusted import detach

_IMPLICIT = ("Radau", "BDF", "LSODA")
_SMALLEST_RTOL = 100 * np.finfo(float).eps


class Trajectory:
    """The interpolants of all the steps of a solve."""

    def __init__(self, like: State) -> None:
        self.like = like
        self.ends: list[float] = []
        self.pieces: list[Any] = []

    def at(self, progress: float) -> State:
        index = min(bisect.bisect_left(self.ends, progress), len(self.ends) - 1)
        return _to_state(self.pieces[index](progress), self.like)


def integrate(
    stepper: Stepper,
    y0: State,
    solver: Stepping,
    saves: SaveTimes,
    trajectory: Trajectory | None = None,
) -> Outcome:
    """The final state, and the state at each save time. Fills `trajectory`, if there is one."""
    wanted = saves.shared_progress(str(solver.method))
    waiting = sorted(range(len(wanted)), key=lambda index: -wanted[index])
    saved: dict[int, State] = {}
    run = _Run(stepper.problem, detached(y0), solver)
    watch = JumpWatch(stepper.problem.norm)
    while run.ode.status == "running":
        start, slope = run.ode.t, run.latest
        run.step()
        if stepper.differentiated:
            watch.alert()
            watch.accept(run.ode.t - start, slope, run.latest)
        if trajectory is not None:
            trajectory.ends.append(run.ode.t)
            trajectory.pieces.append(run.ode.dense_output())
        if waiting and wanted[waiting[-1]] <= run.ode.t:
            interpolant = run.ode.dense_output()
            while waiting and wanted[waiting[-1]] <= run.ode.t:
                index = waiting.pop()
                saved[index] = _to_state(interpolant(wanted[index]), y0)
    watch.report()
    return Outcome(_to_state(run.ode.y, y0), [saved[index] for index in range(len(wanted))])


class _Run:
    """One of SciPy's steppers, with our statistics and errors."""

    def __init__(self, problem: Problem, y0: State, solver: Stepping) -> None:
        self.problem, self.like, self.solver = problem, y0, solver
        self.steps = 0
        self.non_finite: State = ()
        method = solver.scheme
        largest = Controller(problem, solver, method.order, y0).largest_size()
        self.latest = problem.evaluate(0.0, y0)  # After a step, this is the slope at its end.
        require_finite(problem, 0.0, y0, self.latest)
        # SciPy's implicit methods take only one rtol.
        self.rtol, self.atol = min(numbers_in(solver.rtol)), solver.atol
        if isinstance(solver.atol, dict | tuple):
            self.atol = _to_array(problem.tolerance.spread(y0)[1])

        # SciPy averages the error over everything. This bounds the mean of any one sample.
        sample_size = sum(part.numel() for part in y0[problem.norm.groups[0]])
        sample_size //= problem.norm.batch or 1
        dilution = math.sqrt(sum(part.numel() for part in y0) / max(sample_size, 1))
        options = {
            "rtol": max(self.rtol / dilution, _SMALLEST_RTOL),
            "atol": self.atol / dilution,
            "max_step": largest,
        }
        coarse = method.name in _IMPLICIT and y0[0].dtype != torch.float64
        jacobian = {"jac": self.jacobian} if coarse else {}
        stepper = getattr(scipy.integrate, method.name)
        self.ode = stepper(self.slope, 0.0, _to_array(y0), 1.0, **options, **jacobian)

    def slope(self, progress: float, y: np.ndarray) -> np.ndarray:
        slope = self.problem.evaluate(clipped(float(progress)), _to_state(y, self.like))
        self.latest, values = slope, _to_array(slope)
        if not np.isfinite(values).all():
            self.non_finite = slope
        return values * self.problem.span.factor

    def jacobian(self, progress: float, y: np.ndarray) -> np.ndarray:
        """The Jacobian by differences wide enough for the state's dtype, where SciPy's vanish."""
        width = math.sqrt(torch.finfo(self.like[0].dtype).eps)
        shifts = width * np.maximum(np.abs(y), self.atol)
        centre = self.slope(progress, y)
        columns = [self.slope(progress, y + shift) - centre for shift in np.diag(shifts)]
        return np.stack(columns, axis=1) / shifts

    def step(self) -> None:
        ode, stats = self.ode, self.problem.stats
        start, y, evaluations = ode.t, ode.y.copy(), ode.nfev
        if self.steps == self.solver.max_steps:
            raise too_many_steps(self.problem, self.solver, start, self._fastest(start, y))
        self.non_finite = ()
        try:
            with np.errstate(all="ignore"):
                report = ode.step()
        except ValueError:
            if self.non_finite:  # the implicit methods refuse to factorise such a Jacobian
                self._fail(start, y)
            raise
        if ode.status == "failed" or ode.t == start:
            self._fail(start, y, report)
        if not np.isfinite(ode.y).all():
            require_finite(self.problem, start, _to_state(ode.y, self.like))
        self.steps += 1
        stats.accepted += 1
        if hasattr(ode, "n_stages"):  # only the explicit methods let rejections be inferred
            stats.rejected += (ode.nfev - evaluations) // ode.n_stages - 1

    def _fail(self, progress: float, y: np.ndarray, report: str | None = None) -> NoReturn:
        if self.non_finite:
            require_finite(self.problem, progress, self.non_finite)
        said = f"SciPy says: {report.rstrip('.')}" if report else ""
        raise underflow(self.problem, progress, self._fastest(progress, y), said)

    def _fastest(self, progress: float, y: np.ndarray) -> list[int]:
        """The samples that change fastest, since SciPy does not say whose error was largest."""
        rates = self.slope(progress, y) / (self.atol + self.rtol * np.abs(y))
        sizes = self.problem.norm(unflatten(torch.from_numpy(rates), self.like))
        return true_indices(sizes >= 0.5 * sizes.max())


def _to_array(state: State) -> np.ndarray:
    return detach(flatten(state)).cpu().double().numpy()


def _to_state(values: np.ndarray, like: State) -> State:
    return unflatten(torch.tensor(values, dtype=like[0].dtype, device=like[0].device), like)
