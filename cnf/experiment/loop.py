"""The training loop, for any objective."""

import dataclasses
import math
from typing import Literal

import torch

from cnf.errors import InputError
from cnf.experiment.budget import Budget, learning_rate_factor
from cnf.experiment.progress import Report
from cnf.experiment.validation import Validator
from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from solvers import AdjointError, Solver, SolverError

Status = Literal["finished", "interrupted", "diverged"]

TOLERABLE_SOLVER_GAP = 0.03
_RUNAWAY_GAP = 0.25
_MOST_AUTOMATIC_STEPS = 32
_MOST_SKIPS_IN_A_ROW = 20
_GRADIENT_NORM_LIMIT = 10.0
# Validation comes this many times in a run, within these distances in steps.
_VALIDATIONS, _CLOSEST_VALIDATIONS, _FARTHEST_VALIDATIONS = 20, 20, 250


class Trainer:
    """Runs an optimiser on `objective`, and leaves the best validated weights in `flow`."""

    def __init__(
        self,
        flow: CNF,
        objective: Objective,
        budget: Budget,
        *,
        optimizer: torch.optim.Optimizer,
        learning_rate: float,
        converged: Solver,
        generator: torch.Generator,
        add_solver_steps: bool,
    ) -> None:
        self.flow, self.objective, self.budget = flow, objective, budget
        self.learning_rate, self.generator = learning_rate, generator
        self.add_solver_steps = add_solver_steps
        self.validator = Validator(flow, objective, converged)
        self.optimizer = optimizer
        self.step = self.skipped_steps = 0
        self.log: list[dict[str, float | None]] = []
        self.diagnosis = ""
        self._skips_in_a_row, self._spent = 0, 0.0
        self._recent_losses: list[float] = []
        self._validated_step, self._validated_share = 0, 0.0

    @torch.enable_grad()
    def fit(self, report: Report) -> Status:
        try:
            status = self._descend(report)
        except KeyboardInterrupt:
            status = "interrupted"
        try:
            if self.step > self._validated_step:
                self._validate()
        except KeyboardInterrupt:
            status = "interrupted"
        self.validator.restore_best()
        return status

    def _descend(self, report: Report) -> Status:
        self._validate()
        report(0.0, "compiling" if self.flow.compiled else "")
        while (spent := self.budget.spent(self.step)) < 1:
            self._spent = spent
            if self._validation_is_due(spent):
                self._validate()
                self._validated_share = spent
            self._take_step(self.learning_rate * learning_rate_factor(spent))
            if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
                return "diverged"
            report(spent, f"step {self.step:,}, validation loss {self.validator.best_loss:.4f}")
        return "diverged" if self.skipped_steps == self.step else "finished"

    def _take_step(self, learning_rate: float) -> None:
        fault = self._compute_gradient()
        self.step += 1
        if fault:
            self.skipped_steps += 1
            self._skips_in_a_row += 1
            self.diagnosis = f"{fault} on {self._skips_in_a_row} batches in a row"
            return
        self._skips_in_a_row = 0
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.validator.follow(self.step)

    def _compute_gradient(self) -> str | None:
        """Leave a clipped gradient in the parameters, or say why this batch has none."""
        self.optimizer.zero_grad()
        try:
            loss = self.objective.loss(self.flow, self.generator, self._spent)
            loss.backward()
        except SolverError as error:
            return f"the solver failed ({type(error).__name__})"
        except AdjointError as error:
            raise InputError(f"solver.adjoint does not suit this training. {error}") from None
        norm = torch.nn.utils.clip_grad_norm_(self.flow.parameters(), _GRADIENT_NORM_LIMIT)
        value, size = torch.stack([loss.detach(), norm]).tolist()  # the step's one host read
        if not math.isfinite(value):
            return "the loss was not finite"
        if not math.isfinite(size):
            return "the gradient was not finite"
        self._recent_losses.append(value)
        return None

    def _validation_is_due(self, spent: float) -> bool:
        since = self.step - self._validated_step
        on_schedule = spent - self._validated_share >= 1 / _VALIDATIONS
        return since >= (_CLOSEST_VALIDATIONS if on_schedule else _FARTHEST_VALIDATIONS)

    def _validate(self) -> None:
        began = self.budget.elapsed
        verdict = self.validator.judge(self.step)
        self.budget.reserve = 1.5 * (self.budget.elapsed - began)
        losses, steps = self._recent_losses, self.flow.solver.steps
        self.log.append(
            {
                "step": self.step,
                "seconds": round(self.budget.elapsed, 3),
                "learning_rate": self.optimizer.param_groups[0]["lr"] if self.step else None,
                "training_loss": sum(losses) / len(losses) if losses else None,
                "validation_loss": verdict.loss,
                "solver_gap": verdict.solver_gap,
                "solver_steps": steps,
                "skipped_steps": self.skipped_steps,
            }
        )
        self._recent_losses, self._validated_step = [], self.step
        gap = verdict.solver_gap / self.objective.nat(verdict.loss)
        if self.add_solver_steps and steps and gap > TOLERABLE_SOLVER_GAP:
            self._refine_solver(steps, gap)

    def _refine_solver(self, steps: int, gap: float) -> None:
        """On too coarse a grid, a flow learns the solver's error instead of the data.

        Once that has taken hold, it outruns any added steps, so training also goes back to the
        best weights and goes on more gently.
        """
        runaway = gap > _RUNAWAY_GAP and self.validator.best_step < self.step
        finer = min(math.ceil(steps * (1.5 if runaway else 1.25)), _MOST_AUTOMATIC_STEPS)
        self.flow.solver = dataclasses.replace(self.flow.solver, steps=finer)
        if runaway:
            self.validator.restore_best()
            self.optimizer.state.clear()
            self.learning_rate /= 2
