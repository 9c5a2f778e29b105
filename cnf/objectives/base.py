"""What the training loop needs from an objective."""

from typing import Protocol

import torch
from torch import Tensor

from cnf.flow.model import CNF


class Objective(Protocol):
    """A loss to descend and a yardstick for choosing weights. It owns its data, if it has any."""

    def loss(self, flow: CNF, generator: torch.Generator) -> Tensor:
        """Return a scalar from one fresh batch, with every random draw from `generator`."""

    def validation_losses(self, flow: CNF) -> Tensor:
        """Return one loss for each of a fixed set of points, free of estimators and penalties.

        The points are the same at every call, so that weights and solvers can be compared.
        """
