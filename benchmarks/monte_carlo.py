"""The references for DW-4 and the eight bosons, by Monte Carlo methods that use no flow.

python -m benchmarks.monte_carlo [--seed 0]
"""

import argparse
import math

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.stats import sem

from benchmarks.report import print_row, print_table

_BATCHES = 40
_BOSONS, _WALKERS, _TIME_STEP, _STEPS_A_BATCH = 8, 2000, 0.01, 200
# The guide is exp(-TRAP sum |x|^2 / 2 - HOLE sum exp(-RANGE r^2)).
_TRAP, _HOLE, _RANGE = 0.68, 0.27, 1.2


def dw4(rng: np.random.Generator, samples: int = 500_000) -> list[float]:
    """Return Z, and its parts with two and with four long pairs, by importance sampling.

    The mean separates, and gives 2 pi. Three points are drawn about the fourth by their own pairs'
    Boltzmann factors, and the three pairs between them make the weight, which is bounded.
    """

    def factor(r: np.ndarray) -> np.ndarray:
        return np.exp(4 * (r - 4) ** 2 - 0.9 * (r - 4) ** 4)

    radii = np.linspace(0, 9, 20_001)
    mass = cumulative_trapezoid(2 * math.pi * radii * factor(radii), radii, initial=0)
    spokes = np.interp(rng.uniform(0, mass[-1], (samples, 3)), mass, radii)
    points = spokes * np.exp(2j * math.pi * rng.random((samples, 3)))
    sides = abs(points - np.roll(points, 1, axis=1))
    weights = 2 * math.pi * mass[-1] ** 3 * factor(sides).prod(1)
    long = (spokes > 4).sum(1) + (sides > 4).sum(1)
    return [weights.mean(), *((weights * (long == count)).mean() for count in (2, 4))]


def guided(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the guide's logarithm, the gradient of that and the local energy, at (n, 8, 2)."""
    norms = np.square(x).sum(2)
    squares = norms[:, :, None] + norms[:, None] - 2 * x @ x.swapaxes(1, 2)
    others, trap = 1 - np.eye(_BOSONS), norms.sum(1) / 2
    holes = _HOLE * np.exp(-_RANGE * squares) * others
    gradient = 2 * _RANGE * (holes.sum(2, keepdims=True) * x - holes @ x) - _TRAP * x
    laplacian = 4 * _RANGE * (holes * (1 - _RANGE * squares)).sum((1, 2)) - 2 * _BOSONS * _TRAP
    potential = trap + 3 * (np.exp(-2 * squares) * others).sum((1, 2)) / 2
    energy = potential - (laplacian + np.square(gradient).sum((1, 2))) / 2
    return -_TRAP * trap - holes.sum((1, 2)) / 2, gradient, energy


def bosons(rng: np.random.Generator) -> np.ndarray:
    """Return each batch's energy by diffusion Monte Carlo, after two batches that settle."""
    x, energies = rng.normal(size=(_WALKERS, _BOSONS, 2)), []
    log_guide, drift, energy = guided(x)
    for _ in range((_BATCHES + 2) * _STEPS_A_BATCH):
        noise = math.sqrt(_TIME_STEP) * rng.normal(size=x.shape)
        moved = x + _TIME_STEP * drift + noise
        new = guided(moved)
        back = x - moved - _TIME_STEP * new[1]
        odds = 2 * (new[0] - log_guide) + (noise**2 - back**2).sum((1, 2)) / (2 * _TIME_STEP)
        taken, before = np.log(rng.random(_WALKERS)) < odds, energy.copy()
        for old, value in zip((x, log_guide, drift, energy), (moved, *new), strict=True):
            old[taken] = value[taken]
        weights = np.exp(-_TIME_STEP * (before + energy) / 2)
        energies.append(np.average(energy, weights=weights))
        teeth = (np.arange(_WALKERS) + rng.random()) * weights.mean()
        kept = weights.cumsum()[:-1].searchsorted(teeth)
        x, log_guide, drift, energy = x[kept], log_guide[kept], drift[kept], energy[kept]
    return np.reshape(energies, (-1, _STEPS_A_BATCH)).mean(1)[2:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    rng = np.random.default_rng(parser.parse_args().seed)
    print_table("Figure | Estimate | Standard error")
    z, *parts = np.array([dw4(rng) for _ in range(4 * _BATCHES)]).T
    print_row("DW-4: log Z", f"{np.log(z.mean()):.4f}", f"{sem(z) / z.mean():.4f}")
    for count, part in zip(("two", "four"), parts, strict=True):
        print_row(f"With {count} long pairs", f"{part.sum() / z.sum():.2%}", f"{sem(part / z):.2%}")
    energies = bosons(rng)
    print_row("Eight bosons: energy", f"{energies.mean():.4f}", f"{sem(energies):.4f}")


if __name__ == "__main__":
    main()
