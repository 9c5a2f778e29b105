"""Unnormalised log-densities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class GaussianMixture:
    """The logarithm of the sum over k of weights_k exp(-|x - means_k|^2 / (2 scale^2))."""

    def __init__(
        self, means: Sequence[Sequence[float]], scale: float, weights: Sequence[float] | None = None
    ) -> None:
        self.means, self.scale = torch.tensor(means, dtype=torch.float64), scale
        self.weights = torch.tensor(weights or [1.0] * len(means), dtype=torch.float64)

    def __call__(self, x: Tensor) -> Tensor:
        log_weights = self.weights.log().to(x.dtype).to(x.device)
        return (log_weights - self._squared_distances(x) / 2).logsumexp(-1)

    @property
    def log_z(self) -> float:
        volume = self.means.shape[1] * math.log(2 * math.pi * self.scale**2) / 2
        return math.log(self.weights.sum()) + volume

    def shares(self, x: Tensor) -> list[float]:
        """Return the share of the points that lies nearest to each mean."""
        nearest = self._squared_distances(x).argmin(-1)
        return (nearest.bincount(minlength=len(self.means)) / len(x)).tolist()

    def _squared_distances(self, x: Tensor) -> Tensor:
        return (
            ((x[..., None, :] - self.means.to(x.dtype).to(x.device)) / self.scale).square().sum(-1)
        )
