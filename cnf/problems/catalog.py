"""The built-in drifts b(t, x), potentials V(x) and unnormalised log-densities, with their answers.

A drift's `solution` is the density at time t from a standard normal, or at equilibrium for t None.
A potential's `ground_energy` takes each coordinate's mass. Both are None where unknown.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from cnf.fields.box import Bounds, Box, units_of
from cnf.objectives.constants import constant_like
from cnf.problems.densities import Gaussian, Known, Product, diffuse_on_grid

# The lowest eigenvalue of -(d^2/dx^2)/2 + x^4. The tests compute it anew on a grid.
_QUARTIC_ENERGY = 0.667986259156


@dataclass(frozen=True)
class OnFlatPoints:
    """A built-in function of x, or of t and x, for points with several axes."""

    function: Callable

    def __call__(self, *arguments: Tensor) -> Tensor:
        *t, x = arguments
        result = self.function(*t, x.flatten(1))
        return result.reshape(x.shape) if t else result


def built_in(function: Callable) -> Callable:
    """Return the function inside an `OnFlatPoints`, or any other as it is."""
    return function.function if isinstance(function, OnFlatPoints) else function


class OrnsteinUhlenbeck:
    """The Ornstein-Uhlenbeck drift, b = matrix (centre - x)."""

    def __init__(self, matrix: Sequence[Sequence[float]] | Tensor, centre: Sequence[float]) -> None:
        self.matrix = torch.as_tensor(matrix, dtype=torch.float64)
        self.centre = torch.as_tensor(centre, dtype=torch.float64)

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        centre, matrix = (constant_like(u, x) for u in (self.centre, self.matrix))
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
    """The double-well drift, b = (depth (x1 - x1^3), -x2, ..., -xd)."""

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


class Harmonic:
    """The harmonic oscillator, V = stiffness |x|^2 / 2."""

    def __init__(self, stiffness: float = 1.0) -> None:
        self.stiffness = stiffness

    def __call__(self, x: Tensor) -> Tensor:
        return self.stiffness * x.square().sum(-1) / 2

    def ground_energy(self, masses: Tensor) -> float | None:
        return float((self.stiffness / masses).sqrt().sum() / 2)


class Quartic:
    """The quartic oscillator, V = coefficient (x1^4 + ... + xd^4)."""

    def __init__(self, coefficient: float = 1.0) -> None:
        self.coefficient = coefficient

    def __call__(self, x: Tensor) -> Tensor:
        return self.coefficient * x.pow(4).sum(-1)

    def ground_energy(self, masses: Tensor) -> float | None:
        return _QUARTIC_ENERGY * float((self.coefficient / masses**2).pow(1 / 3).sum())


class Hooke:
    """Hooke's atom, of two electrons in space: V = stiffness (r1^2 + r2^2) / 2 + 1 / r12."""

    def __init__(self, stiffness: float = 0.25) -> None:
        self.stiffness = stiffness

    def __call__(self, x: Tensor) -> Tensor:
        separation = torch.linalg.vector_norm(x[..., :3] - x[..., 3:], dim=-1)
        return self.stiffness * x.square().sum(-1) / 2 + 1 / separation

    def ground_energy(self, masses: Tensor) -> float | None:
        return 2.0 if self.stiffness == 0.25 and bool((masses == 1).all()) else None


class GaussianMixture:
    """An unnormalised Gaussian mixture: log sum_k weights_k exp(-|x - means_k|^2 / (2 scale^2)).

    In a `space`, each bump is wrapped round the periodic coordinates, and cut off at the walls.
    """

    space: Box | None = None

    def __init__(
        self, means: Sequence[Sequence[float]], scale: float, weights: Sequence[float] | None = None
    ) -> None:
        self.means, self.scale = torch.tensor(means, dtype=torch.float64), scale
        self.weights = torch.tensor(weights or [1.0] * len(means), dtype=torch.float64)

    def __call__(self, x: Tensor) -> Tensor:
        log_weights = constant_like(self.weights.log(), x)
        return (log_weights + self._log_bumps(x)).logsumexp(-1)

    @property
    def log_z(self) -> float:
        volume = self.means.shape[1] * math.log(2 * math.pi * self.scale**2) / 2
        ends = self._ends(self.means)
        low, high = ((end - self.means) / self.scale for end in (ends.lower, ends.upper))
        # By symmetry, the stretch between the walls can be taken in the lower tail, which is exact.
        less, more = map(torch.special.log_ndtr, (low.minimum(-high), high.minimum(-low)))
        inside = (more + (-(less - more).expm1()).log()).where(ends.walled, 0).sum(1)
        return float((self.weights.log() + inside).logsumexp(0)) + volume

    def mode_fractions(self, x: Tensor) -> list[float]:
        """Return the fraction of the points that lies nearest to each mean."""
        nearest = self._log_bumps(x).argmax(-1)
        return (nearest.bincount(minlength=len(self.means)) / len(x)).tolist()

    def _log_bumps(self, x: Tensor) -> Tensor:
        offsets = x[..., None, :] - constant_like(self.means, x)
        if self.space is None or not any(self.space.periodic):
            return (offsets / self.scale).square().sum(-1) / -2
        ends, unit = self._ends(x), min(compress(units_of(self.space), self.space.periodic))
        most = math.ceil(1.5 * self.scale / unit)  # The images reach nine standard deviations.
        turns = torch.arange(-most, most + 1, device=x.device)[:, None]
        images = (ends.shortest(offsets)[..., None, :] + turns * ends.length) / self.scale
        exponents = (images.square() / -2).where(ends.periodic | (turns == 0), -math.inf)
        return exponents.logsumexp(-2).sum(-1)

    def _ends(self, like: Tensor) -> Bounds:
        return Bounds(self.space or Box([None] * self.means.shape[1], None), like)
