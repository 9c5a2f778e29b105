"""Potentials V(x). `ground_energy` takes each coordinate's mass, and is `None` where unknown."""

import torch
from torch import Tensor

# The lowest eigenvalue of -(d^2/dx^2)/2 + x^4. The tests compute it anew on a grid.
_QUARTIC_ENERGY = 0.667986259156


class Harmonic:
    """V = stiffness |x|^2 / 2."""

    def __init__(self, stiffness: float = 1.0) -> None:
        self.stiffness = stiffness

    def __call__(self, x: Tensor) -> Tensor:
        return self.stiffness * x.square().sum(-1) / 2

    def ground_energy(self, masses: Tensor) -> float | None:
        return float((self.stiffness / masses).sqrt().sum() / 2)


class Quartic:
    """V = coefficient (x1^4 + ... + xd^4)."""

    def __init__(self, coefficient: float = 1.0) -> None:
        self.coefficient = coefficient

    def __call__(self, x: Tensor) -> Tensor:
        return self.coefficient * x.pow(4).sum(-1)

    def ground_energy(self, masses: Tensor) -> float | None:
        return _QUARTIC_ENERGY * float((self.coefficient / masses**2).pow(1 / 3).sum())


class Hooke:
    """Two electrons in three dimensions: V = stiffness (r1^2 + r2^2) / 2 + 1 / r12."""

    def __init__(self, stiffness: float = 0.25) -> None:
        self.stiffness = stiffness

    def __call__(self, x: Tensor) -> Tensor:
        separation = torch.linalg.vector_norm(x[..., :3] - x[..., 3:], dim=-1)
        return self.stiffness * x.square().sum(-1) / 2 + 1 / separation

    def ground_energy(self, masses: Tensor) -> float | None:
        return 2.0 if self.stiffness == 0.25 and bool((masses == 1).all()) else None
