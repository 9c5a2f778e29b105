"""The objectives that need no data, in the form that the training loop takes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from cnf.flow.model import CNF
from cnf.objectives.batch import Batch
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.objectives.reverse_kl import ReverseKL
from cnf.objectives.schrodinger import Schrodinger
from cnf.objectives.team import ALONE, Team

_VALIDATION_SAMPLES = 256


@dataclass
class _Sampled(ABC):
    batch_size: int
    seed: int

    # Fresh samples cannot be overfitted, so later weights lose only if they are clearly worse.
    margin = 3.0
    warm_up = 0.0
    solves = True

    def loss(
        self, flow: CNF, generator: torch.Generator, spent: float, team: Team = ALONE
    ) -> Tensor:
        batch = Batch(self.batch_size, generator, team)
        return self._losses(flow, batch, spent).sum() / batch.size

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        return  # The generator alone decides the batches.

    @abstractmethod
    def _losses(self, flow: CNF, batch: Batch, spent: float) -> Tensor: ...

    def _same_draws(self, flow: CNF) -> torch.Generator:
        return torch.Generator(next(flow.parameters()).device).manual_seed(self.seed)


@dataclass
class Evolution(_Sampled):
    equation: FokkerPlanck

    def _losses(self, flow: CNF, batch: Batch, spent: float) -> Tensor:
        return self.equation._losses(flow, batch)

    def validation_losses(self, flow: CNF) -> Tensor:
        return self.equation.losses(flow, _VALIDATION_SAMPLES, generator=self._same_draws(flow))

    def nat(self, loss: float) -> float:
        return 10 * max(abs(loss), 1e-6)


@dataclass
class GroundState(_Sampled):
    atom: Schrodinger

    def _losses(self, flow: CNF, batch: Batch, spent: float) -> Tensor:
        return self.atom._losses(flow, batch)

    def validation_losses(self, flow: CNF) -> Tensor:
        x = flow.sample(_VALIDATION_SAMPLES, generator=self._same_draws(flow))
        return self.atom.local_energy(flow, x)

    def nat(self, loss: float) -> float:
        return max(abs(loss), 1e-3) / 30


@dataclass
class Annealed(_Sampled):
    """Reverse KL that reaches its target once the share `annealing` of the training is over."""

    fit: ReverseKL
    annealing: float

    def _losses(self, flow: CNF, batch: Batch, spent: float) -> Tensor:
        beta = (spent / self.annealing) ** 2 if spent < self.annealing else 1.0
        return self.fit._losses(flow, batch, beta)

    def validation_losses(self, flow: CNF) -> Tensor:
        return -self.fit.log_weights(flow, _VALIDATION_SAMPLES, generator=self._same_draws(flow))

    def nat(self, loss: float) -> float:
        return 1.0
