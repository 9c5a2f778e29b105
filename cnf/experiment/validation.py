"""Judging weights with a converged solver, and keeping the best that were seen."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from solvers import Solver, SolverError

_LONGEST_AVERAGE = 200  # steps


class Verdict(NamedTuple):
    """The loss under the converged solver, and how far the training solver's is from it."""

    loss: float
    solver_gap: float


class Validator:
    """Holds a running average of a flow's weights, which is steadier than any one step's."""

    def __init__(self, flow: CNF, objective: Objective, converged: Solver) -> None:
        self._objective, self._converged = objective, converged
        self._trained = flow
        self._average = copy.deepcopy(flow, {id(flow.base): flow.base}).requires_grad_(False)
        self._average.compiled = False  # too few calls to repay compiling
        self._pairs = list(zip(self._average.parameters(), flow.parameters(), strict=True))
        self.best_loss, self.best_step = math.inf, 0
        self._least_loss, self._least_error = math.inf, 0.0
        self._best_state = self._snapshot()

    @torch.no_grad()
    def follow(self, step: int) -> None:
        """Fold in the newest weights. The average spans about the last twentieth of the steps."""
        weight = 1 / min(1 + step / 20, _LONGEST_AVERAGE)
        for average, newest in self._pairs:
            average.lerp_(newest, weight)

    def judge(self, step: int) -> Verdict:
        converged, rough = self._losses(self._converged), self._losses(self._trained.solver)
        verdict = Verdict(float(converged.mean()), float((rough - converged).mean().abs()))
        if verdict.loss < self._least_loss + self._objective.margin * self._least_error:
            self._best_state = self._snapshot()
            self.best_loss, self.best_step = verdict.loss, step
        if verdict.loss < self._least_loss:
            self._least_loss = verdict.loss
            self._least_error = float(converged.std(correction=0)) / math.sqrt(len(converged))
        return verdict

    def restore_best(self) -> None:
        for flow in (self._trained, self._average):
            flow.load_state_dict(self._best_state)

    @torch.no_grad()
    def _losses(self, solver: Solver) -> Tensor:
        self._average.solver = solver
        try:
            return self._objective.validation_losses(self._average).cpu().double()
        except SolverError:
            return torch.tensor(math.nan)

    def _snapshot(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._average.state_dict())
