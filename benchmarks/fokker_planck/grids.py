"""A spectral solver of the Fokker-Planck equation on a box, in one or two dimensions.

It shares no code with the toolkit. Derivatives are those of the sinc interpolant of the values at
the nodes, with zeros beyond the box, and a vanishing viscosity damps the shortest waves.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import linalg
from scipy.integrate import solve_ivp

Coefficients = Callable[[float, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps t and points `(n, dim)` to the drift and the diagonal of D, which broadcast to the same."""

_VISCOSITY_ORDER = 24
_MOST_STRAY_MASS = 1e-6


@dataclass(frozen=True)
class Grid:
    """Evenly spaced nodes: each axis has its lower end, its upper end and its number of nodes."""

    axes: Sequence[tuple[float, float, int]]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(count for _, _, count in self.axes)

    @property
    def spacings(self) -> list[float]:
        return [(upper - lower) / (count - 1) for lower, upper, count in self.axes]

    @property
    def volume(self) -> float:
        """That of one cell."""
        return math.prod(self.spacings)

    @property
    def points(self) -> np.ndarray:
        """All nodes, `(n, dim)`."""
        lines = np.meshgrid(*(np.linspace(*axis) for axis in self.axes), indexing="ij")
        return np.stack(lines, -1).reshape(-1, len(self.axes))


def evolve(
    grid: Grid, coefficients: Coefficients, start: np.ndarray, times: Sequence[float]
) -> np.ndarray:
    """Solve dp/dt = -div(b p) + sum over i of d^2(D_i p)/dx_i^2, and return p as `(times, n)`.

    Args:
        grid: A box at whose edges the density stays negligible.
        coefficients: The drift b and the diffusion D.
        start: The normalised density at t = 0 at the grid's points.
        times: Rising times above 0.

    Raises:
        ValueError: If the box is too small, or the nodes are too few.
    """
    points, shape = grid.points, grid.shape
    operators = [_operators(n, h) for n, h in zip(shape, grid.spacings, strict=True)]

    def rate(t: float, flat: np.ndarray) -> np.ndarray:
        p, change = flat.reshape(shape), np.zeros(shape)
        drift, diffusion = (np.broadcast_to(u, points.shape) for u in coefficients(t, points))
        for axis, (slope, curvature, viscosity) in enumerate(operators):
            b, d = (u[:, axis].reshape(shape) for u in (drift, diffusion))
            change += np.abs(b) * _along(axis, viscosity, p) - _along(axis, slope, b * p)
            if d.any():
                change += _along(axis, curvature, d * p)
        return change.ravel()

    def jacobian(t: float, p: np.ndarray) -> np.ndarray:
        b, d = (np.broadcast_to(u, points.shape) for u in coefficients(t, points))
        slope, curvature, viscosity = operators[0]
        return np.abs(b) * viscosity - slope * b.T + curvature * d.T

    # In one dimension, implicit steps are cheap, and allow any stiffness.
    method = {"method": "BDF", "jac": jacobian} if len(shape) == 1 else {"method": "DOP853"}
    tolerances = {"rtol": 1e-9, "atol": 1e-13 * start.max()}
    solution = solve_ivp(rate, (0, times[-1]), start, t_eval=times, **method, **tolerances)
    if not solution.success:
        raise ValueError(f"The grid's solve failed: {solution.message}")
    for t, p in zip((0, *times), (start, *solution.y.T), strict=True):
        lost, negative = abs(1 - p.sum() * grid.volume), -p.clip(max=0).sum() * grid.volume
        if not max(lost, negative) < _MOST_STRAY_MASS:
            raise ValueError(
                f"At t = {t:g} the grid's mass is off by {lost:.0e}, and {negative:.0e} of it is "
                "negative; widen the box for the first, and add nodes for the second."
            )
    return solution.y.T


def at_rest(grid: Grid, coefficients: Coefficients) -> np.ndarray:
    """Return the stationary density `(n,)` on a few thousand nodes, by inverse iteration."""
    points = grid.points
    drift, diffusion = (np.broadcast_to(u, points.shape) for u in coefficients(0.0, points))
    operator = np.zeros((len(points), len(points)))
    for axis, (count, spacing) in enumerate(zip(grid.shape, grid.spacings, strict=True)):
        slope, curvature, viscosity = (
            reduce(np.kron, [matrix if i == axis else np.eye(n) for i, n in enumerate(grid.shape)])
            for matrix in _operators(count, spacing)
        )
        b, d = drift[:, axis], diffusion[:, axis]
        operator += np.abs(b)[:, None] * viscosity - slope * b + curvature * d
    factors, density = linalg.lu_factor(operator), np.ones(len(points))
    for _ in range(4):
        density = linalg.lu_solve(factors, density)
        density /= density.sum() * grid.volume
    change, negative = (
        np.abs(u).sum() * grid.volume for u in (operator @ density, density.clip(max=0))
    )
    if not max(change, negative) < _MOST_STRAY_MASS:
        raise ValueError(
            f"The grid's mass changes at the rate {change:.0e}, and {negative:.0e} of it is "
            "negative; widen the box for the first, and add nodes for the second."
        )
    return density


def _along(axis: int, matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values @ matrix.T if axis else matrix @ values


def _operators(count: int, spacing: float) -> np.ndarray:
    """Return the matrices of d/dx, d^2/dx^2 and the viscosity along one axis."""
    k = np.arange(1, count)
    signs = (-1.0) ** k
    first, second = np.append(0, signs / k), np.append(-(np.pi**2) / 3, -2 * signs / k**2)
    waves = np.linspace(0, 1, 8 * count + 1)  # as shares of the highest wave number
    viscosity = np.fft.irfft(-np.pi * waves**_VISCOSITY_ORDER)[:count]
    return np.stack(
        [
            linalg.toeplitz(first, -first) / spacing,
            linalg.toeplitz(second) / spacing**2,
            linalg.toeplitz(viscosity) / spacing,
        ]
    )
