"""How far a fitted flow's derivatives are from the true density's, beside a kernel estimate's.

python -m benchmarks.true_laplacian [--toys moons] [--rows 10000] [--seed 0]

A flow's Laplacian is exact for the model, which is itself an estimate. Each figure is a root mean
square error on fresh rows, over the root mean square of the true quantity. The flow has the default
settings. The Gaussian kernel's bandwidth is the best for each quantity, chosen by the truth itself.
"""

import argparse
import math

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from benchmarks.report import print_table
from benchmarks.tables import trained
from cnf.data.toys import TOYS

QUANTITIES = {
    "prob": "p",
    "score": "Score",
    "prob_laplacian": "Laplacian of p",
    "log_prob_laplacian": "Laplacian of log p",
}
_FRESH_ROWS, _ROWS_AT_ONCE = 2000, 50


def _arc(count: int, turn: float) -> Tensor:
    angle = turn * (torch.arange(count, dtype=torch.float64) + 0.5) / count
    return torch.stack([angle.cos(), angle.sin()], 1)


_MOON, _RING = _arc(500, math.pi) - torch.tensor([0.5, 0.25]), _arc(500, 2 * math.pi)
_SPOKES = torch.arange(8, dtype=torch.float64) * math.pi / 4
# Each toy is a mixture of equal Gaussians, by the midpoint rule: their centres and their scale.
TRUTHS = {
    "moons": (torch.cat([_MOON, -_MOON]), 0.1),
    "rings": (torch.cat([_RING, 2 * _RING]), 0.15),
    "eight_gaussians": (2 * torch.stack([_SPOKES.cos(), _SPOKES.sin()], 1), 0.25),
}


def mixture(x: Tensor, centres: Tensor, scale: float) -> dict[str, Tensor]:
    """Return the quantities of an even mixture of round Gaussians in the plane, in closed form."""
    parts = []
    for points in x.split(_ROWS_AT_ONCE):
        squares = torch.cdist(points, centres).square() / scale**2
        shares = (-squares / 2).softmax(1)
        prob = (-squares / 2).exp().mean(1) / (2 * math.pi * scale**2)
        score = (shares @ centres - points) / scale**2
        bend = ((shares * squares).sum(1) - 2) / scale**2
        parts.append((prob, score, prob * bend, bend - score.square().sum(1)))
    return dict(zip(QUANTITIES, map(torch.cat, zip(*parts, strict=True)), strict=True))


def relative_error(found: Tensor, truth: Tensor) -> float:
    return float((found - truth).norm() / truth.norm())


def best_kernel_error(x: Tensor, data: Tensor, name: str, truth: Tensor) -> float:
    def error(log_bandwidth: float) -> float:
        return relative_error(mixture(x, data, math.exp(log_bandwidth))[name], truth)

    return minimize_scalar(error, bounds=np.log([0.01, 0.5]), options={"xatol": 0.02}).fun


def measure(toy: str, rows: int, seed: int) -> list[list[str]]:
    rng = np.random.default_rng(seed)
    data, fresh = (torch.from_numpy(TOYS[toy](count, rng)) for count in (rows, _FRESH_ROWS))
    truth = mixture(fresh, *TRUTHS[toy])
    with trained(pd.DataFrame(data.numpy(), columns=["x", "y"]), {}, seed=seed) as run:
        found = run.derivatives(fresh)
    errors = {
        "Flow": [relative_error(getattr(found, name), truth[name]) for name in QUANTITIES],
        "Kernel": [best_kernel_error(fresh, data, name, truth[name]) for name in QUANTITIES],
    }
    return [[toy, method, *(f"{each:.0%}" for each in own)] for method, own in errors.items()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--toys", nargs="+", choices=TRUTHS, default=list(TRUTHS))
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rows = [row for toy in given.toys for row in measure(toy, given.rows, given.seed)]
    print_table(" | ".join(["Density", "Estimate", *QUANTITIES.values()]), rows)


if __name__ == "__main__":
    main()
