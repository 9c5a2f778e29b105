"""What the training loop needs from an objective."""

from typing import Protocol

import torch
from torch import Tensor

from cnf.flow.model import CNF
from cnf.objectives.team import ALONE, Team


class Objective(Protocol):
    """A loss to descend and a yardstick for choosing weights. It owns its data, if it has any."""

    margin: float
    """By how many standard errors later weights may validate worse than the best, and be kept."""

    warm_up: float
    """The share of the training in which `loss` is a cheaper stand-in for the real one.

    Neither stalls nor the solver's drift are judged in it, and the optimiser starts anew after it.
    """

    solves: bool
    """Whether the real loss goes through the flow's solver, and so can learn that one's error."""

    def loss(
        self, flow: CNF, generator: torch.Generator, spent: float, team: Team = ALONE
    ) -> Tensor:
        """Return this process's part of one fresh batch's loss. The team's parts add up to it.

        Every random draw comes from `generator`, and is made for the whole batch before
        `team.share` cuts it. `spent` is the share of the training that is over.
        """

    def validation_losses(self, flow: CNF) -> Tensor:
        """Return one loss for each of a fixed set of points, free of estimators and penalties.

        The points are the same at every call, so that weights and solvers can be compared.
        """

    def nat(self, loss: float) -> float:
        """Return the change in this loss that matters as much as one nat of log-likelihood."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return whatever the next batches depend on, other than the generator."""

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...
