"""One call of a flow on one chunk of flat points: transform, solve and base put together."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Distribution

from cnf.calculus.algebra import add, multiply, where
from cnf.calculus.directions import as_jet, join_directions, split_directions
from cnf.calculus.jet import Frame, Jet, Value, plain
from cnf.flow.bases import base_log_prob, outside_base
from cnf.flow.data_space import DataSpace
from cnf.flow.estimators import Estimator
from cnf.flow.integrator import Integrator
from cnf.flow.query import Query
from cnf.flow.systems import PROBES, SCALES, Density, DensityJets, Position, State
from solvers.trusted import detach


@dataclass(frozen=True)
class Densities:
    integrator: Integrator
    base: Distribution | None
    space: DataSpace | None

    def log_prob(
        self,
        query: Query,
        estimator: Estimator | None = None,
        probes: Tensor | None = None,
        regularize: bool = False,
    ) -> State:
        """Return log p and, if `regularize`, the two regularisers."""
        y, log_det, outside = self._to_flow(query.x)
        z, change, *penalties = self.integrator.carry(
            partial(Density, estimator=estimator, regularize=regularize),
            (y, *(y.new_zeros(len(y)) for _ in range(3 if regularize else 1))),
            query,
            to_base=True,
            extra=None if probes is None else {PROBES: probes},
        )
        log_prob = base_log_prob(self.base, z, query.event) + change
        # The solve ran back in time, which negates the integrals.
        penalties = [_masked(-penalty, outside, 0.0) for penalty in penalties]
        return _in_data_space(log_prob, log_det, outside), *penalties

    def jets(self, query: Query, x: Jet, *, unit: bool, rate: bool, step: int) -> State:
        """Return log p, its rows of derivatives along x's directions, and if asked its rate in t.

        `unit` says that the directions have length 1, and `rate` needs them to be the axes. One
        solve takes `step` of them.
        """
        frame, count = x.frame, len(x.first)
        y, log_det, outside = self._to_flow(x)
        y = as_jet(y, frame, count)
        scaled = not unit or self.space is not None
        solved = [self._flow_jet(query, piece, scaled) for piece in split_directions(y, step)]
        in_flow = join_directions([piece for piece, _ in solved])
        log_prob = as_jet(_in_data_space(in_flow, log_det, outside), frame, count)
        results = [row.T for row in log_prob.rows()]
        if rate:
            # The continuity equation. The transform's own volume change does not depend on time.
            velocity, divergence = self.integrator.evaluate(Density, y.value, query)
            velocity = velocity if self.space is None else self.space.push(y.value, velocity)
            results.append(-divergence - (velocity * in_flow.first.T).sum(1))
        if self.base is not None:
            beyond = outside_base(self.base, solved[0][1], query.event)
            outside = beyond if outside is None else outside | beyond
        return log_prob.value, *(_masked(result, outside, 0.0) for result in results)

    def _flow_jet(self, query: Query, y: Jet, scaled: bool) -> tuple[Jet, Tensor]:
        """Return the jet of log p in the flow's space, and the points of the base."""
        scales = _scales(y) if scaled else []
        rows = [row / scale for row, scale in zip(y.rows(), scales, strict=False)] or y.rows()
        start = [y.value, *(row.contiguous() for row in rows)]
        start += [y.value.new_zeros(len(y)), *(row.new_zeros(*row.shape[:2], 1) for row in rows)]
        end = self.integrator.carry(
            partial(DensityJets, frame=Frame(y.frame.curvature)),
            tuple(start),
            query,
            to_base=True,
            extra=dict(zip(SCALES, scales, strict=False)),
        )

        def jet(value: Tensor, *rows: Tensor) -> Jet:
            rows = tuple(row * scale for row, scale in zip(rows, scales, strict=False)) or rows
            first, *second = (row.reshape(len(row), *value.shape) for row in rows)
            return Jet(value, first, second[0] if second else None, y.frame)

        z, change = jet(*end[: len(end) // 2]), jet(*end[len(end) // 2 :])
        log_prob = add(base_log_prob(self.base, z, query.event), change)
        assert isinstance(log_prob, Jet)
        return log_prob, z.value

    def to_base(self, query: Query) -> State:
        y, _, outside = self._to_flow(query.x)
        (z,) = self.integrator.carry(Position, (y,), query, to_base=True)
        return (_masked(z, outside, math.nan),)

    def from_base(self, query: Query) -> State:
        (y,) = self.integrator.carry(Position, (query.x,), query, to_base=False)
        return (y if self.space is None else self.space.to_data(y),)

    def from_base_with_log_prob(self, query: Query) -> State:
        z = query.x
        y, change = self.integrator.carry(Density, (z, z.new_zeros(len(z))), query, to_base=False)
        log_prob = base_log_prob(self.base, z, query.event) - change
        if self.space is None:
            return y, log_prob
        x = self.space.to_data(y)
        return x, log_prob - self.space.log_det(y, x)

    def velocity(self, query: Query) -> State:
        y, _, outside = self._to_flow(query.x)
        (velocity,) = self.integrator.evaluate(Position, y, query)
        velocity = velocity if self.space is None else self.space.push(y, velocity)
        return (_masked(velocity, outside, 0.0),)

    def velocity_and_divergence(self, query: Query) -> State:
        y, _, outside = self._to_flow(query.x)
        velocity, divergence = self.integrator.evaluate(Density, y, query)
        if self.space is not None:
            velocity, frame = self.space.push(y, velocity), Frame("none")
            log_det = self.space.to_flow(Jet(query.x, velocity[None], None, frame))[1]
            divergence = divergence + as_jet(log_det, frame, 1).first[0]
        return _masked(velocity, outside, 0.0), _masked(divergence, outside, 0.0)

    def _to_flow(self, x: Value) -> tuple[Value, Value | None, Tensor | None]:
        return (x, None, None) if self.space is None else self.space.to_flow(x)


def _in_data_space(log_prob: Value, log_det: Value | None, outside: Tensor | None) -> Value:
    if log_det is None or outside is None:
        return log_prob
    excluded = plain(log_prob).new_full((), -math.inf)
    return where(outside, excluded, add(log_prob, multiply(log_det, -1.0)))


def _masked(values: Tensor, mask: Tensor | None, fill: float) -> Tensor:
    if mask is None:
        return values
    return values.masked_fill(mask if values.ndim == 1 else mask[:, None], fill)


def _scales(y: Jet) -> list[Tensor]:
    """Return the natural size of each row of a jet's derivatives."""
    lengths = detach(y.first).abs().amax(-1, keepdim=True)
    scales = [lengths]
    if y.frame.order == 2:
        products = torch.mul(*y.frame.factors(lengths, lengths))
        scales.append(products.amax(0, keepdim=True) if y.frame.curvature == "sum" else products)
    return [scale.masked_fill(scale < torch.finfo(scale.dtype).tiny, 1.0) for scale in scales]
