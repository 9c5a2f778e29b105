"""SOAP: Adam in the eigenbases of each weight matrix's gradient statistics.

After Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024). Losses whose noise
vanishes at the solution, as those of PDEs do, are limited by conditioning, which this repairs.
"""

import torch
from torch import Tensor

from cnf._torch_compat import (
    foreach_add_,
    foreach_addcmul_,
    foreach_div,
    foreach_lerp_,
    foreach_mul_,
    foreach_sqrt,
)
from cnf.experiment.optimizers import Moments, Optimizer

# A short memory lets the steps keep their size while the gradients fall by orders of magnitude.
_MEMORY = 0.95
_REFRESH_EVERY = 20
_LONGEST_SIDE = 256  # A longer side keeps its own axes: its eigenvectors would cost too much.
# The names of each side's basis, and of the statistic whose eigenvectors those are.
_SIDES = {"left": "left_statistic", "right": "right_statistic"}


class Soap(Optimizer):
    def _no_moments(self, weight: Tensor) -> Moments:
        shape = _as_matrix(weight).shape
        moments = {"mean": weight.new_zeros(shape), "square": weight.new_zeros(shape)}
        for (side, statistic), length in zip(_SIDES.items(), shape, strict=True):
            if 1 < length <= _LONGEST_SIDE:
                moments[statistic] = weight.new_zeros(length, length)
                moments[side] = _identity(moments[statistic])
        return moments

    def _move(self, gradients: list[Tensor], learning_rate: float) -> None:
        pairs = list(zip(map(_as_matrix, gradients), self.moments, strict=True))
        rotated = [_rotate(gradient, moments) for gradient, moments in pairs]
        means, squares = self._each("mean"), self._each("square")
        foreach_lerp_(means, rotated, 1 - self.momentum)
        foreach_mul_(squares, _MEMORY)
        foreach_addcmul_(squares, rotated, rotated, 1 - _MEMORY)
        roots = foreach_sqrt(squares)
        foreach_add_(roots, 1e-12)
        updates = [
            _rotate(scaled, moments, back=True).view(weight.shape)
            for scaled, moments, weight in zip(
                foreach_div(means, roots), self.moments, self.weights, strict=True
            )
        ]
        correction = (1 - _MEMORY**self.steps) ** 0.5 / (1 - self.momentum**self.steps)
        foreach_add_(self.weights, updates, alpha=-learning_rate * correction)
        for gradient, moments in pairs:
            for statistic, rows in zip(_SIDES.values(), (gradient, gradient.T), strict=True):
                if statistic in moments:
                    moments[statistic].addmm_(rows, rows.T, beta=_MEMORY, alpha=1 - _MEMORY)
            if self.steps % _REFRESH_EVERY == 0:
                _refresh(moments)


def _refresh(moments: Moments) -> None:
    """Move to new eigenbases, and carry Adam's moments over to them."""
    changes = {}
    for side in _SIDES.keys() & moments.keys():
        statistic = moments[_SIDES[side]]
        size = statistic.trace().clamp(min=torch.finfo(statistic.dtype).tiny)
        basis = torch.linalg.eigh(statistic / size + 1e-7 * _identity(statistic)).eigenvectors
        changes[side] = moments[side].T @ basis
        moments[side] = basis.contiguous()  # as a checkpoint gives it back, for the same rounding
    moments["mean"] = _rotate(moments["mean"], changes)
    moments["square"] = _rotate(moments["square"], {s: c.square() for s, c in changes.items()})


def _rotate(matrix: Tensor, bases: Moments, *, back: bool = False) -> Tensor:
    if "left" in bases:
        matrix = (bases["left"] if back else bases["left"].T) @ matrix
    if "right" in bases:
        matrix = matrix @ (bases["right"].T if back else bases["right"])
    return matrix


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(len(tensor) if tensor.ndim else 1, -1)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=like.dtype, device=like.device)
