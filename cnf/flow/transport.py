"""Derivatives of log p carried along samples, from the base towards the data.

With s the score and H the Hessian of log p at z(t), and phi(z) = s . f(z) + div f(z) at fixed s:

    d log p / dt = -div f        ds/dt = -grad phi        dH/dt = -H Df - Df' H - Hess phi
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cnf.calculus.directions import as_jet, axes, symmetric
from cnf.calculus.jet import Frame, Jet, plain
from cnf.calculus.tape import value_and_pullback
from cnf.fields.route import Route, Tensors
from cnf.flow.bases import base_log_prob
from cnf.flow.data_space import DataSpace
from cnf.flow.densities import Densities
from cnf.flow.query import Query
from cnf.flow.systems import State


@dataclass(frozen=True)
class ScoreTransport:
    """The state is z, log p and the score. One reverse pass serves any dimension."""

    route: Route

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State:
        z, log_prob, score = state
        (velocity, divergence), gradient = value_and_pullback(
            lambda point: self.route.with_divergence(t, point, tensors),
            z,
            (score, torch.ones_like(log_prob)),
        )
        return velocity, -divergence, -gradient


@dataclass(frozen=True)
class HessianTransport:
    """The state is z, log p, the score and the Hessian's rows. `frame` is one of pairs."""

    route: Route
    frame: Frame

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State:
        z, _, score, hessian = state
        dim = z.shape[1]
        jets = self.route.with_divergence(t, Jet(z, axes(z), None, self.frame), tensors)
        velocity, divergence = [as_jet(jet, self.frame, dim) for jet in jets]
        gradient, pairs = [
            (of_velocity * score).sum(-1) + of_divergence
            for of_velocity, of_divergence in zip(velocity.rows(), divergence.rows(), strict=True)
        ]
        turned = _products(hessian, velocity.first)
        bend = turned + turned.transpose(0, 1) + symmetric(pairs, dim)
        return velocity.value, -divergence.value, -gradient.T, -bend.transpose(1, 2)


def transport(
    densities: Densities, query: Query, times: list[float] | Tensor, hessian: bool
) -> State:
    """Return x, log p, the score and, if asked, the Hessian, each as `(batch, times, ...)`.

    A matrix of times holds the knots of `Integrator.walk`.
    """
    z, dim = query.x, query.x.shape[1]
    frame = Frame("pairs")
    if hessian:
        jet = base_log_prob(densities.base, Jet(z, axes(z), None, frame), query.event)
        first, pairs = as_jet(jet, frame, dim).rows()
        rows = symmetric(pairs, dim).transpose(1, 2).contiguous()
        start: State = (z, plain(jet), first.T.contiguous(), rows)
    else:
        (log_prob,), score = value_and_pullback(
            lambda point: (base_log_prob(densities.base, point, query.event),),
            z,
            (z.new_ones(len(z)),),
        )
        start = (z, log_prob, score)
    system = partial(HessianTransport, frame=frame) if hessian else ScoreTransport
    integrator = densities.integrator
    follow: Callable = integrator.path
    if isinstance(times, Tensor) and times.ndim == 2:
        fixed = integrator.solver.steps is not None
        follow, times = (integrator.walk, times) if fixed else (follow, times.flatten())
    saved = [part.transpose(0, 1) for part in follow(system, start, query, times)]
    if densities.space is None:
        return tuple(saved)
    moved = _in_data_space(densities.space, *(part.flatten(0, 1) for part in saved))
    return tuple(new.reshape(old.shape) for new, old in zip(moved, saved, strict=True))


def _in_data_space(
    space: DataSpace, y: Tensor, log_prob: Tensor, score: Tensor, hessian: Tensor | None = None
) -> State:
    """Apply the chain rule to log p_y(y(x)) - log |det dx/dy|."""
    x = space.to_data(y)
    log_prob, ones = log_prob - space.log_det(y, x), torch.ones_like(log_prob)
    if hessian is None:
        return x, log_prob, value_and_pullback(lambda u: space.to_flow(u)[:2], x, (score, -ones))[1]
    dim, frame = x.shape[1], Frame("pairs")
    jets = space.to_flow(Jet(x, axes(x), None, frame))[:2]
    inverse, log_det = [as_jet(jet, frame, dim) for jet in jets]
    gradient, pairs = [
        (of_inverse * score).sum(-1) - of_log_det
        for of_inverse, of_log_det in zip(inverse.rows(), log_det.rows(), strict=True)
    ]
    stretched = torch.einsum("ibk,bkl,jbl->bij", inverse.first, hessian, inverse.first)
    return x, log_prob, gradient.T, stretched + symmetric(pairs, dim).permute(2, 0, 1)


def _products(left: Tensor, right: Tensor) -> Tensor:
    """Return each sample's dot products of two sets of rows, `(left rows, right rows, batch)`."""
    if left.shape[-1] > 8:
        return torch.einsum("jbi,kbi->jkb", left, right)
    return (left[:, None] * right).sum(-1)  # A batch of tiny matrix products would be slower.
