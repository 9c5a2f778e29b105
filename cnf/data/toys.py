"""Two-dimensional densities to try a flow on."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator


def _circle(angle: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cos(angle), np.sin(angle)])


def moons(rows: int, rng: Generator) -> np.ndarray:
    """Two interleaved half circles of radius 1, blurred by 0.1."""
    side = rng.choice([-1.0, 1.0], (rows, 1))
    arc = _circle(rng.uniform(0, np.pi, rows)) - [0.5, 0.25]
    return side * arc + rng.normal(0, 0.1, (rows, 2))


def rings(rows: int, rng: Generator) -> np.ndarray:
    """Two equally likely circles of radius 1 and 2, blurred by 0.15."""
    radius = rng.choice([1.0, 2.0], (rows, 1))
    return radius * _circle(rng.uniform(0, 2 * np.pi, rows)) + rng.normal(0, 0.15, (rows, 2))


def eight_gaussians(rows: int, rng: Generator) -> np.ndarray:
    """Eight Gaussians of scale 0.25, evenly spaced on a circle of radius 2."""
    return 2 * _circle(rng.integers(8, size=rows) * np.pi / 4) + rng.normal(0, 0.25, (rows, 2))


def checkerboard(rows: int, rng: Generator) -> np.ndarray:
    """The eight dark squares of a four-by-four board on [-2, 2] x [-2, 2]."""
    across = rng.integers(4, size=rows)
    up = 2 * rng.integers(2, size=rows) + across % 2
    return np.column_stack([across, up]) - 2 + rng.uniform(size=(rows, 2))


TOYS: dict[str, Callable[[int, Generator], np.ndarray]] = {
    toy.__name__: toy for toy in (moons, rings, eight_gaussians, checkerboard)
}
