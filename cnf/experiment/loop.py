"""The training loop, for any objective."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, Protocol

from cnf.experiment import processes
from cnf.experiment.budget import Budget
from cnf.experiment.checkpoints import State
from cnf.experiment.descent import BadBatchError, Descent
from cnf.experiment.progress import Report
from cnf.experiment.schedule import Schedule
from cnf.experiment.train_config import TrainConfig
from cnf.experiment.validation import Validator, Verdict

Status = Literal["finished", "interrupted", "diverged"]
Row = dict[str, float | None]

TOLERABLE_SOLVER_GAP = 0.03
_RUNAWAY_GAP = 0.25
_MOST_AUTOMATIC_STEPS = 32
_MOST_SKIPS_IN_A_ROW = 20


class Keeper(Protocol):
    def __call__(self, trainer: "Trainer", *, now: bool) -> None:
        """Save a trainer that is between two steps, if that is due or asked for `now`."""


class Trainer:
    """Runs a descent within a budget, and leaves the best validated weights in its flow.

    Every process of a team runs one. They decide alike, since they decide on the same numbers.
    """

    _PLAIN_STATE = (
        *("step", "skipped_steps", "finished", "log", "diagnosis"),
        *("_skips_in_a_row", "_recent_losses", "_learning_rate"),
    )

    def __init__(
        self,
        descent: Descent,
        validator: Validator,
        budget: Budget,
        config: TrainConfig,
        *,
        add_solver_steps: bool,
        stalls_count_from: float = 0.0,
    ) -> None:
        self.flow, self.objective, self.team = descent.flow, descent.objective, descent.team
        self.descent, self.validator, self.budget = descent, validator, budget
        self._config, self._stalls_count_from = config, stalls_count_from
        self._add_solver_steps = add_solver_steps
        self.schedule = Schedule(warming_up=self.objective.warm_up > 0)
        self.step = self.skipped_steps = self._skips_in_a_row = 0
        self.finished, self.diagnosis = False, ""
        self.log: list[Row] = []
        self._recent_losses: list[float] = []
        self._learning_rate: float | None = None

    @property
    def stalled(self) -> bool:
        return self.schedule.last_step is not None

    def fit(self, report: Report, keep: Keeper, must_stop: Callable[[], bool]) -> Status:
        status: Status
        try:
            status = "finished" if self.finished else self._descend(report, keep, must_stop)
            if status == "interrupted":
                keep(self, now=True)  # before a validation that a run left alone would not make
        except KeyboardInterrupt:
            if self.team.size > 1:
                raise  # The others are in the middle of an exchange.
            status = "interrupted"  # within a step, so the last checkpoint has to do
        try:
            if self.step > self.schedule.validated_step:
                self._validate()
            if status == "finished" and not self.finished:
                self.finished = True
                keep(self, now=True)
        except KeyboardInterrupt:
            status = "interrupted"
        self.validator.restore_best()
        return status

    def judge(self, *, gap: bool) -> Verdict:
        return processes.from_leader(self.team, lambda: self.validator.judge(gap=gap))

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in self._PLAIN_STATE} | {
            "descent": self.descent.state_dict(),
            "validator": self.validator.state_dict(),
            "budget": self.budget.state_dict(),
            "schedule": dataclasses.asdict(self.schedule),
            "solver_steps": self.flow.solver.steps,
            "limits": self._limits(),
        }

    def load_state_dict(self, state: State) -> None:
        for name in self._PLAIN_STATE:
            setattr(self, name, state[name])
        self.descent.load_state_dict(state["descent"])
        self.validator.load_state_dict(state["validator"])
        self.budget.load_state_dict(state["budget"])
        self.schedule = Schedule(**state["schedule"])
        self.flow.solver = dataclasses.replace(self.flow.solver, steps=state["solver_steps"])
        if state["limits"] != self._limits():
            self.finished = False
            self.schedule.forgive_stalls()

    def _limits(self) -> list[float | None]:
        return [self.budget.steps, self.budget.seconds, self._config.patience]

    def _descend(self, report: Report, keep: Keeper, must_stop: Callable[[], bool]) -> Status:
        report(self.schedule.progress, "compiling" if self.flow.compiled else "")
        if not self.log:
            self._validate()
        schedule, device = self.schedule, self.descent.weights[0].device
        while True:
            spent = self.budget.spent(self.step)
            spent, stop = processes.agree(self.team, spent, must_stop(), device)
            if spent >= 1 or self.step == schedule.last_step:
                return "diverged" if self.skipped_steps == self.step else "finished"
            if stop:
                return "interrupted"
            schedule.advance(self.step, spent)
            if schedule.warming_up and spent >= self.objective.warm_up:
                self._end_warm_up(spent)
            elif schedule.validation_is_due(self.step, spent, self._config.validate_every):
                schedule.validated_share = spent
                self._watch_for_stall(self._validate())
            else:
                self._take_step(spent)
                if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                    return "diverged"
                if not self._skips_in_a_row:
                    keep(self, now=False)
                report(spent, f"step {self.step:,}, validation loss {self.validator.best_loss:.4f}")

    def _take_step(self, spent: float) -> None:
        config = self._config
        rate = config.learning_rate * self.schedule.rate_factor(self.step, spent, config.hold)
        try:
            loss = self.descent.step(rate, self.schedule.objective_progress(self.step))
        except BadBatchError as fault:
            self.skipped_steps += 1
            self._skips_in_a_row += 1
            self.diagnosis = f"{fault} on {self._skips_in_a_row} batches in a row"
        else:
            self._recent_losses.append(loss)
            self._skips_in_a_row, self._learning_rate = 0, rate
            self.validator.follow(self.step + 1)
        self.step += 1

    def _validate(self) -> Verdict:
        began = self.budget.elapsed
        # Unlike machines round the optimiser's step differently, and would drift apart.
        processes.copy_from_leader(self.team, self.descent.weights)
        verdict = self.judge(gap=self.objective.solves and not self.schedule.warming_up)
        self.validator.keep_if_best(self.step, verdict)
        self._reserve_time(began)
        losses = self._recent_losses
        self.log.append(
            {
                "step": self.step,
                "seconds": round(self.budget.elapsed, 3),
                "learning_rate": self._learning_rate,
                "training_loss": sum(losses) / len(losses) if losses else None,
                "validation_loss": verdict.loss,
                "solver_gap": verdict.solver_gap,
                "solver_steps": self.flow.solver.steps,
                "skipped_steps": self.skipped_steps,
            }
        )
        self._recent_losses, self.schedule.validated_step = [], self.step
        self._follow_drift(verdict)
        return verdict

    def _reserve_time(self, began: float) -> None:
        """Keep back enough for a last step, and a validation like the one that `began` then."""
        validation = self.budget.elapsed - began
        if self.log:
            steps = self.step - self.schedule.validated_step
            a_step = (began - (self.log[-1]["seconds"] or 0.0)) / steps
            self.budget.reserve = 1.5 * (validation + a_step)
        elif not self.flow.compiled:  # or else it may have had to build a kernel
            self.budget.reserve = 1.5 * validation

    def _follow_drift(self, verdict: Verdict) -> None:
        """On too coarse a grid, a flow learns the solver's error instead of the data.

        Once that has taken hold, it outruns any added steps, so training also goes back to the
        best weights and goes on more gently.
        """
        gap = (verdict.solver_gap or 0.0) / self.objective.loss_scale(verdict.loss)
        if not (self._add_solver_steps and gap > TOLERABLE_SOLVER_GAP):
            return
        runaway = gap > _RUNAWAY_GAP and self.validator.best_step < self.step
        self._refine_solver(1.5 if runaway else 1.25)
        if runaway:
            self.validator.restore_best()
            self.descent.forget()
            self.schedule.caution /= 2

    def _refine_solver(self, factor: float) -> bool:
        steps = self.flow.solver.steps or _MOST_AUTOMATIC_STEPS
        if steps >= _MOST_AUTOMATIC_STEPS:
            return False
        finer = min(math.ceil(steps * factor), _MOST_AUTOMATIC_STEPS)
        self.flow.solver = dataclasses.replace(self.flow.solver, steps=finer)
        return True

    def _end_warm_up(self, spent: float) -> None:
        """Go on from the best weights, with as many solver steps as they turn out to need."""
        if self.step > self.schedule.validated_step:
            self._validate()
        self.validator.restore_best()
        self.descent.forget()
        self.schedule.end_warm_up(self.step, spent)
        self.schedule.validated_share, loss = spent, self.validator.best_loss
        while self._add_solver_steps and self.objective.solves:
            gap = processes.from_leader(self.team, lambda: self.validator.solver_gap(loss)) or 0.0
            if gap <= TOLERABLE_SOLVER_GAP * self.objective.loss_scale(loss):
                break
            if not self._refine_solver(1.25):
                break

    def _watch_for_stall(self, verdict: Verdict) -> None:
        """A stall may be overfitting or the rate's noise; annealing the best weights suits both."""
        schedule, patience = self.schedule, self._config.patience
        if schedule.warming_up or self.stalled or schedule.progress < self._stalls_count_from:
            return
        schedule.count_stall(verdict.loss, self.objective.loss_scale(verdict.loss))
        if patience is not None and schedule.stalls >= patience:
            self.validator.restore_best()
            schedule.begin_anneal(self.step, self.validator.best_step)
