"""The race's cases: float32 tanh networks in 8 steps of RK4, from a standard normal base."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

STEPS = 8


class Case(NamedTuple):
    dim: int
    hidden: tuple[int, ...]
    batch: int

    def build(self, device: str) -> tuple[nn.Sequential, Tensor]:
        """Return the vector field and the points, which are the same on every device."""
        torch.manual_seed(0)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((self.dim, *self.hidden, self.dim)):
            linear = nn.Linear(inputs, outputs)
            nn.init.normal_(linear.weight, std=inputs**-0.5)
            layers += [linear, nn.Tanh()]
        return nn.Sequential(*layers[:-1]).to(device), torch.randn(self.batch, self.dim).to(device)

    def flops(self, job: str) -> int:
        """Count the operations of the matrix products that the closed forms cannot do without.

        A gradient takes two more products for each one. Recomputation is not counted.
        """
        products = [a * b for a, b in pairwise((self.dim, *self.hidden, self.dim))]
        between = sum(products[1:-1])
        divergence = {1: self.hidden[0], 2: between}.get(len(self.hidden), self.dim * between)
        evaluation = (sum(products) + divergence) * (self.dim + 2)
        if len(self.hidden) > 2:  # Jets along the axes of z need no columns of the Jacobian.
            rows = 1 + 2 * self.dim + self.dim * (self.dim + 1) // 2
            evaluation = min(evaluation, sum(products) * rows)
        value = 2 * evaluation * self.batch * 4 * STEPS
        return 3 * value if job == "train" else value


CASES = {
    "small": Case(2, (32,), 4096),
    "deep": Case(2, (64, 64, 64), 512),
    "medium": Case(8, (64, 64), 512),
    "wide": Case(32, (128, 128), 32),
}
