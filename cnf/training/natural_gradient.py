"""Descent by the natural gradient, which physics knows as stochastic reconfiguration.

A step is the least change of the weights that changes log p, at a batch of points, by what the
objective asks. For a ground state that is a step in imaginary time.
"""

import math

import torch
from torch import Tensor

from cnf.objectives.base import EquationObjective
from cnf.training import distributed
from cnf.training.optimizers import Moments, Optimizer
from cnf.training.sample_gradients import sample_gradients
from cnf.training.trainer import BadBatchError, Descent

_DAMPING = 2.5e-4  # times the squared number of coordinates, as a gradient's square grows
_TRUST = 0.2  # the most that a step changes log p, as a root mean square
_LONGEST = 5.0  # of a sample's gradient, in units of the median one
# Tighter clipping leaves the rare places unlearnt, such as where two electrons meet.
_MOST_DEVIATIONS = 30.0


class NaturalGradient(Optimizer):
    """Damped least squares that starts from the last step, which so remembers earlier batches."""

    def solve(
        self, jacobian: Tensor, wanted: Tensor, damping: float, radius: float
    ) -> list[Tensor]:
        """Return the direction that changes log p by `wanted`, or by `radius` if that is less.

        Both are measured by their root mean square over the batch.
        """
        n, size = jacobian.shape
        start = self.momentum * torch.cat([last.flatten() for last in self._each("direction")])
        rest, tall = wanted - jacobian @ start, n > size
        gram = (jacobian.T @ jacobian if tall else jacobian @ jacobian.T).double()
        # Damping must also outweigh the rounding of that product.
        gram.diagonal().add_(damping * n + torch.finfo(jacobian.dtype).eps * gram.trace())
        root = torch.linalg.cholesky_ex(gram).L
        solved = (jacobian.T @ rest if tall else rest).double()[:, None].cholesky_solve(root)
        solved = solved[:, 0].to(start)
        direction = start + (solved if tall else jacobian.T @ solved)
        change = (jacobian @ direction).square().mean().sqrt()
        direction = direction * (radius / change).clamp(max=1)
        pieces = direction.split([weight.numel() for weight in self.weights])
        return [piece.view_as(weight) for piece, weight in zip(pieces, self.weights, strict=True)]

    def _no_moments(self, weight: Tensor) -> Moments:
        return {"direction": torch.zeros_like(weight)}

    def _move(self, gradients: list[Tensor], learning_rate: float) -> None:
        for weight, direction, moments in zip(self.weights, gradients, self.moments, strict=True):
            weight.add_(direction, alpha=learning_rate)
            moments["direction"] = direction.clone()


class NaturalDescent(Descent):
    """Takes natural-gradient steps within a trust region, on costs whose outliers are clipped."""

    objective: EquationObjective
    _optimizer: NaturalGradient

    def step(self, learning_rate: float, spent: float) -> float:
        with self.in_step():
            found = self.objective.costs(self.flow, self._generator, spent, self.group)
            jacobian = sample_gradients(self.flow, found.points)
        rows = self._whole(torch.cat([jacobian, found.costs[:, None], found.losses[:, None]], 1))
        jacobian, costs, losses = rows[:, :-2], rows[:, -2], rows[:, -1]
        # Beside a node, one sample's gradient would outweigh all the others'.
        lengths = jacobian.norm(dim=1)
        shares = (_LONGEST * lengths.median() / lengths).nan_to_num(1, 1).clamp(max=1)
        wanted, weights = -winsorized(costs), shares.square() / shares.square().sum()
        jacobian, wanted = jacobian - weights @ jacobian, wanted - weights @ wanted
        radius = _TRUST / max(learning_rate, 1e-12)
        damping = _DAMPING * math.prod(self.flow.event_shape) ** 2
        jacobian, wanted = jacobian * shares[:, None], wanted * shares
        direction = self._optimizer.solve(jacobian, wanted, damping, radius)
        size = torch.stack([part.norm() for part in direction]).sum()
        loss, finite = torch.stack([losses.mean(), (size + losses.mean()).isfinite()]).tolist()
        if not finite:
            raise BadBatchError("the loss or its gradient was not finite")
        self._optimizer.step(direction, learning_rate)
        return loss

    def _whole(self, rows: Tensor) -> Tensor:
        """Return the rows of all processes."""
        if self.group.size == 1:
            return rows
        whole = rows.new_zeros(self.objective.batch_size, rows.shape[1])
        whole[self.group.rows(len(whole))] = rows
        distributed.all_reduce(self.group, [whole])
        return whole


def winsorized(costs: Tensor) -> Tensor:
    """Return costs that lie no further from their median than so many mean deviations."""
    centre = costs.median()
    reach = _MOST_DEVIATIONS * (costs - centre).abs().mean()
    return costs.clamp(centre - reach, centre + reach)
