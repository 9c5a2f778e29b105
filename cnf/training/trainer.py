"""Training by gradient descent, for any objective."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnf._torch_compat import foreach_mul_, foreach_norm
from cnf.config.root import TrainConfig
from cnf.errors import FunctionError, InputError
from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from cnf.objectives.distributed import PeerError, ProcessGroup
from cnf.progress import Report
from cnf.training import distributed
from cnf.training.base import CheckpointHook, Status, Trainer, restore_generator
from cnf.training.optimizers import Optimizer
from cnf.training.schedule import Budget, Schedule
from cnf.training.validation import Validation, Validator, blaming_field
from solvers import AdjointError, SolverError

TOLERABLE_SOLVER_GAP = 0.03
_RUNAWAY_GAP = 0.25
_MOST_AUTOMATIC_STEPS = 32
_MOST_SKIPS_IN_A_ROW = 20
_GRADIENT_NORM_LIMIT = 10.0
# A late gain counts if it is large, in nats, or else noticeable and a good share of the whole.
_LARGE_GAIN, _NOTICEABLE_GAIN, _FRACTION_OF_GAIN = 0.05, 0.005, 0.25


class BadBatchError(Exception):
    """A batch that gave no usable gradient. Every process of a group raises it, or none does."""


class Descent:
    """Takes the optimiser's steps, on a gradient that is summed over all processes."""

    def __init__(
        self,
        flow: CNF,
        objective: Objective,
        optimizer: Optimizer,
        generator: torch.Generator,
        group: ProcessGroup,
    ) -> None:
        self.flow, self.objective, self.group = flow, objective, group
        self.weights = optimizer.weights
        self._optimizer, self._generator = optimizer, generator

    def step(self, learning_rate: float, spent: float) -> float:
        """Move the weights and return the batch's loss, or leave them and raise."""
        loss, gradients = self.differentiate(spent)
        value = clip(loss, gradients)
        self._optimizer.step(gradients, learning_rate)
        return value

    def differentiate(self, spent: float) -> tuple[Tensor, list[Tensor]]:
        """Return a whole batch's loss, and its gradient in each weight.

        The sum over processes is explicit, since most objectives never call the flow's `forward`.
        """
        for weight in self.weights:
            weight.grad = None
        with self.in_step():
            loss = self.objective.loss(self.flow, self._generator, spent, self.group)
            loss.backward()
        loss = loss.detach()
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        distributed.all_reduce(self.group, [loss, *gradients])
        return loss, gradients

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Work on a batch, so that all processes leave the scope alike, or by one error."""
        try:
            with blaming_field(self.flow):
                yield
            self.group.confirm(self.weights[0], failed=False)
        except (SolverError, FunctionError, PeerError) as error:
            raise self._agreed(error) from error.__cause__
        except AdjointError as error:
            raise InputError(f"solver.adjoint does not suit this training. {error}") from None

    def reset_optimizer(self) -> None:
        """Drop the optimiser's moments."""
        self._optimizer.reset()

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.flow.state_dict(),
            "optimizer": {"steps": self._optimizer.steps, "moments": self._optimizer.moments},
            "generator": self._generator.get_state(),
            "objective": self.objective.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flow.load_state_dict(state["weights"])
        self._optimizer.steps, device = state["optimizer"]["steps"], self.weights[0].device
        self._optimizer.moments = [
            {name: value.to(device) for name, value in moments.items()}
            for moments in state["optimizer"]["moments"]
        ]
        restore_generator(self._generator, state["generator"])
        self.objective.load_state_dict(state["objective"])

    def _agreed(self, error: Exception) -> Exception:
        """Return what every process raises, once a batch has failed in any of them."""
        if not isinstance(error, PeerError):
            self.group.confirm(self.weights[0], failed=True)
        # A process that failed early has made fewer draws than the leader.
        self._generator.set_state(distributed.from_leader(self.group, self._generator.get_state))
        own = error if isinstance(error, FunctionError) else None
        if (fault := distributed.first_error(self.group, own)) is not None:
            return fault
        if isinstance(error, PeerError):
            return BadBatchError("the solver failed in another process")
        return BadBatchError(f"the solver failed ({type(error).__name__})")


def clip(loss: Tensor, gradients: list[Tensor]) -> float:
    """Clip the gradient's norm and return the loss as a number, if both are finite."""
    norm = torch.stack(foreach_norm(gradients)).norm()
    value, size = torch.stack([loss, norm]).tolist()  # the step's one host read
    if not math.isfinite(value):
        raise BadBatchError("the loss was not finite")
    if not math.isfinite(size):
        raise BadBatchError("the gradient was not finite")
    if size > _GRADIENT_NORM_LIMIT:
        foreach_mul_(gradients, _GRADIENT_NORM_LIMIT / size)
    return value


class DescentTrainer(Trainer):
    """Descends within a budget, and leaves the best validated weights in its flow."""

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
        super().__init__(budget, descent.group)
        self.flow, self.objective = descent.flow, descent.objective
        self.descent, self.validator = descent, validator
        self._config, self._stalls_count_from = config, stalls_count_from
        self._add_solver_steps = add_solver_steps
        self.schedule = Schedule(warming_up=self.objective.warm_up > 0)
        self._skips_in_a_row = 0
        self._recent_losses: list[float] = []
        self._learning_rate: float | None = None

    @property
    def best_step(self) -> int:
        return self.validator.best_step

    @property
    def stalled(self) -> bool:
        return self.schedule.last_step is not None

    def fit(
        self, report: Report, checkpoint: CheckpointHook, must_stop: Callable[[], bool]
    ) -> Status:
        status: Status
        try:
            status = "finished" if self.finished else self._descend(report, checkpoint, must_stop)
            if status == "interrupted":  # before a validation that a run left alone would not make
                checkpoint(self, now=True)
        except KeyboardInterrupt:
            if self.group.size > 1:
                raise  # The others are in the middle of an exchange.
            status = "interrupted"  # within a step, so the last checkpoint has to do
        except FunctionError as error:
            status, self.failure = "failed", error
        try:
            if self.step > self.schedule.validated_step:
                self._validate()
            if status == "finished" and not self.finished:
                self.finished = True
                checkpoint(self, now=True)
        except KeyboardInterrupt:
            status = "interrupted"
        except FunctionError as error:
            if status != "interrupted":
                status, self.failure = "failed", self.failure or error
        self.validator.restore_best()
        return status

    def validated(self) -> CNF:
        return self.validator.average

    def evaluate(self, *, gap: bool) -> Validation:
        return distributed.from_leader(self.group, lambda: self.validator.evaluate(gap=gap))

    def revalidate(self) -> None:
        with self.validator.at_best():
            result = self.evaluate(gap=False)
        self.validator.rescore_best(result)
        self.schedule.loss_to_beat = self.validator.best_loss

    def initial_loss(self, state: dict[str, Any] | None = None) -> float:
        return state["log"][0]["validation_loss"] if state else self.evaluate(gap=False).loss

    def limit_reached(self) -> str:
        if self.stalled:
            return "patience"
        return "steps" if self.step >= (self.budget.steps or math.inf) else "seconds"

    def late_gain(self) -> float | None:
        # The rate's fall flattens the end of every curve, so the last steps alone say nothing.
        if self.stalled or self.best_step < 0.9 * self.step:
            return None
        rows = np.array([(row["step"], row["validation_loss"]) for row in self.log], dtype=float)
        steps, losses = rows[np.isfinite(rows[:, 1])].T
        best = np.minimum.accumulate(losses)
        gain = float(np.interp(self.step / 2, steps, best) - best[-1])
        scale = self.objective.loss_scale(self.validator.best_loss)
        share = max(_FRACTION_OF_GAIN * (best[0] - best[-1]), _NOTICEABLE_GAIN * scale)
        return gain if gain > min(_LARGE_GAIN * scale, share) else None

    def doubts(self) -> list[str]:
        doubts = []
        ends = (self.best_step, self.step)
        gap = max(row["solver_gap"] or 0.0 for row in self.log if row["step"] in ends)
        if gap > 2 * TOLERABLE_SOLVER_GAP * self.objective.loss_scale(self.validator.best_loss):
            doubts.append(
                f"The training solver's loss is {gap:.2g} from the converged one, so the flow may "
                "have learnt the solver's error; raise solver.steps, or tighten solver.rtol and "
                "solver.atol."
            )
        if self.skipped_steps:
            doubts.append(
                f"{self.skipped_steps:,} of {self.step:,} steps were skipped for want of a "
                "finite gradient; consider a lower train.learning_rate."
            )
        if self.best_step == 0:
            doubts.append(
                "No step improved on the untrained flow, so that is what was saved; "
                "unless the transform alone fits the data, train for longer or lower "
                "train.learning_rate."
            )
        return doubts

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._PLAIN_STATE} | {
            "descent": self.descent.state_dict(),
            "validator": self.validator.state_dict(),
            "budget": self.budget.state_dict(),
            "schedule": dataclasses.asdict(self.schedule),
            "solver_steps": self.flow.solver.steps,
            "limits": self._limits(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._PLAIN_STATE:
            setattr(self, name, state[name])
        self.descent.load_state_dict(state["descent"])
        self.validator.load_state_dict(state["validator"])
        self.budget.load_state_dict(state["budget"])
        self.schedule = Schedule(*state["schedule"].values())
        self.flow.solver = dataclasses.replace(self.flow.solver, steps=state["solver_steps"])
        if state["limits"] != self._limits():
            self.finished = False
            self.schedule.reset_stalls()

    def _limits(self) -> list[float | None]:
        return [self.budget.steps, self.budget.seconds, self._config.patience]

    def _descend(
        self, report: Report, checkpoint: CheckpointHook, must_stop: Callable[[], bool]
    ) -> Status:
        report(self.schedule.progress, "compiling" if self.flow.compiled else "")
        if not self.log:
            first = self._validate()
            if (first.solver_gap or 0.0) > TOLERABLE_SOLVER_GAP:  # as an earlier run's weights may
                self._close_solver_gap()
        schedule, device = self.schedule, self.descent.weights[0].device
        while True:
            spent = self.budget.spent(self.step)
            spent, stop = distributed.agree(self.group, spent, must_stop(), device)
            if spent >= 1 or self.step == schedule.last_step:
                return "diverged" if self.skipped_steps == self.step else "finished"
            if stop:
                return "interrupted"
            schedule.advance(self.step, spent)
            if schedule.warming_up and spent >= self.objective.warm_up:
                self._end_warm_up(spent)
            elif schedule.validation_is_due(self.step, spent, self._config.validate_every):
                schedule.validated_fraction = spent
                self._watch_for_stall(self._validate())
            else:
                self._take_step(spent)
                if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
                    return "diverged"
                if not self._skips_in_a_row:
                    checkpoint(self, now=False)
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
            self.validator.update_average(self.step + 1)
        self.step += 1

    def _validate(self) -> Validation:
        began = self.budget.elapsed
        # Unlike machines round the optimiser's step differently, and would drift apart.
        distributed.broadcast(self.group, self.descent.weights)
        result = self.evaluate(gap=self.objective.solves and not self.schedule.warming_up)
        self.validator.keep_if_best(self.step, result)
        self._reserve_time(began)
        losses = self._recent_losses
        self.record(
            {
                "step": self.step,
                "seconds": round(self.budget.elapsed, 3),
                "learning_rate": self._learning_rate,
                "training_loss": sum(losses) / len(losses) if losses else None,
                "validation_loss": result.loss,
                "solver_gap": result.solver_gap,
                "solver_steps": self.flow.solver.steps,
                "skipped_steps": self.skipped_steps,
            }
        )
        self._recent_losses, self.schedule.validated_step = [], self.step
        self._correct_solver_drift(result)
        return result

    def _reserve_time(self, began: float) -> None:
        """Keep back enough for a last step, and a validation like the one that `began` then."""
        validation = self.budget.elapsed - began
        if self.log:
            steps = self.step - self.schedule.validated_step
            a_step = (began - (self.log[-1]["seconds"] or 0.0)) / steps
            self.budget.reserve = 1.5 * (validation + a_step)
        elif not self.flow.compiled:  # or else it may have had to build a kernel
            self.budget.reserve = 1.5 * validation

    def _correct_solver_drift(self, result: Validation) -> None:
        """Add solver steps if the training solver's loss has drifted from the converged one.

        On too coarse a grid, a flow learns the solver's error. Once that has taken hold it outruns
        any added steps, so training also goes back to the best weights, at half the rate.
        """
        gap = (result.solver_gap or 0.0) / self.objective.loss_scale(result.loss)
        if not (self._add_solver_steps and gap > TOLERABLE_SOLVER_GAP):
            return
        runaway = gap > _RUNAWAY_GAP and self.validator.best_step < self.step
        self._refine_solver(1.5 if runaway else 1.25)
        if runaway:
            self.validator.restore_best()
            self.descent.reset_optimizer()
            self.schedule.rate_scale /= 2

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
        self.descent.reset_optimizer()
        self.schedule.end_warm_up(self.step, spent)
        self.schedule.validated_fraction = spent
        self._close_solver_gap()

    def _close_solver_gap(self) -> None:
        loss = self.validator.best_loss
        while self._add_solver_steps and self.objective.solves:
            gap = distributed.from_leader(self.group, lambda: self.validator.solver_gap(loss))
            if (gap or 0.0) <= TOLERABLE_SOLVER_GAP * self.objective.loss_scale(loss):
                break
            if not self._refine_solver(1.25):
                break

    def _watch_for_stall(self, result: Validation) -> None:
        """Apply early stopping. Annealing the best weights suits overfitting and noise alike."""
        schedule, patience = self.schedule, self._config.patience
        if schedule.warming_up or self.stalled or schedule.progress < self._stalls_count_from:
            return
        schedule.count_stall(result.loss, self.objective.loss_scale(result.loss))
        if patience is not None and schedule.stalls >= patience:
            self.validator.restore_best()
            schedule.begin_anneal(self.step, self.validator.best_step)
