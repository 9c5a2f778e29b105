"""Validation of the averaged weights under a converged solver, and the best weights so far."""

import copy
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnf._torch_compat import foreach_lerp_
from cnf.errors import FunctionError, where_and_why
from cnf.flow.boxed_base import unboxed
from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from solvers import Solver, SolverError


class Validation(NamedTuple):
    """The loss under the converged solver, and how far the training solver's is from it."""

    loss: float
    standard_error: float
    solver_gap: float | None


class Validator:
    """Validates an exponential moving average of a flow's weights, and keeps the best one."""

    def __init__(
        self,
        flow: CNF,
        objective: Objective,
        converged: Solver,
        *,
        fraction: float,
        span: int,
        compile: bool,
    ) -> None:
        self._objective, self._converged = objective, converged
        self._fraction, self._span = fraction, span
        self._trained = flow
        shared = {id(base): base for base in (flow.base, unboxed(flow.base))}
        self.average = copy.deepcopy(flow, shared).requires_grad_(False)
        self.average.compiled = compile
        self._averages: list[Tensor] = list(self.average.parameters())
        self._newest: list[Tensor] = list(flow.parameters())
        self.best_loss, self.best_step = math.inf, 0
        self._least_loss, self._least_error = math.inf, 0.0
        self._best_state = self._snapshot()

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Fold in the newest weights. The average spans a fraction of the steps so far."""
        span = min(1 + step * self._fraction, self._span)
        foreach_lerp_(self._averages, self._newest, 1 / span)

    def evaluate(self, *, gap: bool) -> Validation:
        """Return the averaged weights' loss, and with `gap` the training solver's error in it."""
        losses = self._losses(self._converged)
        loss, error = float(losses.mean()), float(losses.std(correction=0)) / len(losses) ** 0.5
        return Validation(loss, error, self.solver_gap(loss) if gap else None)

    def solver_gap(self, converged: float) -> float | None:
        """Return the training solver's distance from a converged loss, if there is one."""
        if not math.isfinite(converged):
            return None
        gap = abs(float(self._losses(self._trained.solver).mean()) - converged)
        return gap if math.isfinite(gap) else math.inf

    def keep_if_best(self, step: int, result: Validation) -> None:
        if not math.isfinite(result.loss):
            return
        if result.loss < self._least_loss + self._objective.margin * self._least_error:
            self._best_state = self._snapshot()
            self.best_loss, self.best_step = result.loss, step
        if result.loss < self._least_loss:
            self._least_loss, self._least_error = result.loss, result.standard_error

    def restore_best(self) -> None:
        for flow in (self._trained, self.average):
            flow.load_state_dict(self._best_state)

    @contextmanager
    def at_best(self) -> Iterator[None]:
        """Within this scope, `evaluate` takes the best weights in place of the average."""
        present = self._snapshot()
        self.average.load_state_dict(self._best_state)
        try:
            yield
        finally:
            self.average.load_state_dict(present)

    def rescore_best(self, result: Validation) -> None:
        """Let later weights compete with this validation of the best ones."""
        if math.isfinite(result.loss):
            self.best_loss = self._least_loss = result.loss
            self._least_error = result.standard_error

    def state_dict(self) -> dict[str, Any]:
        return {
            "average": self.average.state_dict(),
            "best": self._best_state,
            "records": [self.best_loss, self.best_step, self._least_loss, self._least_error],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average.load_state_dict(state["average"])
        self._best_state = state["best"]
        self.best_loss, self.best_step, self._least_loss, self._least_error = state["records"]

    @torch.no_grad()
    def _losses(self, solver: Solver) -> Tensor:
        self.average.solver = solver
        try:
            with blaming_field(self.average):
                return self._objective.validation_losses(self.average).cpu().double()
        except SolverError:
            return torch.tensor([math.nan])

    def _snapshot(self) -> dict[str, Tensor]:
        return copy.deepcopy(self.average.state_dict())


@contextmanager
def blaming_field(flow: CNF) -> Iterator[None]:
    """Turn what the user's own field raises into a `FunctionError`, which saves the training."""
    try:
        yield
    except (FunctionError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        own = [block for block in flow.blocks if not type(block).__module__.startswith("cnf.")]
        codes = {getattr(block.forward, "__code__", None) for block in own}
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise FunctionError(f"model.field raised{where_and_why(error)}; correct it.") from error
        raise
