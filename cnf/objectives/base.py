"""The interface between a loss and the training loop, and its form for losses without data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.objectives.distributed import SINGLE_PROCESS, ProcessGroup
from solvers.checks import whole_number

_VALIDATION_SAMPLES = 256


class Objective(Protocol):
    """A training loss with a validation loss. It owns its data, if it has any."""

    margin: float
    """By how many standard errors later weights may validate worse than the best, and be kept."""

    warm_up: float
    """The fraction of the training in which `loss` is a cheaper stand-in for the real one.

    Neither stalls nor the solver's drift are judged in it, and the optimiser starts anew after it.
    """

    @property
    def loss_jobs(self) -> tuple[Job, ...]:
        """The kinds of solve that the real loss runs, for `backend_for`."""

    @property
    def validation_jobs(self) -> tuple[Job, ...]:
        """The kinds of solve that `validation_losses` runs."""

    @property
    def solves(self) -> bool:
        """Whether the real loss goes through the flow's solver, and so can learn its error."""
        return bool(self.loss_jobs)

    def loss(
        self,
        flow: CNF,
        generator: torch.Generator,
        progress: float,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Tensor:
        """Return this process's part of one fresh batch's loss. The group's parts add up to it.

        Every random draw comes from `generator`, and is made for the whole batch before
        `group.share` cuts it. `progress` is the fraction of the training that is over.
        """

    def validation_losses(self, flow: CNF) -> Tensor:
        """Return one loss for each of a fixed set of points, free of estimators and penalties.

        The points are the same at every call, so that weights and solvers can be compared.
        """

    def loss_scale(self, loss: float) -> float:
        """Return the change in this loss that matters as much as one nat of log-likelihood."""

    def state_dict(self) -> dict[str, Tensor]:
        """Return whatever the next batches depend on, other than the generator."""

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from what `state_dict` returned."""


@dataclass(frozen=True)
class Batch:
    """A batch of a flow's own samples, of which each process of a group follows its share."""

    size: int
    generator: torch.Generator | None
    group: ProcessGroup = SINGLE_PROCESS
    beta: float = 1.0
    """The inverse temperature, for a loss that can be annealed."""
    learns_equation: bool = False
    """Whether parameters of the equation's own are owed their gradients, besides the flow's."""
    progress: float = 1.0
    """The fraction of the training that is over."""

    def __post_init__(self) -> None:
        whole_number("n", self.size)

    @property
    def share_size(self) -> int:
        """How many of the samples this process follows."""
        rows = self.group.rows(self.size)
        return rows.stop - rows.start

    def base_points(self, flow: CNF) -> Tensor:
        """Draw the whole batch from the flow's base, and return this process's share."""
        return self.group.share(flow.base_samples(self.size, generator=self.generator))

    def points(self, flow: CNF) -> Tensor:
        """Return this process's samples at the flow's end, without gradients."""
        with torch.no_grad():
            return flow.from_base(self.base_points(flow))

    def score_function_surrogate(self, costs: Tensor, log_prob: Tensor) -> Tensor:
        """Return the score-function (REINFORCE) surrogate, with a leave-one-out baseline.

        Its value is zero, and its mean gradient is the covariance of the costs with log p's
        gradient, which has no variance where the costs are equal. The samples must be detached.
        """
        n, costs = whole_number("n", self.size, least=2), costs.detach()
        return (costs - self.group.mean(costs)) * (n / (n - 1)) * (log_prob - log_prob.detach())


class Costs(NamedTuple):
    """A batch's points, with the costs that the natural gradient fits and the losses to report."""

    points: Tensor
    costs: Tensor
    """How much too high log p is, but for a constant."""
    losses: Tensor


class Equation(ABC):
    """A loss on a flow's own samples. `EquationObjective` trains on it through these methods."""

    @abstractmethod
    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        """Return the loss of each of this process's samples."""

    @abstractmethod
    def _validation_losses(self, flow: CNF, n: int, generator: torch.Generator) -> Tensor:
        """Return the validation loss of each of n fresh samples."""

    @abstractmethod
    def _jobs(self, *, training: bool) -> tuple[Job, ...]:
        """Return the kinds of solve that `_losses` runs, or else `_validation_losses`."""

    def _costs(self, flow: CNF, batch: Batch) -> Costs:
        """Return this process's costs, if the loss's gradient is their covariance with log p's."""
        raise NotImplementedError

    def _loss_scale(self, loss: float) -> float:
        """Return `Objective.loss_scale`."""
        return 1.0


@dataclass
class EquationObjective(Objective):
    """The `Objective` of an equation: fresh samples for each step, and fixed ones to validate."""

    equation: Equation
    batch_size: int
    seed: int
    """The seed of the validation samples."""
    annealing: float = 0.0
    """The fraction of the training over which `Batch.beta` rises from 0 to 1."""

    # Fresh samples cannot be overfitted, so later weights lose only if they are clearly worse.
    margin = 3.0
    warm_up = 0.0

    @property
    def loss_jobs(self) -> tuple[Job, ...]:
        return self.equation._jobs(training=True)

    @property
    def validation_jobs(self) -> tuple[Job, ...]:
        return self.equation._jobs(training=False)

    def loss(
        self,
        flow: CNF,
        generator: torch.Generator,
        progress: float,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Tensor:
        batch = self._batch(generator, progress, group)
        return self.equation._losses(flow, batch).sum() / batch.size

    @torch.no_grad()
    def costs(
        self, flow: CNF, generator: torch.Generator, progress: float, group: ProcessGroup
    ) -> Costs:
        """Return this process's part of one fresh batch, in place of `loss`."""
        return self.equation._costs(flow, self._batch(generator, progress, group))

    def _batch(self, generator: torch.Generator, progress: float, group: ProcessGroup) -> Batch:
        beta = (progress / self.annealing) ** 2 if progress < self.annealing else 1.0
        return Batch(self.batch_size, generator, group, beta, progress=progress)

    def validation_losses(self, flow: CNF) -> Tensor:
        generator = torch.Generator(next(flow.parameters()).device).manual_seed(self.seed)
        return self.equation._validation_losses(flow, _VALIDATION_SAMPLES, generator)

    def loss_scale(self, loss: float) -> float:
        return self.equation._loss_scale(loss)

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        return  # The generator alone decides the batches.
