"""The Fokker-Planck equation at collocation points, as the Gauss-Newton trainers fit it."""

from collections.abc import Callable

import torch
from torch import Tensor

from cnf.calculus.directions import as_jet, axes
from cnf.calculus.jet import Frame, Jet, Value
from cnf.calculus.user_functions import tolerating
from cnf.objectives.coefficients import Process, coefficients_at

# Gauss-Newton's clouds are wider than the density, and it drops their points that have no value.
_STRAY_FRACTION = 0.02


def matching_velocity(pde: Process, t: float | Tensor, x: Tensor, score: Tensor) -> Tensor:
    """Return the velocity b - D s - u at points `(batch, dim)`, and a time or one for each."""
    # Without gradients this judges trial weights, which may throw the points anywhere.
    with tolerating(_STRAY_FRACTION if torch.is_grad_enabled() else 1):
        terms = coefficients_at(pde, x, t, order=1)
    return terms.velocity(score)


def stationary_residual(
    pde: Process,
    t: float,
    x: Tensor,
    log_prob: Callable[[Jet], Value],
    normals: Tensor | None = None,
) -> Tensor:
    """Return the residual at points `(batch, dim)`, for a function that gives log p.

    One jet holds it all: its directions are the noise's, and its curves bend against the drift.
    A point with a row of `normals` that is not zero gives the equation's velocity along it instead.
    """
    with torch.no_grad(), tolerating(_STRAY_FRACTION):
        drift, divergence, diffusion = coefficients_at(pde, x, t, order=2)
        noise, bend = diffusion.directions(x), 2 * diffusion.drift - drift
        rest = divergence - diffusion.drift_divergence
        if normals is not None:
            on_wall = normals.any(1, keepdim=True)
            noise, bend = noise * ~on_wall, torch.where(on_wall, diffusion.times(normals), bend)
            rest = torch.where(on_wall[:, 0], ((drift - diffusion.drift) * normals).sum(1), rest)
        seed = Jet(x, noise, bend[None], Frame("sum"))
    first, second = as_jet(log_prob(seed), seed.frame, len(noise)).rows()
    return rest - second[0] - first.square().sum(0)


def stationary_current(
    pde: Process, t: float, x: Tensor, log_prob: Callable[[Jet], Value]
) -> Tensor:
    """Return the current over p sqrt(D) at points `(batch, 1)`, for a function that gives log p."""
    with torch.no_grad(), tolerating(_STRAY_FRACTION):
        terms = coefficients_at(pde, x, t, order=1)
    seed = Jet(x, axes(x), None, Frame("sum"))
    score = as_jet(log_prob(seed), seed.frame, 1).first.T
    return (terms.velocity(score) / terms.diffusion.values.sqrt())[:, 0]
