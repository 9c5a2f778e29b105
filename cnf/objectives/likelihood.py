"""Maximum likelihood on rows of data, with FFJORD's two optional regularisers."""

from typing import NamedTuple

import torch
from torch import Tensor

from cnf.flow.estimators import Hutchinson
from cnf.flow.model import CNF


class Rows(NamedTuple):
    """Points in the flow's space, and what their log-density gains in the table's units."""

    x: Tensor
    context: Tensor | None
    log_jacobian: Tensor

    def take(self, index: Tensor) -> "Rows":
        context = None if self.context is None else self.context[index]
        return Rows(self.x[index], context, self.log_jacobian[index])


class Likelihood:
    """The mean of -log p + kinetic * integral |f|^2 + jacobian_norm * integral |Df|^2."""

    margin = 0.0
    warm_up = 0.0

    def __init__(
        self,
        training: Rows,
        validation: Rows,
        batch_size: int,
        *,
        kinetic: float = 0.0,
        jacobian_norm: float = 0.0,
    ) -> None:
        self.training, self.validation = training, validation
        self.batch_size = min(batch_size, len(training.x))
        self.kinetic, self.jacobian_norm = kinetic, jacobian_norm
        self._queue = torch.empty(0, dtype=torch.long, device=training.x.device)

    def loss(self, flow: CNF, generator: torch.Generator, spent: float) -> Tensor:
        x, context, log_jacobian = self.training.take(self._next_batch(generator))
        regularize = self.kinetic > 0 or self.jacobian_norm > 0
        probe = None
        if regularize and flow.trace == "exact":  # the exact norm would cost d times more
            probe = Hutchinson().draw(x, generator)
        log_prob, kinetic, jacobian_norm = flow(
            x, context=context, probe=probe, regularize=regularize, generator=generator
        )
        losses = -(log_prob + log_jacobian)
        if regularize:
            losses = losses + self.kinetic * kinetic + self.jacobian_norm * jacobian_norm
        return losses.mean()

    def validation_losses(self, flow: CNF) -> Tensor:
        x, context, log_jacobian = self.validation
        return -(flow.log_prob(x, context=context) + log_jacobian)

    def nat(self, loss: float) -> float:
        return 1.0

    def state_dict(self) -> dict[str, Tensor]:
        return {"queue": self._queue.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._queue = state["queue"].to(self._queue)

    def _next_batch(self, generator: torch.Generator) -> Tensor:
        """Deal from shuffled epochs laid end to end: batches of one size compile only once."""
        if len(self._queue) < self.batch_size:
            rows, device = len(self.training.x), self._queue.device
            epoch = torch.randperm(rows, generator=generator, device=device)
            self._queue = torch.cat([self._queue, epoch])
        batch, self._queue = self._queue[: self.batch_size], self._queue[self.batch_size :]
        return batch
