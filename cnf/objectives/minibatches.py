"""Minibatches and the validation loss, for the objectives that fit rows of data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.objectives.base import Objective

_FENCE_NATS, _FENCE_SPREADS = 10.0, 3.0


class Rows(NamedTuple):
    """Rows of data in the flow's space, with the log-Jacobian that leads to the table's units."""

    x: Tensor
    context: Tensor | None
    log_jacobian: Tensor

    def take(self, index: Tensor | slice) -> "Rows":
        context = None if self.context is None else self.context[index]
        return Rows(self.x[index], context, self.log_jacobian[index])


Redraw = Callable[[Tensor, torch.Generator], Rows]
"""Returns the training rows at some indices, each at a fresh place in its rounding cell."""


def outlier_fence(losses: Tensor) -> Tensor:
    """Return the loss, in nats, beyond which a row is far worse than 99% of these rows.

    So that stray rows cannot hide each other, 90% will do if all the others are beyond their fence.
    """
    ordered = losses.sort().values
    middle, first, last = (int(fraction * (len(losses) - 1)) for fraction in (0.5, 0.9, 0.99))
    highs = ordered[first : last + 1]
    fences = highs + (_FENCE_SPREADS * (highs - ordered[middle])).clamp(min=_FENCE_NATS)
    return torch.cat([fences[:-1].where(highs[1:] > fences[:-1], torch.inf), fences[-1:]]).min()


class RowObjective(Objective):
    """The base of objectives on data: shuffled minibatches, and validation by likelihood.

    Validation losses are winsorised at `outlier_fence`, so that no stray row chooses the weights.
    """

    margin = 0.0
    validation_jobs = (Job("log_prob"),)

    def __init__(
        self, training: Rows, validation: Rows, batch_size: int, redraw: Redraw | None = None
    ) -> None:
        self.training, self.validation = training, validation
        self.batch_size = min(batch_size, len(training.x))
        self._redraw = redraw
        self._queue = torch.empty(0, dtype=torch.long, device=training.x.device)

    def validation_losses(self, flow: CNF) -> Tensor:
        x, context, log_jacobian = self.validation
        losses = -(flow.log_prob(x, context=context) + log_jacobian)
        return losses.minimum(outlier_fence(losses))

    def loss_scale(self, loss: float) -> float:
        return 1.0

    def state_dict(self) -> dict[str, Tensor]:
        return {"queue": self._queue.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._queue = state["queue"].to(self._queue)

    def batch(self, generator: torch.Generator, noise: float = 0.0) -> Rows:
        """Return the next whole batch, with `noise` of its spread replaced by Gaussian noise.

        Whitened rows so keep their mean and covariance, and lose only detail.
        """
        index = self._next_indices(generator)
        rows = self.training.take(index) if self._redraw is None else self._redraw(index, generator)
        if not noise:
            return rows
        blur = torch.empty_like(rows.x).normal_(0, noise, generator=generator)
        return rows._replace(x=blur.add_(rows.x, alpha=math.sqrt(1 - noise**2)))

    def _next_indices(self, generator: torch.Generator) -> Tensor:
        """Cut batches from shuffled epochs laid end to end, so that all have one size."""
        if len(self._queue) < self.batch_size:
            rows, device = len(self.training.x), self._queue.device
            epoch = torch.randperm(rows, generator=generator, device=device)
            self._queue = torch.cat([self._queue, epoch])
        batch, self._queue = self._queue[: self.batch_size], self._queue[self.batch_size :]
        return batch
