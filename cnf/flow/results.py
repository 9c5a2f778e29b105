"""The records that a flow returns."""

from typing import NamedTuple

from torch import Tensor


class Derivatives(NamedTuple):
    """A density with its derivatives at some points, in the data's own units."""

    log_prob: Tensor
    score: Tensor
    """The gradient of log p in x."""
    log_prob_laplacian: Tensor
    log_prob_dt: Tensor
    """The derivative of log p in time, at fixed x."""

    @property
    def prob(self) -> Tensor:
        return self.log_prob.exp()

    @property
    def prob_gradient(self) -> Tensor:
        event_axes = self.score.ndim - self.log_prob.ndim
        return self.prob[(..., *[None] * event_axes)] * self.score

    @property
    def prob_laplacian(self) -> Tensor:
        squared_score = self.score.square().flatten(self.log_prob.ndim).sum(-1)
        return self.prob * (self.log_prob_laplacian + squared_score)


class DirectionalDerivatives(NamedTuple):
    """Log p with its first and second derivatives along some directions."""

    log_prob: Tensor
    first: Tensor
    second: Tensor
    log_prob_dt: Tensor | None


class TrainingPass(NamedTuple):
    """Each sample's log-density, and the integrals of |f|^2 and of Df's squared Frobenius norm."""

    log_prob: Tensor
    kinetic: Tensor | None
    jacobian_norm: Tensor | None


class Transport(NamedTuple):
    """Samples with the derivatives of log p at them, each with the saved times first."""

    x: Tensor
    log_prob: Tensor
    score: Tensor
    hessian: Tensor | None
