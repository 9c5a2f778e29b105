"""What the training loop needs from an objective."""

from typing import Protocol

import torch
from torch import Tensor

from cnf.flow.model import CNF


class Objective(Protocol):
    """A loss to descend and a yardstick for choosing weights. It owns its data, if it has any."""

    margin: float
    """By how many standard errors later weights may validate worse than the best, and be kept."""

    def loss(self, flow: CNF, generator: torch.Generator, spent: float) -> Tensor:
        """Return a scalar from one fresh batch, with every random draw from `generator`.

        `spent` is the share of the training that is over.
        """

    def validation_losses(self, flow: CNF) -> Tensor:
        """Return one loss for each of a fixed set of points, free of estimators and penalties.

        The points are the same at every call, so that weights and solvers can be compared.
        """

    def nat(self, loss: float) -> float:
        """Return the change in this loss that matters as much as one nat of log-likelihood."""
