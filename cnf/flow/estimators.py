"""Unbiased estimates of a Jacobian's trace from its products with random vectors."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from cnf.checks import whole_number
from cnf.fields.base import Pullback
from solvers.trusted import detach

NOISES = ("rademacher", "gaussian")
"""The choices of an estimator's `noise`."""


@dataclass(frozen=True)
class Estimator:
    """The base of the stochastic trace estimators, which a flow takes as its `trace`."""

    probes: int = 1
    noise: str = "rademacher"

    fewest_probes: ClassVar[int] = 1

    def __post_init__(self) -> None:
        whole_number(f"{type(self).__name__}'s probes", self.probes, least=self.fewest_probes)
        if self.noise not in NOISES:
            raise ValueError(f"noise must be one of {list(NOISES)}, got {self.noise!r}.")

    def draw(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return probes `(probes, *like.shape)`, which the training pass takes as `probe`.

        Args:
            like: The points, whose shape, dtype and device the probes get.
            generator: The source of randomness, or `None` for torch's default.
        """
        probes = like.new_empty((self.probes, *like.shape))
        if self.noise == "gaussian":
            return probes.normal_(generator=generator)
        return probes.bernoulli_(generator=generator) * 2 - 1

    def estimate(self, probes: Tensor, products: Tensor, pullback: Pullback) -> Tensor:
        """Return each sample's trace, given `products = pullback(probes)`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Hutchinson(Estimator):
    """Hutchinson's trace estimator: the mean of v' Df v over random probes v.

    Args:
        probes: The number of probes for each sample. Each takes one Jacobian product.
        noise: `"rademacher"` for random signs, or `"gaussian"`.
    """

    def estimate(self, probes: Tensor, products: Tensor, pullback: Pullback) -> Tensor:
        return (probes * products).sum(-1).mean(0)


@dataclass(frozen=True)
class HutchPlusPlus(Estimator):
    """The Hutch++ trace estimator, which gains most where Df is close to low rank.

    It is exact on the subspace that half of the probes find, and Hutchinson's beyond it.

    Args:
        probes: The number of probes for each sample, at least 2. Each takes 1.5 Jacobian products.
        noise: `"rademacher"` for random signs, or `"gaussian"`.
    """

    probes: int = 2

    fewest_probes: ClassVar[int] = 2

    def estimate(self, probes: Tensor, products: Tensor, pullback: Pullback) -> Tensor:
        half = len(probes) // 2
        # Any basis that ignores the other probes keeps the estimate, and its gradient, unbiased.
        # Differentiating the factorisation would give NaN wherever Df loses rank.
        sketch = detach(products[:half]).permute(1, 2, 0)
        basis = torch.linalg.qr(sketch).Q.permute(2, 0, 1)
        along_basis = pullback(basis)
        overlaps = torch.einsum("pbd,qbd->pqb", probes[half:], basis)
        rest = probes[half:] - torch.einsum("pqb,qbd->pbd", overlaps, basis)
        along_rest = products[half:] - torch.einsum("pqb,qbd->pbd", overlaps, along_basis)
        return (basis * along_basis).sum((0, -1)) + (rest * along_rest).sum(-1).mean(0)
