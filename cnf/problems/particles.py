"""The built-in energy of a system of particles, and its Boltzmann density."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cnf.objectives.constants import constant_like

PairEnergy = Callable[[Tensor], Tensor]
"""The energy of each pair, from its distance."""


class ParticleEnergy:
    """The energy of points `(batch, particles, dim)`: a trap, a tether, Coulomb's law and pairs.

    The trap is omega^2 |x|^2 / 2 for each particle, and the tether is its stiffness times half the
    squared norm of their mean. Charges q and q' at a distance r have q q' / r, nuclei included.
    """

    def __init__(
        self,
        omega: float,
        tether: float,
        charges: Sequence[float],
        nuclei: Sequence[Sequence[float]],
        nuclear_charges: Sequence[float],
        pair: PairEnergy | None,
    ) -> None:
        self.omega, self.tether, self.pair = omega, tether, pair
        self.charges = torch.tensor([*charges, *nuclear_charges], dtype=torch.float64)
        self.nuclei = torch.tensor(nuclei, dtype=torch.float64)

    def __call__(self, x: Tensor) -> Tensor:
        energy = (
            self.omega**2 * x.square().sum((1, 2)) + self.tether * x.mean(1).square().sum(1)
        ) / 2
        if self.pair is not None:
            energy = energy + self.pair(pair_distances(x)).sum(1)
        if not self.charges.any():
            return energy
        if len(self.nuclei):
            x = torch.cat([x, constant_like(self.nuclei, x).expand(len(x), -1, -1)], 1)
        first, second = torch.triu_indices(x.shape[1], x.shape[1], 1, device="cpu")
        products = constant_like(self.charges[first] * self.charges[second], x)
        return energy + (products / pair_distances(x).where(products != 0, 1)).sum(1)


def pair_distances(x: Tensor) -> Tensor:
    """Return the distances of the pairs i < j, `(batch, pairs)`, in the order of `triu_indices`."""
    first, second = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    return torch.linalg.vector_norm(x[:, first] - x[:, second], dim=-1)


@dataclass(frozen=True)
class GaussianPair:
    """The pair energy strength exp(-r^2 / (2 width^2))."""

    strength: float
    width: float

    def __call__(self, r: Tensor) -> Tensor:
        return self.strength * torch.exp(-0.5 * (r / self.width).square())


@dataclass(frozen=True)
class PolynomialPair:
    """The pair energy quadratic (r - distance)^2 + quartic (r - distance)^4."""

    quadratic: float
    quartic: float
    distance: float

    def __call__(self, r: Tensor) -> Tensor:
        square = (r - self.distance).square()
        return square * (self.quadratic + self.quartic * square)


@dataclass(frozen=True)
class Boltzmann:
    """The unnormalised log-density -energy / temperature."""

    energy: Callable[[Tensor], Tensor]
    temperature: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.energy(x) / -self.temperature
