"""Minibatches and the validation loss, for the objectives that fit rows of data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.fields.box import Box
from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from cnf.objectives.box_rows import BoxedRows

_FENCE_NATS, _FENCE_SPREADS = 10.0, 3.0


class Rows(NamedTuple):
    """Rows of data in the flow's space, with the log-Jacobian that leads to the table's units."""

    x: Tensor
    context: Tensor | None
    log_jacobian: Tensor
    weights: Tensor | None = None
    """How much each row counts, with a mean of 1 over all of them."""
    t: Tensor | None = None

    def take(self, index: Tensor | slice) -> "Rows":
        return Rows._make(None if part is None else part[index] for part in self)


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
    Weighted rows are drawn in proportion, so that a batch's rows count alike and none is wasted.
    """

    margin = 0.0
    draws_by_weight = True
    validation_jobs = (Job("log_prob"),)

    def __init__(
        self, training: Rows, validation: Rows, batch_size: int, redraw: Redraw | None = None
    ) -> None:
        self.training, self.validation = training, validation
        self.batch_size = min(batch_size, len(training.x))
        self._redraw = redraw
        self._boxed: BoxedRows | None = None
        self.estimates_validation = False
        """Whether validation takes the flow's `trace`, with fixed probes, for the exact one."""
        self._queue = torch.empty(0, dtype=torch.long, device=training.x.device)

    def validation_losses(self, flow: CNF) -> Tensor:
        x, context, log_jacobian, weights, _ = self.validation
        if self.estimates_validation:
            fixed = torch.Generator(x.device).manual_seed(0)
            log_prob = flow(x, context=context, regularize=False, generator=fixed).log_prob
        else:
            log_prob = flow.log_prob(x, context=context)
        losses = -(log_prob + log_jacobian)
        losses = losses.minimum(outlier_fence(losses))
        return losses if weights is None else losses * weights

    def loss_scale(self, loss: float) -> float:
        return 1.0

    def state_dict(self) -> dict[str, Tensor]:
        return {"queue": self._queue.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._queue = state["queue"].to(self._queue)

    def batch(
        self, generator: torch.Generator, noise: float = 0.0, space: Box | None = None
    ) -> Rows:
        """Return the next whole batch, with `noise` of its spread replaced by Gaussian noise.

        Whitened rows so keep their mean and covariance, and lose only detail. In the closed
        coordinates of a `space` the noise is added, and wrapped or folded.
        """
        index = self._next_indices(generator)
        rows = self.training.take(index) if self._redraw is None else self._redraw(index, generator)
        if not noise:
            return rows
        blur = torch.empty_like(rows.x).normal_(0, noise, generator=generator)
        x, boxed = blur.add(rows.x, alpha=math.sqrt(1 - noise**2)), self.boxed(space)
        return rows._replace(x=x if boxed is None else boxed.blurred(rows.x, blur, x))

    def boxed(self, space: Box | None) -> BoxedRows | None:
        """Return the training rows' geometry in a flow's space, if it has one."""
        if space is not None and (self._boxed is None or self._boxed.space != space):
            self._boxed = BoxedRows(space, self.training.x)
        return None if space is None else self._boxed

    def _next_indices(self, generator: torch.Generator) -> Tensor:
        """Cut batches from shuffled epochs laid end to end, so that all have one size."""
        if len(self._queue) < self.batch_size:
            rows, device = len(self.training.x), self._queue.device
            epoch = torch.randperm(rows, generator=generator, device=device)
            if self.training.weights is not None and self.draws_by_weight:
                epoch = _systematic_resample(self.training.weights, generator)[epoch]
            self._queue = torch.cat([self._queue, epoch])
        batch, self._queue = self._queue[: self.batch_size], self._queue[self.batch_size :]
        return batch


def _systematic_resample(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Return as many row numbers, each as often as its weight says to within one."""
    ends = weights.double().cumsum(0)
    offset = ends.new_empty(1).uniform_(generator=generator)
    marks = torch.arange(len(ends), device=ends.device) + offset
    return torch.searchsorted(ends, marks * (ends[-1] / len(ends))).clamp(max=len(ends) - 1)
