"""The drift b and the diffusion D of dX = b dt + sqrt(2 D) dW at points, with their derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from cnf.calculus.directions import as_jet, axes
from cnf.calculus.jet import Frame, Jet, Value
from cnf.calculus.propagation import propagate_checked
from cnf.calculus.user_functions import guarded, shaped
from cnf.objectives.diffusion import Diffusion, diffusion_at


class Process(Protocol):
    """The coefficients of a stochastic differential equation."""

    drift: Callable[[Tensor, Tensor], Tensor]
    diffusion: Any


class Coefficients(NamedTuple):
    """The equation's b, div b and D at some points."""

    drift: Tensor
    drift_divergence: Tensor | float
    diffusion: Diffusion

    def velocity(self, score: Tensor) -> Tensor:
        """Return b - D s - u, which moves a density as the equation does."""
        return self.drift - self.diffusion.times(score) - self.diffusion.drift


def coefficients_at(process: Process, x: Tensor, t: float | Tensor, *, order: int) -> Coefficients:
    """Evaluate b and D once, with the derivatives that velocities (1) or residuals (2) need.

    The points are `(batch, *event)`, at one time or at times `(batch,)`.
    """
    x, event, frame = x.flatten(1), tuple(x.shape[1:]), Frame("none")
    times = t.to(x) if isinstance(t, Tensor) else x.new_full((), float(t))
    times = times[:, None] if times.ndim else times
    diffusion = diffusion_at(process.diffusion, times, x, event, order=order)
    if order == 1:
        return Coefficients(drift_at(process, times, x, event), 0.0, diffusion)
    seed = Jet(x, axes(x), None, frame)
    jet = propagate_checked("The drift", lambda u: drift_at(process, times, u, event), seed)
    drift = as_jet(jet, frame, x.shape[1])
    return Coefficients(drift.value, drift.first.diagonal(0, 0, 2).sum(1), diffusion)


def drift_at(process: Process, t: Tensor, x: Value, event: tuple[int, ...]) -> Value:
    """Evaluate the drift at flat points `(batch, dim)`, and check the shape of its result."""
    shape = (x.shape[0], *event)
    drift = guarded("objective.drift", process.drift, t, x.reshape(shape))
    return shaped("The drift", drift, shape).reshape(x.shape)
