"""One call of a flow: its transform, solves and base, combined for each chunk of the batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.algebra import add, subtract
from cnf.calculus.directions import (
    UNDEFINED_DERIVATIVE,
    as_jet,
    axes,
    join_directions,
    require_defined,
    split_directions,
)
from cnf.calculus.jet import Frame, Jet, Value
from cnf.calculus.memory import how_many_fit, reusing_memory
from cnf.fields.box import Bounds, entered
from cnf.flow import backends
from cnf.flow.bases import base_derivatives, base_log_prob, outside_base
from cnf.flow.bound_fields import BoundFields, Need
from cnf.flow.data_space import DataSpace
from cnf.flow.dynamics import (
    Density,
    DensityJets,
    DensityState,
    HessianTransport,
    Parts,
    Position,
    ScoreTransport,
    TransportState,
    jet_of,
    scaled,
    unscaled,
)
from cnf.flow.integrator import Integrator
from cnf.flow.query import Flow, Query, edges_of
from cnf.flow.results import DirectionalDerivatives, TrainingPass, Transport
from solvers import NonFiniteError, SolverError
from solvers.trusted import detach


class BoundFlow:
    """A flow bound to one query and to its fields' current weights.

    Each public method answers the whole query, in the caller's shapes. The private method of the
    same name answers one flat chunk of it, which fits the memory budget.
    """

    def __init__(self, flow: Flow, query: Query, need: Need) -> None:
        self.flow, self.query, self.base = flow, query, flow.base
        self.data, kernel = None, backends.column_series if flow.compiled else None
        if flow.transform is not None:
            self.data = DataSpace(flow.transform, query.event, kernel)
        self.ends = None if flow.space is None else Bounds(flow.space, query.x)
        self.fields = BoundFields(flow, query, need)
        self.integrator = Integrator(
            self.fields.blocks,
            edges_of(flow),
            flow.solver,
            flow.compiled,
            flow.memory_budget,
            flow._builds_quickly,
        )

    def training_pass(self, dynamics: Density) -> TrainingPass:
        """Return log p and any regularisers. The query's rows, if it has any, are the probes."""
        query = self.query
        self.fields.require_whole_graph()
        self.fields.warn_of_kinks()
        rows = len(query.rows[0]) if query.rows else query.x.shape[1] if dynamics.regularize else 1
        log_prob, *penalties = map(query.scalars, self._run(self._log_prob, dynamics, rows=rows))
        return TrainingPass(log_prob, *(penalties or (None, None)))

    def log_prob(self) -> Tensor:
        """Return log p by the exact trace."""
        (log_prob,) = self._run(self._log_prob, Density())
        return self.query.scalars(self.fields.warn_when_differentiated(log_prob))

    def jets(self, frame: Frame, *, rate: bool = False) -> DirectionalDerivatives:
        """Return log p's derivatives along the query's rows, or else along the axes.

        Only the axes can give the `rate` in time. A frame of first order gives `second` no rows.
        """
        query = self.query
        count = len(query.rows[0]) if query.rows else query.x.shape[1]
        # When even one sample is too large, its directions are taken a few at a time.
        step = count if frame.curvature == "pairs" else min(count, self._how_many_fit(frame.order))
        try:
            log_prob, *rows = self._run(
                self._jets, frame, rate, step, rows=1 + step + frame.rows(step)
            )
        except NonFiniteError as error:
            if self.fields.faults:
                error.add_note(f"If the field is finite there, note that {UNDEFINED_DERIVATIVE}.")
            raise
        log_prob_dt = query.scalars(rows.pop()) if rate else None
        if self.fields.faults:
            require_defined(log_prob, rows[-1].T)
        first, *others = (row.reshape(*query.lead, row.shape[1]) for row in rows)
        second = others[0] if others else first[..., :0]
        return DirectionalDerivatives(query.scalars(log_prob), first, second, log_prob_dt)

    def transport(self, times: list[float] | Tensor, hessian: bool) -> Transport:
        """Return the query's base points at these times, with the derivatives of log p there."""
        lead, event, dim = self.query.lead, self.query.event, self.query.x.shape[1]
        rows = (dim + 1) * (dim + 2) // 2 if hessian else 2
        x, log_prob, score, *second = self._run(self._transport, times, hessian, rows=rows)

        def time_first(part: Tensor, *shape: int) -> Tensor:
            return part.transpose(0, 1).reshape((part.shape[1], *lead, *shape))

        return Transport(
            time_first(x, *event),
            time_first(log_prob),
            time_first(score, *event),
            time_first(second[0], dim, dim) if hessian else None,
        )

    def to_base(self) -> Tensor:
        return self.query.points(*self._run(self._to_base))

    def from_base(self) -> Tensor:
        return self.query.points(*self._run(self._from_base))

    def from_base_with_log_prob(self) -> tuple[Tensor, Tensor]:
        x, log_prob = self._run(self._from_base_with_log_prob)
        return self.query.points(x), self.query.scalars(
            self.fields.warn_when_differentiated(log_prob)
        )

    def velocity(self) -> Tensor:
        return self.query.points(*self._run(self._velocity))

    def velocity_and_divergence(self) -> tuple[Tensor, Tensor]:
        velocity, divergence = self._run(self._velocity_and_divergence)
        return self.query.points(velocity), self.query.scalars(divergence)

    # One chunk: every result has the batch first.

    def _log_prob(self, chunk: Query, dynamics: Density) -> Parts:
        y, log_det, outside = self._to_flow(chunk.x)
        zeros, probes = y.new_zeros(len(y)), chunk.rows[0] if chunk.rows else None
        start = DensityState(y, change=zeros)
        if dynamics.regularize:
            start = start._replace(kinetic=zeros.clone(), jacobian_norm=zeros.clone())
        end = self.integrator.carry(dynamics, start, chunk, to_base=True, probes=probes)
        assert end.change is not None
        log_prob = base_log_prob(self.base, end.z, chunk.event) + end.change
        # The solve ran back in time, which negates the integrals.
        integrals = [part for part in (end.kinetic, end.jacobian_norm) if part is not None]
        penalties = [_masked(-integral, outside, 0.0) for integral in integrals]
        log_prob = log_prob if log_det is None else log_prob - log_det
        return _masked(log_prob, outside, -math.inf), *penalties

    def _jets(self, chunk: Query, frame: Frame, rate: bool, step: int) -> Parts:
        """Return log p, its rows of derivatives and any rate. One solve takes `step` directions."""
        rows = chunk.rows or (axes(chunk.x),)
        count, rescale = len(rows[0]), bool(chunk.rows) or self.data is not None
        y, log_det, outside = self._to_flow(jet_of(chunk.x, rows, frame))
        y = as_jet(y, frame, count)
        solved = [self._flow_jet(chunk, piece, rescale) for piece in split_directions(y, step)]
        in_flow = join_directions([piece for piece, _ in solved])
        log_prob = in_flow if log_det is None else as_jet(subtract(in_flow, log_det), frame, count)
        value = _masked(log_prob.value, outside, -math.inf)
        results = [row.T for row in log_prob.rows()]
        if rate:
            # The continuity equation. The transform's own volume change does not depend on time.
            velocity, divergence = self.integrator.evaluate(Density(), y.value, chunk)
            if self.data is not None:
                velocity = self.data.push(y.value, velocity, chunk.x)
            results.append(-divergence - (velocity * in_flow.first.T).sum(1))
        if self.base is not None:
            beyond = outside_base(self.base, solved[0][1], chunk.event)
            outside = beyond if outside is None else outside | beyond
        return value, *(_masked(result, outside, 0.0) for result in results)

    def _flow_jet(self, chunk: Query, y: Jet, rescale: bool) -> tuple[Jet, Tensor]:
        """Return the jet of log p in the flow's space, and the points of the base."""
        scales = _scales(y) if rescale and self.flow.solver.adaptive else ()
        rows = tuple(row.contiguous() for row in unscaled(y.rows(), scales))
        columns = tuple(row.new_zeros(*row.shape[:2], 1) for row in rows)
        start = DensityState(y.value, rows, y.value.new_zeros(len(y)), columns)
        dynamics = DensityJets(Frame(y.frame.curvature))
        end = self.integrator.carry(dynamics, start, chunk, to_base=True, scales=scales)
        assert end.change is not None
        z = jet_of(end.z, scaled(end.z_rows, scales), y.frame)
        change_rows = tuple(row.squeeze(-1) for row in scaled(end.change_rows, scales))
        change = jet_of(end.change, change_rows, y.frame)
        log_prob = add(base_log_prob(self.base, z, chunk.event), change)
        assert isinstance(log_prob, Jet)
        return log_prob, end.z

    def _transport(self, chunk: Query, times: list[float] | Tensor, hessian: bool) -> Parts:
        z = self._folded(chunk.x)
        start = TransportState(z, *base_derivatives(self.base, z, chunk.event, hessian=hessian))
        dynamics = HessianTransport(Frame("pairs")) if hessian else ScoreTransport()
        path = self.integrator.follow(dynamics, start, chunk, times)
        saved = tuple(part.transpose(0, 1) for part in (self._confined(path[0]), *path[1:]))
        if self.data is None:
            return saved
        moved = self.data.push_derivatives(*(part.flatten(0, 1) for part in saved))
        return tuple(new.reshape(old.shape) for new, old in zip(moved, saved, strict=True))

    def _to_base(self, chunk: Query) -> Parts:
        y, _, outside = self._to_flow(chunk.x)
        z = self.integrator.carry(Position(), DensityState(y), chunk, to_base=True).z
        return (_masked(self._confined(z), outside, math.nan),)

    def _from_base(self, chunk: Query) -> Parts:
        start = DensityState(self._folded(chunk.x))
        y = self._confined(self.integrator.carry(Position(), start, chunk, to_base=False).z)
        return (y if self.data is None else self.data.to_data(y),)

    def _from_base_with_log_prob(self, chunk: Query) -> Parts:
        start = DensityState(chunk.x, change=chunk.x.new_zeros(len(chunk.x)))
        end = self.integrator.carry(Density(), start, chunk, to_base=False)
        assert end.change is not None
        log_prob = base_log_prob(self.base, chunk.x, chunk.event) - end.change
        y = self._confined(end.z)
        if self.data is None:
            return y, log_prob
        x = self.data.to_data(y)
        return x, log_prob - self.data.log_det(y, x)

    def _velocity(self, chunk: Query) -> Parts:
        y, _, outside = self._to_flow(chunk.x)
        (velocity,) = self.integrator.evaluate(Position(), y, chunk)
        velocity = velocity if self.data is None else self.data.push(y, velocity, chunk.x)
        return (_masked(velocity, outside, 0.0),)

    def _velocity_and_divergence(self, chunk: Query) -> Parts:
        y, _, outside = self._to_flow(chunk.x)
        velocity, divergence = self.integrator.evaluate(Density(), y, chunk)
        if self.data is not None:
            velocity = self.data.push(y, velocity, chunk.x)
            divergence = divergence + self.data.log_det_rate(chunk.x, velocity)
        return _masked(velocity, outside, 0.0), _masked(divergence, outside, 0.0)

    def _to_flow(self, x: Value) -> tuple[Value, Value | None, Tensor | None]:
        """Return the flow's points, and any log-determinants and samples outside the support."""
        if self.ends is None:
            return (x, None, None) if self.data is None else self.data.to_flow(x)
        x, beyond = entered(x, self.ends)
        y, log_det, outside = (x, None, beyond) if self.data is None else self.data.to_flow(x)
        return y, log_det, outside | beyond

    def _folded(self, z: Tensor) -> Tensor:
        """Take a caller's points of the base into the box, as the base itself is."""
        return z if self.ends is None else self.ends.folded(z)

    def _confined(self, z: Tensor) -> Tensor:
        """Wrap the ends of paths, and put back any that the solver's error took past a wall."""
        return z if self.ends is None else self.ends.put_back(z)

    # Chunking.

    def _run(self, method: Callable[..., Parts], *options: Any, rows: int = 1) -> Parts:
        """Join a method's results for each chunk. A sample takes `rows` times a block's width."""
        pieces = []
        for start, chunk in self.query.chunks(self._how_many_fit(rows)):
            widest = 0 if self.flow.compiled else len(chunk.x) * rows * self.fields.width
            room = reusing_memory(widest, chunk.x)
            try:
                with room, self.fields.explaining_chunks(chunk, audited=bool(self.fields.faults)):
                    pieces.append(method(chunk, *options))
            except SolverError as error:
                raise error.renumbered(start) if start else error from None
        return pieces[0] if len(pieces) == 1 else tuple(map(torch.cat, zip(*pieces, strict=True)))

    def _how_many_fit(self, rows: int) -> int:
        return how_many_fit(rows * self.fields.width, self.query.x, self.flow.memory_budget)


def _masked(values: Tensor, mask: Tensor | None, fill: float) -> Tensor:
    if mask is None:
        return values
    return values.masked_fill(mask if values.ndim == 1 else mask[:, None], fill)


def _scales(y: Jet) -> Parts:
    """Return the natural size of each row of a jet's derivatives."""
    lengths = detach(y.first).abs().amax(-1, keepdim=True)
    scales = [lengths]
    if y.frame.order == 2:
        products = torch.mul(*y.frame.factors(lengths, lengths))
        scales.append(products.amax(0, keepdim=True) if y.frame.curvature == "sum" else products)
    return tuple(scale.masked_fill(scale < torch.finfo(scale.dtype).tiny, 1.0) for scale in scales)
