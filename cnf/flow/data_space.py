"""The map between the data's space and the flow's, on flat points `(batch, dim)`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.distributions import Transform
from torch.nn import functional

from cnf.calculus.algebra import reshape, total, where
from cnf.calculus.diagnostics import quietly
from cnf.calculus.directions import as_jet, axes, symmetric
from cnf.calculus.jet import Frame, Jet, Value, linear_map, plain
from cnf.calculus.propagation import propagate
from cnf.calculus.tape import value_and_pullback
from cnf.calculus.user_functions import isolated
from cnf.flow.distribution_utils import reachable
from cnf.flow.transforms import ColumnSeries, ColumnTransform
from solvers.trusted import detach


@dataclass(frozen=True)
class DataSpace:
    """A flow's transform, from its points y to the data's x, on tensors and jets.

    Empty batches never reach the transform, since torch's cannot reshape them.
    """

    transform: Transform
    event: tuple[int, ...]
    kernel: Callable[[ColumnTransform, Tensor], ColumnSeries | None] | None = None
    """A quicker way through a `ColumnTransform`, which returns `None` where it cannot serve."""

    def to_flow(self, x: Value) -> tuple[Value, Value, Tensor]:
        """Return the flow's points y, log |det dx/dy|, and which samples lie outside the support.

        Those are first replaced by a point inside, so that no gradient meets their NaN. A NaN that
        the caller passed is not outside: it stays, to be reported.
        """
        if not len(x):
            return x, total(x), x.new_zeros(0, dtype=torch.bool)
        if (series := self._series(x)) is not None:
            y, log_det = (_composed(terms, x) for terms in series[:2])
            return self._mixed(y, "unmixing"), total(log_det), series.outside
        with torch.no_grad():
            point = detach(plain(x))
            outside = ~reachable(self.transform, self._shaped(point)) & ~point.isnan().any(1)
            harmless = self.to_data(torch.zeros_like(point))

        def inverse(u: Value) -> list[Value]:
            u = self._shaped(u)
            y = isolated(self.transform.inv, u)
            return [reshape(y, tuple(x.shape)), self._log_det(y, u)]

        with quietly():
            y, log_det = propagate(inverse, where(outside[:, None], harmless, x), scalars=[1])
        return y, log_det, outside

    def to_data(self, y: Value) -> Value:
        """Return the data's points x."""
        return reshape(isolated(self.transform, self._shaped(y)), tuple(y.shape)) if len(y) else y

    def log_det(self, y: Tensor, x: Tensor) -> Tensor:
        """Return log |det dx/dy|."""
        return self._log_det(self._shaped(y), self._shaped(x)) if len(y) else total(y)

    def push(self, y: Tensor, velocity: Tensor, x: Tensor | None = None) -> Tensor:
        """Return the pushforward of a velocity at the flow's points y to their images x."""
        if x is not None and (series := self._series(x)) is not None:
            return self._mixed(velocity, "mixing") / series.standard[1]
        frame = Frame("none")
        with quietly():
            (x,) = propagate(lambda u: [self.to_data(u)], Jet(y, velocity[None], None, frame))
        return as_jet(x, frame, 1).first[0]

    def log_det_rate(self, x: Tensor, velocity: Tensor) -> Tensor:
        """Return the rate of log |det dx/dy| at data points that move with this velocity."""
        frame = Frame("none")
        return as_jet(self.to_flow(Jet(x, velocity[None], None, frame))[1], frame, 1).first[0]

    def push_derivatives(
        self, y: Tensor, log_prob: Tensor, score: Tensor, hessian: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return x, log p and its derivatives there, by the chain rule from the flow's space."""
        x = self.to_data(y)
        log_prob, ones = log_prob - self.log_det(y, x), torch.ones_like(log_prob)
        if hessian is None:
            return (
                x,
                log_prob,
                value_and_pullback(lambda u: self.to_flow(u)[:2], x, (score, -ones))[1],
            )
        dim, frame = x.shape[1], Frame("pairs")
        jets = self.to_flow(Jet(x, axes(x), None, frame))[:2]
        inverse, log_det = [as_jet(jet, frame, dim) for jet in jets]
        gradient, pairs = [
            (of_inverse * score).sum(-1) - of_log_det
            for of_inverse, of_log_det in zip(inverse.rows(), log_det.rows(), strict=True)
        ]
        stretched = torch.einsum("ibk,bkl,jbl->bij", inverse.first, hessian, inverse.first)
        return x, log_prob, gradient.T, stretched + symmetric(pairs, dim).permute(2, 0, 1)

    def _series(self, x: Value) -> ColumnSeries | None:
        point = x.value if isinstance(x, Jet) else x
        known = type(self.transform) is ColumnTransform and len(self.event) == 1
        if self.kernel is None or not known or isinstance(point, Jet):
            return None
        return self.kernel(cast(ColumnTransform, self.transform), point)

    def _mixed(self, u: Value, by: str) -> Value:
        if (matrix := getattr(self.transform, by)) is None:
            return u
        return linear_map(lambda part: functional.linear(part, matrix), u, broadcasts=True)

    def _shaped(self, flat: Value) -> Value:
        return reshape(flat, (flat.shape[0], *self.event))

    def _log_det(self, y: Value, x: Value) -> Value:
        log_det = isolated(self.transform.log_abs_det_jacobian, y, x)
        return log_det.flatten(1).sum(1) if log_det.ndim > 1 else log_det.expand(y.shape[0])


def _composed(series: Tensor, x: Value) -> Value:
    return x.chain(*series) if isinstance(x, Jet) else series[0]


def check_transform(transform: Transform | None, event: tuple[int, ...]) -> None:
    """Raise unless `transform` is `None` or a bijection of such events."""
    if transform is None:
        return
    if not isinstance(transform, Transform):
        raise TypeError(f"transform must be a torch.distributions.Transform, got {transform!r}.")
    if not transform.bijective or tuple(transform.forward_shape(torch.Size(event))) != event:
        raise ValueError(
            f"transform must be a bijection that keeps the shape {event}: {transform}."
        )
