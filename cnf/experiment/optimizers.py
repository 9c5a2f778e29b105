"""What the optimisers share, and Adam.

They are no `torch.optim.Optimizer`, since making one imports torch's compiler: two seconds that a
short training would feel.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam

from cnf._torch_compat import foreach_mul_

Moments = dict[str, Tensor]


class Optimizer(ABC):
    """Weight decay is decoupled from the gradient, and spares vectors such as biases."""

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
        if self.weight_decay:
            matrices = [weight for weight in self.weights if weight.ndim > 1]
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
