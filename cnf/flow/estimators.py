"""Unbiased estimates of a Jacobian's trace from its products with random vectors."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.directions import axes
from cnf.fields.base import Pullback
from solvers.checks import whole_number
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
        device = like.device if generator is None else generator.device
        probes = like.new_empty((self.probes, *like.shape), device=device)
        if self.noise == "gaussian":
            return probes.normal_(generator=generator).to(like.device)
        return probes.bernoulli_(generator=generator).to(like.device) * 2 - 1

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

    It is exact on the subspace that half of the probes find, and Hutchinson's beyond it. A flow
    finds that subspace once for each block, since one that followed Df would turn abruptly wherever
    its sketch loses rank, and stall adaptive steps.

    Args:
        probes: The number of probes for each sample, at least 2. Each takes one Jacobian product.
        noise: `"rademacher"` for random signs, or `"gaussian"`.
    """

    probes: int = 2

    fewest_probes: ClassVar[int] = 2

    def estimate(self, probes: Tensor, products: Tensor, pullback: Pullback) -> Tensor:
        aimed = self._aimed(probes, pullback)
        return (aimed * pullback(aimed)).sum(-1).mean(0)

    def _aimed(self, probes: Tensor, pullback: Pullback) -> Tensor:
        """Return probes with which Hutchinson's estimate is this one: a basis, then the rest."""
        half = len(probes) // 2
        # Any basis that ignores the other probes keeps the estimate, and its gradient, unbiased.
        # Differentiating the factorisation would give NaN wherever Df loses rank.
        with torch.no_grad():  # Random signs often coincide, so they are made independent first.
            basis = _orthonormal(pullback(_orthonormal(probes[:half])))
        overlaps = torch.einsum("pbd,qbd->pqb", probes[half:], basis)
        rest = probes[half:] - torch.einsum("pqb,qbd->pbd", overlaps, basis)
        return torch.cat([basis, rest / len(rest) ** 0.5]) * (len(basis) + len(rest)) ** 0.5


def _orthonormal(vectors: Tensor) -> Tensor:
    """Return each sample's orthonormal vectors, `(k, batch, dim)`, whose span holds the given.

    These are Householder's reflections. On CUDA, `torch.linalg.qr` would loop over the samples.
    """
    rest, normals = detach(vectors), []
    basis = axes(rest[0], range(min(len(rest), rest.shape[-1])))
    for index, axis in enumerate(basis):
        tail = functional.pad(rest[0, :, index:], (index, 0))
        tail = tail / tail.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(tail.dtype).tiny)
        # Where the vectors have lost rank, any reflection serves.
        length = tail.norm(dim=-1, keepdim=True)
        length = length.masked_fill(length < 1, 2).copysign(tail[:, index, None])
        normals.append(functional.normalize(tail + length * axis, dim=-1))
        rest = _reflected(rest[1:], normals[-1])
    return reduce(_reflected, reversed(normals), basis)


def _reflected(vectors: Tensor, normal: Tensor) -> Tensor:
    return vectors - 2 * (vectors * normal).sum(-1, keepdim=True) * normal
