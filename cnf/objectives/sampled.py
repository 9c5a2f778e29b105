"""The objectives that need no data, in the form that the training loop takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cnf.flow.model import CNF
from cnf.objectives.fokker_planck import FokkerPlanck
from cnf.objectives.reverse_kl import ReverseKL
from cnf.objectives.schrodinger import Schrodinger

_VALIDATION_SAMPLES = 256


@dataclass
class _Sampled:
    batch_size: int
    seed: int

    # Fresh samples cannot be overfitted, so later weights lose only if they are clearly worse.
    margin = 3.0

    def _same_draws(self, flow: CNF) -> torch.Generator:
        return torch.Generator(next(flow.parameters()).device).manual_seed(self.seed)


@dataclass
class Evolution(_Sampled):
    equation: FokkerPlanck

    def loss(self, flow: CNF, generator: torch.Generator, spent: float) -> Tensor:
        return self.equation.loss(flow, self.batch_size, generator=generator)

    def validation_losses(self, flow: CNF) -> Tensor:
        return self.equation.losses(flow, _VALIDATION_SAMPLES, generator=self._same_draws(flow))

    def nat(self, loss: float) -> float:
        return 10 * max(abs(loss), 1e-6)


@dataclass
class GroundState(_Sampled):
    atom: Schrodinger

    def loss(self, flow: CNF, generator: torch.Generator, spent: float) -> Tensor:
        return self.atom.loss(flow, self.batch_size, generator=generator)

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

    def loss(self, flow: CNF, generator: torch.Generator, spent: float) -> Tensor:
        beta = (spent / self.annealing) ** 2 if spent < self.annealing else 1.0
        return self.fit.loss(flow, self.batch_size, beta=beta, generator=generator)

    def validation_losses(self, flow: CNF) -> Tensor:
        return -self.fit.log_weights(flow, _VALIDATION_SAMPLES, generator=self._same_draws(flow))

    def nat(self, loss: float) -> float:
        return 1.0
