"""The stepping loop in which each sample has its own time, steps and end.

`f` always gets the whole batch. A sample that has ended takes steps of length zero, so it keeps
its state, and its graph holds nothing that is not finite.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from solvers import failures, sample_control
from solvers.errors import NonFiniteError, SolverError
from solvers.events import Event, find_crossing
from solvers.methods.runge_kutta import Step
from solvers.probes import JumpWatch
from solvers.sample_control import AdaptiveControl, FixedControl, SampleControl
from solvers.settings import Stepping
from solvers.state import State, detached, is_recorded, select, true_indices
from solvers.stepper import Ending, Outcome, Stepper, Stops
from solvers.times import SaveTimes, widest_dtype
from solvers.trusted import detach

_NAN_EVENT = -1
# The event is also looked for inside each step, where an interpolant makes that cheap.
_LOOKS = (0.25, 0.5, 0.75, 1.0)
# The ratio of one early look to the last, while a sample is within rounding of zero.
_FURTHER = 32


def integrate(
    stepper: Stepper, y0: State, solver: Stepping, saves: SaveTimes, stops: Stops
) -> Outcome:
    """The state at which each sample ended, its saved states, and how it ended."""
    return _Run(stepper, y0, solver, saves, stops).finish()


class _Run:
    """The state of the loop. Progress, masks and counts have shape (batch, 1)."""

    def __init__(
        self, stepper: Stepper, y0: State, solver: Stepping, saves: SaveTimes, stops: Stops
    ) -> None:
        self.stepper, self.problem, self.solver = stepper, stepper.problem, solver
        assert solver.scheme.tableau is not None
        self.tableau, device = solver.scheme.tableau, y0[0].device
        self.progress = zeros = torch.zeros(
            len(y0[0]), 1, dtype=widest_dtype(device), device=device
        )
        self.failure, self.accepted, self.attempts = (zeros.long() for _ in range(3))
        self.active = zeros == 0 if stops.ended is None else ~stops.ended
        self.control: SampleControl = (
            AdaptiveControl(self.problem, solver, zeros, limited=stops.event is not None)
            if solver.adaptive
            else FixedControl(self.problem, solver, zeros)
        )
        self.recorder, self.watch = _Recorder(saves, zeros), JumpWatch(self.problem.norm)
        self.search = None if stops.event is None else _Search(stops.event, stepper, zeros)
        self.y0, self.slope = self._finite_start(y0)
        self.y = self.y0

    def finish(self) -> Outcome:
        self._step_to_the_end()
        stopped = self.progress < 0
        if self.search is not None and (stopped := self.search.end > 0).any():
            self._land(self.search, stopped)
        failed, errors = self.failure != 0, self._errors()
        if errors and not self.solver.per_sample:
            raise errors[0]
        self._count()
        self.watch.report()
        y = select(failed, self.y0, self.y) if errors else self.y
        ending = Ending(self.progress, stopped & ~failed, failed, errors)
        return Outcome(y, self.recorder.states(y, failed), ending)

    def _finite_start(self, y0: State) -> tuple[State, State]:
        """The first state and slope. A sample in which either is NaN fails, and takes another's."""
        slope = self.stepper.slope(self.progress, y0)
        bad = self.problem.norm.zero_if_finite(y0 + slope).isnan()[:, None]
        if not bad.any():
            return y0, slope
        self.failure = self.failure.masked_fill(bad & self.active, sample_control.NON_FINITE)
        self.active = self.active & ~bad
        healthy = int(bad[:, 0].int().argmin())
        y0 = select(bad, tuple(detach(part)[healthy].expand_as(part) for part in y0), y0)
        return y0, self.stepper.slope(self.progress, y0)

    def _step(self, end: Tensor, moving: Tensor) -> Step:
        end, adaptive = torch.where(moving, end, self.progress), self.solver.adaptive
        return self.stepper.step(
            self.tableau, self.progress, end, self.y, self.slope, end_slope=True, retry=adaptive
        )

    def _step_to_the_end(self) -> None:
        """Step until every sample has ended, or without `per_sample` until one has failed."""
        # A compiled attempt can read nothing on the host, as an event and a recorded graph do.
        compiler = None if self.search or torch.is_grad_enabled() else self.stepper.compiler
        going = self.active.any() and (self.solver.per_sample or not self.failure.any())
        count = 0
        while going:
            before = self.progress
            # The first attempt sets up the control.
            outcome = compiler.run(_Run._attempt, self) if compiler and count else self._attempt()
            if outcome is None:
                continue
            (step, taken, ratio, doubtful), count = outcome, count + 1
            if step is not None:
                self.recorder.record(self.stepper, step, taken, self.progress)
            if count >= self.solver.max_steps or doubtful.any():
                failure = self.control.failures(before, ratio, count)
                self.failure = torch.where(self.active, failure, self.failure)
                self.active = self.active & (failure == 0)
                going = self.solver.per_sample or not self.failure.any()
            going = going and self.active.any()

    def _attempt(self) -> tuple[Step | None, Tensor, Tensor, Tensor] | None:
        """Try a step. Gives it if states are saved, who took it, its errors and who may fail."""
        end = self.control.propose(self.progress, self.y, self.slope)
        step = self._step(end, self.active)
        if self.control.outdated(step):
            return None
        ratio = self.control.error_ratio(step)
        taken, recorded = self.active & (ratio <= 1), is_recorded(step.after)
        if recorded and step.unsolved is None and (self.active & ~ratio.isfinite()).any():
            # Zero times NaN is NaN, which would reach the gradient of the weights that all share.
            step = self._step(end, self.active & ratio.isfinite())
        doubtful = self.control.learn(self.progress, end, ratio)
        self.attempts = self.attempts + self.active
        self.accepted = self.accepted + taken
        if self.search is not None:  # A sample that crosses stays behind, for `_land`.
            crossed = self.search.look(step, taken)
            taken, self.active = taken & ~crossed, self.active & ~crossed
        if self.solver.adaptive and (recorded or self.stepper.differentiated):
            self.watch.alert()
            self.watch.accept((end - self.progress)[:, 0], self.slope, step.stages[-1], taken[:, 0])
        self._advance(taken, end, step.after)
        self.slope = select(taken, step.stages[-1], self.slope)
        self.active = self.active & (self.progress < 1)
        return step if self.recorder.count else None, taken, ratio, doubtful & self.active

    def _advance(self, moving: Tensor, end: Tensor, y: State) -> None:
        self.progress, self.y = torch.where(moving, end, self.progress), select(moving, y, self.y)

    def _land(self, search: "_Search", stopped: Tensor) -> None:
        """Take again the step in which each sample crossed, all at once, as far as the crossing."""
        step = self._step(search.end, stopped)
        fraction, y, broken = search.locate(step)
        if is_recorded(step.after):
            pairs = zip(y, self.stepper.state_at(step, fraction), strict=True)
            y = tuple(value + (graph - detach(graph)) for value, graph in pairs)
        self._advance(stopped, torch.lerp(step.start, step.end, fraction), y)
        self.recorder.record(self.stepper, step, stopped, self.progress)
        self.failure = self.failure.masked_fill(stopped & broken, _NAN_EVENT)

    def _errors(self) -> tuple[SolverError, ...]:
        problem, errors = self.problem, []
        for kind in map(int, self.failure[self.failure != 0].unique()):
            samples = true_indices(self.failure[:, 0] == kind)
            at = float(self.progress[samples[0]])
            if kind == _NAN_EVENT:
                remedy = "define it wherever the solution goes"
                time = problem.span.time_of(samples[0], at)
                error: SolverError = NonFiniteError("The event is NaN", remedy, time, samples)
            elif kind == sample_control.TOO_MANY_STEPS:
                error = failures.too_many_steps(problem, self.solver, at, samples)
            elif kind == sample_control.UNDERFLOW:
                error = failures.underflow(problem, at, samples)
            elif kind == sample_control.UNSOLVED:
                error = failures.unsolved(problem, at, samples)
            else:
                error = failures.non_finite(problem, at, samples)
            errors.append(error)
        return tuple(errors)

    def _count(self) -> None:
        stats = self.problem.stats
        accepted, rejected = self.accepted[:, 0], (self.attempts - self.accepted)[:, 0]
        if stats.accepted_by_sample is not None and stats.rejected_by_sample is not None:
            accepted += stats.accepted_by_sample
            rejected += stats.rejected_by_sample
        stats.accepted_by_sample, stats.rejected_by_sample = accepted, rejected
        if len(accepted):
            stats.accepted, stats.rejected = int(accepted.max()), int(rejected.max())


class _Search:
    """The search for an event. It keeps the step in which each sample crossed, and a bracket."""

    def __init__(self, event: Event, stepper: Stepper, zeros: Tensor) -> None:
        self._event, self._stepper = event, replace(stepper, checkpoints=None)
        self.end = self._low = self._high = zeros
        # With jumps, a sample's share of a piece may be empty, and tells nothing of its side.
        self._moves = zeros + stepper.problem.span.length != 0

    @torch.no_grad()
    def look(self, step: Step, taken: Tensor) -> Tensor:
        """Which of the samples that have taken this step cross zero within it."""
        if not (taken := taken & self._moves).any():
            return taken
        step = replace(step)  # The interpolant that it fits here has no graph.
        low, looking = self._find_sides(step, taken), taken
        for fraction in _LOOKS if step.tableau.interpolates else _LOOKS[-1:]:
            crossed = self._event.has_crossed(self._value(step, fraction)[0], looking)
            self._low = torch.where(crossed, low, self._low)
            self._high = self._high.masked_fill(crossed, fraction)
            low, looking = low.new_full((), fraction), looking & ~crossed
        self.end = torch.where(taken & ~looking, step.end, self.end)
        return taken & ~looking

    @torch.no_grad()
    def locate(self, step: Step) -> tuple[Tensor, State, Tensor]:
        step, side = replace(step), self._event.side

        def height(fraction: Tensor) -> tuple[Tensor, State]:
            value, y = self._value(step, fraction)
            return value * side, detached(y)

        return find_crossing(height, self._low, self._high)

    def _find_sides(self, step: Step, taken: Tensor) -> Tensor:
        """Read each sample's side in its first step, and return the fraction at which that was.

        That is as soon as it is clear of zero. A solve that resumes from an event starts at zero,
        give or take a rounding of its time or its state, and is not to stop there again.
        """
        event, span = self._event, self._stepper.problem.span
        if not (first := taken & ~event.begun).any():
            return torch.zeros_like(self._low)
        event.begin(span.time(step.start), step.before, first)
        offset = span.tensor(span.start) / (span.length * (step.end - step.start))
        rounding = 16 * torch.finfo(span.dtype).eps * (1 + offset.abs().nan_to_num(math.inf))
        fraction = torch.where(first, rounding.clamp(max=1e-3), 0.0)
        while first.any():
            event.take_sides(self._value(step, fraction)[0], first)
            first = first & (event.side == 0) & (_FURTHER * fraction < _LOOKS[0])
            fraction = torch.where(first, _FURTHER * fraction, fraction)
        return fraction

    def _value(self, step: Step, fraction: float | Tensor) -> tuple[Tensor, State]:
        y, span = self._stepper.state_at(step, fraction), self._stepper.problem.span
        return self._event(span.time(torch.lerp(step.start, step.end, fraction)), y), y


class _Recorder:
    """Collects the saved states, which each sample comes to in its own steps and its own order."""

    def __init__(self, saves: SaveTimes, zeros: Tensor) -> None:
        self.count = len(saves.progress)
        columns = [zeros + progress for progress in (*saves.progress, math.inf)]
        self._progress, self._order = torch.cat(columns, dim=1).nan_to_num(2.0).sort(dim=1)
        self._next = zeros.long()
        self._places: list[Tensor] = []
        self._states: list[State] = []

    def record(self, stepper: Stepper, step: Step, moving: Tensor, end: Tensor) -> None:
        while self.count:
            at = self._progress.gather(1, self._next)
            due = moving & (self._next < self.count) & (at.clamp(max=1) <= end)
            if not len(rows := due[:, 0].nonzero()[:, 0]):
                return
            fraction = torch.where(due, at - step.start, 0) / torch.where(
                due, step.end - step.start, 1
            )
            self._states.append(tuple(part[rows] for part in stepper.state_at(step, fraction)))
            self._places.append(self._order.gather(1, self._next)[rows, 0] * len(due) + rows)
            self._next = self._next + due

    def states(self, last: State, failed: Tensor) -> list[State]:
        """The saved states. The `last` stands for those that a sample did not come to."""
        if not self._places:
            return [last] * self.count
        places, columns = torch.cat(self._places), []
        kept = ~failed[places % len(failed), 0]
        for part, found in zip(last, zip(*self._states, strict=True), strict=True):
            table = torch.cat([part] * self.count)
            table = table.index_copy(0, places[kept], torch.cat(found)[kept])
            columns.append(table.unflatten(0, (self.count, len(part))).unbind())
        return list(zip(*columns, strict=True))
