"""The right-hand sides that a flow integrates.

A system maps `(t, state, tensors)` to the state's rate of change. Parts of the state with three
axes are rows of derivatives, `(rows, batch, n)`; all others have the batch first.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cnf.calculus.directions import as_jet, axes
from cnf.calculus.jet import Frame, Jet
from cnf.fields.route import CONTEXT, Route, Tensors
from cnf.flow.estimators import Estimator

State = tuple[Tensor, ...]

PROBES = "(probes)"
SCALES = ("(first scale)", "(second scale)")
PER_SAMPLE = (CONTEXT, PROBES, *SCALES)


class System(Protocol):
    @property
    def route(self) -> Route: ...

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State: ...


@dataclass(frozen=True)
class Position:
    """The state is z alone."""

    route: Route

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State:
        return (self.route.velocity(t, state[0], tensors),)


@dataclass(frozen=True)
class Density:
    """The state is z, the integral of div f and, if `regularize`, those of |f|^2 and |Df|^2."""

    route: Route
    estimator: Estimator | None = None
    regularize: bool = False

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State:
        z = state[0]
        if self.estimator is None and not self.regularize:
            return self.route.with_divergence(t, z, tensors)
        velocity, pullback = self.route.with_pullback(t, z, tensors)
        if PROBES in tensors:
            products = pullback(tensors[PROBES])
            norm = products.square().sum(-1).mean(0) if self.regularize else None
        else:
            norm = pullback(axes(z)).square().sum((0, -1))
        if self.estimator is None:
            velocity, divergence = self.route.with_divergence(t, z, tensors)
        else:
            divergence = self.estimator.estimate(tensors[PROBES], products, pullback)
        if norm is None:
            return velocity, divergence
        return velocity, divergence, velocity.square().sum(-1), norm


@dataclass(frozen=True)
class DensityJets:
    """The state is the jet of z, then the jet of the integral of div f, as a column.

    With `SCALES` among the tensors, the state holds its derivatives divided by them, so that
    tolerances mean the same in any units.
    """

    route: Route
    frame: Frame

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State:
        order = self.frame.order
        scales = [tensors[name] for name in SCALES[:order] if name in tensors]
        rows = list(state[1 : order + 1])
        rows = [row * scale for row, scale in zip(rows, scales, strict=True)] if scales else rows
        z = Jet(state[0], rows[0], rows[1] if order == 2 else None, self.frame)
        velocity, divergence = self.route.with_divergence(t, z, tensors)
        rates: list[Tensor] = []
        for result, column in ((velocity, False), (divergence, True)):
            jet = as_jet(result, self.frame, rows[0].shape[0])
            derived = [row[..., None] if column else row for row in jet.rows()]
            if scales:
                derived = [row / scale for row, scale in zip(derived, scales, strict=True)]
            rates += [jet.value, *derived]
        return tuple(rates)
