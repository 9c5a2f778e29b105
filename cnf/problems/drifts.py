"""Drifts b(t, x). `solution` is the density at t from a standard normal; `None` is equilibrium."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from cnf.problems.densities import Gaussian, Known, Product, diffuse_on_grid


class OrnsteinUhlenbeck:
    """b = matrix (centre - x)."""

    def __init__(self, matrix: Sequence[Sequence[float]] | Tensor, centre: Sequence[float]) -> None:
        self.matrix = torch.as_tensor(matrix, dtype=torch.float64)
        self.centre = torch.as_tensor(centre, dtype=torch.float64)

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        centre, matrix = (u.to(x.dtype).to(x.device) for u in (self.centre, self.matrix))
        return (centre - x) @ matrix.T

    def solution(self, diffusion: Tensor, t: float | None) -> Known | None:
        matrix, centre = self.matrix.numpy(), self.centre.numpy()
        if np.linalg.eigvals(matrix).real.min() <= 0:
            return None
        settled = linalg.solve_continuous_lyapunov(matrix, 2 * diffusion.numpy())
        decay = np.zeros_like(matrix) if t is None else linalg.expm(-t * matrix)
        covariance = settled + decay @ (np.eye(len(matrix)) - settled) @ decay.T
        if np.linalg.eigvalsh(covariance).min() <= 1e-12 * np.abs(covariance).max():
            return None  # It has collapsed onto a subspace, and has no density.
        symmetric = torch.from_numpy(covariance + covariance.T) / 2
        return Gaussian(torch.from_numpy(centre - decay @ centre), symmetric)


class DoubleWell:
    """b = (depth (x1 - x1^3), -x2, ..., -xd)."""

    def __init__(self, depth: float = 1.0) -> None:
        self.depth = depth

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        across = x[:, :1]
        return torch.cat([self.depth * (across - across**3), -x[:, 1:]], 1)

    def solution(self, diffusion: Tensor, t: float | None) -> Known | None:
        if diffusion[0, 1:].any() or diffusion[0, 0] <= 0:
            return None  # The first coordinate no longer diffuses by itself.
        rate = float(diffusion[0, 0])
        reach = max(7.0, 2 + (120 * rate / self.depth) ** 0.25)
        points = np.linspace(-reach, reach, 4001)
        first = diffuse_on_grid(lambda x: self.depth * (x**4 / 4 - x**2 / 2), rate, t, points)
        others = len(diffusion) - 1
        if not others:
            return first
        rest = OrnsteinUhlenbeck(torch.eye(others), [0.0] * others).solution(diffusion[1:, 1:], t)
        return Product(first, rest) if isinstance(rest, Gaussian) else None
