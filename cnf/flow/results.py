"""The records that a flow's methods return. `...` stands for the points' leading axes."""

from typing import NamedTuple

from torch import Tensor


class Derivatives(NamedTuple):
    """A density with its derivatives at some points, in the data's own units.

    Attributes:
        log_prob: Log p, `(...)`.
        score: The gradient of log p in x, shaped like x.
        log_prob_laplacian: The Laplacian of log p, `(...)`.
        log_prob_dt: The derivative of log p in time, at fixed x, `(...)`.
    """

    log_prob: Tensor
    score: Tensor
    log_prob_laplacian: Tensor
    log_prob_dt: Tensor

    @property
    def prob(self) -> Tensor:
        """The density p itself."""
        return self.log_prob.exp()

    @property
    def prob_gradient(self) -> Tensor:
        """The gradient of p in x."""
        event_axes = self.score.ndim - self.log_prob.ndim
        return self.prob[(..., *[None] * event_axes)] * self.score

    @property
    def prob_laplacian(self) -> Tensor:
        """The Laplacian of p."""
        squared_score = self.score.square().flatten(self.log_prob.ndim).sum(-1)
        return self.prob * (self.log_prob_laplacian + squared_score)


class DirectionalDerivatives(NamedTuple):
    """Log p with its first and second derivatives along k directions.

    Attributes:
        log_prob: Log p, `(...)`.
        first: The derivative along each direction, `(..., k)`.
        second: The second derivatives that `curvature` asked for, `(..., rows)`.
        log_prob_dt: The derivative of log p in time, `(...)`. It needs the whole score, so it is
            `None` if directions were given.
    """

    log_prob: Tensor
    first: Tensor
    second: Tensor
    log_prob_dt: Tensor | None


class TrainingPass(NamedTuple):
    """Log p by a flow's `trace`, with the regularisers, which are `None` unless asked for.

    Attributes:
        log_prob: Log p or an unbiased estimate of it, `(...)`.
        kinetic: The integral of |f|^2 along each point's path, `(...)`.
        jacobian_norm: That of Df's squared Frobenius norm, or an unbiased estimate of it, `(...)`.
    """

    log_prob: Tensor
    kinetic: Tensor | None
    jacobian_norm: Tensor | None


class Transport(NamedTuple):
    """Samples' paths with the derivatives of log p along them, with the times first.

    Attributes:
        x: The points, `(times, ..., *event)`.
        log_prob: Log p there, `(times, ...)`.
        score: Its gradient, shaped like `x`.
        hessian: Its Hessian, `(times, ..., dim, dim)`, or `None` unless asked for.
    """

    x: Tensor
    log_prob: Tensor
    score: Tensor
    hessian: Tensor | None
