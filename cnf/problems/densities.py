"""Exactly known densities, in float64 on the CPU, to hold a flow against."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from scipy import sparse, special
from scipy.integrate import solve_ivp
from torch import Tensor


class Known(Protocol):
    def log_prob(self, x: Tensor) -> Tensor: ...

    def sample(self, n: int, generator: torch.Generator) -> Tensor: ...


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    covariance: Tensor

    def log_prob(self, x: Tensor) -> Tensor:
        return torch.distributions.MultivariateNormal(self.mean, self.covariance).log_prob(x)

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        noise = torch.randn(n, len(self.mean), dtype=torch.float64, generator=generator)
        return self.mean + noise @ torch.linalg.cholesky(self.covariance).T


@dataclass(frozen=True)
class OnGrid:
    """A density of one coordinate, whose logarithm is linear between evenly spaced points."""

    points: np.ndarray
    log_density: np.ndarray

    def log_prob(self, x: Tensor) -> Tensor:
        return torch.from_numpy(np.interp(x[:, 0].numpy(), self.points, self.log_density))

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        density = np.exp(self.log_density)
        below = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
        shares = torch.rand(n, 1, dtype=torch.float64, generator=generator).numpy()
        return torch.from_numpy(np.interp(shares * below[-1], below, self.points))


@dataclass(frozen=True)
class Product:
    """The first coordinate follows `first`, and the others follow `rest` independently."""

    first: OnGrid
    rest: Gaussian

    def log_prob(self, x: Tensor) -> Tensor:
        return self.first.log_prob(x[:, :1]) + self.rest.log_prob(x[:, 1:])

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.cat([self.first.sample(n, generator), self.rest.sample(n, generator)], 1)


def diffuse_on_grid(
    energy: Callable[[np.ndarray], np.ndarray],
    diffusion: float,
    t: float | None,
    points: np.ndarray,
) -> OnGrid:
    """Solve the equation with drift -energy' from a standard normal; to equilibrium if t is None.

    Scharfetter-Gummel fluxes between the cells keep the mass and the equilibrium exact.
    """
    spacing = points[1] - points[0]
    log_density = -energy(points) / diffusion
    if t is not None:
        rise, rate = np.diff(energy(points)) / diffusion, diffusion / spacing**2
        right, left = rate / special.exprel(rise), rate / special.exprel(-rise)
        leaving = np.append(right, 0) + np.append(0, left)
        change = sparse.diags_array([right, -leaving, left], offsets=[-1, 0, 1], format="csc")
        start = np.exp(-(points**2) / 2)
        options = {"method": "BDF", "jac": change, "rtol": 1e-8, "atol": 1e-14, "t_eval": [t]}
        density = solve_ivp(lambda _, p: change @ p, (0, t), start, **options).y[:, 0]
        log_density = np.log(density.clip(1e-300))
    return OnGrid(points, log_density - special.logsumexp(log_density) - np.log(spacing))
