"""The optimisers: Adam and SOAP, with decoupled weight decay.

They are no `torch.optim.Optimizer`, since making one imports torch's compiler: two seconds that a
short training would feel.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

from cnf._torch_compat import (
    foreach_add_,
    foreach_addcmul_,
    foreach_div,
    foreach_lerp_,
    foreach_mul_,
    foreach_sqrt,
)

Moments = dict[str, Tensor]

# SOAP's short memory keeps its steps' size while the gradients fall by orders of magnitude.
_BETA2 = 0.95
_REFRESH_EVERY = 20
_LONGEST_SIDE = 256  # A longer side keeps its own axes: its eigenvectors would cost too much.
# The names of each side's basis, and of the statistic whose eigenvectors those are.
_SIDES = {"left": "left_statistic", "right": "right_statistic"}


class Optimizer(ABC):
    """A first-order optimiser. Its weight decay is decoupled, and spares vectors such as biases."""

    def __init__(
        self, weights: Iterable[Tensor], *, momentum: float = 0.9, weight_decay: float = 0.0
    ) -> None:
        self.weights, self.momentum, self.weight_decay = list(weights), momentum, weight_decay
        self.reset()

    def reset(self) -> None:
        """Forget all gradients so far."""
        self.steps, self.moments = 0, [self._no_moments(weight) for weight in self.weights]

    @torch.no_grad()
    def step(self, gradients: list[Tensor], learning_rate: float) -> None:
        matrices = [weight for weight in self.weights if weight.ndim > 1]
        if self.weight_decay and matrices:
            foreach_mul_(matrices, max(1 - learning_rate * self.weight_decay, 0.0))
        self.steps += 1
        self._move(gradients, learning_rate)

    def _each(self, name: str) -> list[Tensor]:
        return [moments[name] for moments in self.moments]

    @abstractmethod
    def _no_moments(self, weight: Tensor) -> Moments: ...

    @abstractmethod
    def _move(self, gradients: list[Tensor], learning_rate: float) -> None: ...


class Adam(Optimizer):
    """Adam, by torch's fused implementation."""

    def _no_moments(self, weight: Tensor) -> Moments:
        mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
        return {"mean": mean, "square": square, "steps": weight.new_zeros((), dtype=torch.float32)}

    def _move(self, gradients: list[Tensor], learning_rate: float) -> None:
        adam(
            self.weights,
            gradients,
            self._each("mean"),
            self._each("square"),
            [],
            self._each("steps"),
            fused=True,
            amsgrad=False,
            beta1=self.momentum,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )


class Soap(Optimizer):
    """SOAP: Adam in the eigenbases of each weight matrix's gradient statistics.

    After Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024). Losses whose
    noise vanishes at the solution, as those of PDEs do, are limited by conditioning, which this
    repairs.
    """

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
        foreach_mul_(squares, _BETA2)
        foreach_addcmul_(squares, rotated, rotated, 1 - _BETA2)
        roots = foreach_sqrt(squares)
        foreach_add_(roots, 1e-12)
        updates = [
            _rotate(scaled, moments, back=True).view(weight.shape)
            for scaled, moments, weight in zip(
                foreach_div(means, roots), self.moments, self.weights, strict=True
            )
        ]
        correction = (1 - _BETA2**self.steps) ** 0.5 / (1 - self.momentum**self.steps)
        foreach_add_(self.weights, updates, alpha=-learning_rate * correction)
        for gradient, moments in pairs:
            for statistic, rows in zip(_SIDES.values(), (gradient, gradient.T), strict=True):
                if statistic in moments:
                    moments[statistic].addmm_(rows, rows.T, beta=_BETA2, alpha=1 - _BETA2)
            if self.steps % _REFRESH_EVERY == 0:
                _refresh(moments)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "soap": Soap}


def _refresh(moments: Moments) -> None:
    """Move to new eigenbases, and carry Adam's moments over to them."""
    changes = {}
    for side in _SIDES.keys() & moments.keys():
        statistic = moments[_SIDES[side]]
        size = statistic.trace().clamp(min=torch.finfo(statistic.dtype).tiny)
        try:
            basis = torch.linalg.eigh(statistic / size + 1e-7 * _identity(statistic)).eigenvectors
        except torch.linalg.LinAlgError:  # as on repeated eigenvalues; the old basis still serves
            continue
        basis = basis.where(basis.isfinite().all(), moments[side])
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
