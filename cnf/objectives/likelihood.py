"""Maximum likelihood on rows of data, with its regularisers and its warm start."""

import torch
from torch import Tensor

from cnf.flow.estimators import Estimator, Hutchinson
from cnf.flow.model import CNF
from cnf.objectives.flow_matching import matching_loss
from cnf.objectives.rows import Redraw, RowObjective, Rows
from cnf.objectives.team import ALONE, Team


class Likelihood(RowObjective):
    """The mean of -log p + kinetic * integral |f|^2 + jacobian_norm * integral |Df|^2.

    Flow matching takes its place for the share `warm_start` of the training. The rows are blurred
    by `noise` at first, and by none at the end.
    """

    solves = True

    def __init__(
        self,
        training: Rows,
        validation: Rows,
        batch_size: int,
        redraw: Redraw | None = None,
        *,
        kinetic: float = 0.0,
        jacobian_norm: float = 0.0,
        noise: float = 0.0,
        warm_start: float = 0.0,
        pairing: str = "independent",
    ) -> None:
        super().__init__(training, validation, batch_size, redraw)
        self.kinetic, self.jacobian_norm, self.noise = kinetic, jacobian_norm, noise
        self.warm_up, self.pairing = warm_start, pairing

    def loss(
        self, flow: CNF, generator: torch.Generator, spent: float, team: Team = ALONE
    ) -> Tensor:
        batch = self.batch(generator, self.noise * min(1.0, (1 - spent) / (1 - self.warm_up)))
        if spent < self.warm_up:
            return matching_loss(flow, batch, self.pairing, generator, team)
        regularize = self.kinetic > 0 or self.jacobian_norm > 0
        probe = None
        if isinstance(flow.trace, Estimator):
            probe = team.share(flow.trace.draw(batch.x, generator), 1)
        elif regularize:  # the exact norm would cost d times more
            probe = team.share(Hutchinson().draw(batch.x, generator), 1)
        x, context, log_jacobian = batch.take(team.rows(self.batch_size))
        log_prob, kinetic, jacobian_norm = flow(
            x, context=context, probe=probe, regularize=regularize
        )
        losses = -(log_prob + log_jacobian)
        if regularize:
            losses = losses + self.kinetic * kinetic + self.jacobian_norm * jacobian_norm
        return losses.sum() / self.batch_size
