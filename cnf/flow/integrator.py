"""Integrating a state through a flow's blocks of time."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.fields.base import TRIAL_FRACTION, Block
from cnf.flow import backends
from cnf.flow.backends.base import Request, Result
from cnf.flow.dynamics import (
    Density,
    DensityState,
    Dynamics,
    Inputs,
    Layout,
    Parts,
    System,
    TransportState,
    flatten,
    tensors_of,
)
from cnf.flow.estimators import Hutchinson, HutchPlusPlus
from cnf.flow.query import Query
from solvers import Solver


@dataclass(frozen=True)
class Integrator:
    """Cuts a solve at the boundaries between blocks, and hands each piece to a back end.

    Block i spans `edges[i]` to `edges[i + 1]`, and a boundary belongs to the earlier block.
    """

    blocks: Sequence[Block]
    edges: Sequence[float]
    solver: Solver
    compiled: bool
    memory_budget: int | None
    quickly: bool
    """Whether to pass over the back ends that take long to build."""

    def carry(
        self,
        dynamics: Dynamics,
        state: DensityState,
        query: Query,
        *,
        to_base: bool,
        probes: Tensor | None = None,
        scales: Parts = (),
    ) -> DensityState:
        """Integrate between the query's time and the base, in the direction that `to_base` says."""
        spans, (layout, parts) = list(self._spans(query.t)), _for_solver(state)
        for block, start, stop in reversed(spans) if to_base else spans:
            inputs = Inputs(block.weights, block.context(query.context), probes, scales)
            span = (stop, start) if to_base else (start, stop)
            aimed, inputs = _with_aimed_probes(dynamics, block, inputs, parts[0], start, stop)
            parts = self._solve(block, aimed, layout, parts, inputs, span).state
        if isinstance(query.t, Tensor):
            parts = _tied(parts, self.blocks[len(spans) :], query)
        return layout.fill(layout.swap_rows(parts))

    def follow(
        self, dynamics: Dynamics, state: TransportState, query: Query, times: list[float] | Tensor
    ) -> Parts:
        """Return the state's parts at `times` on the way from the base, as `(times, batch, ...)`.

        Fixed steps land on a matrix of times, `(blocks, times)`. Other times are interpolated.
        """
        if not isinstance(times, Tensor):
            return self._interpolate(dynamics, state, query, times)
        if times.ndim == 1 or self.solver.steps is None:
            return self._interpolate(dynamics, state, query, times.flatten())
        # A block's steps are shared out between its times.
        solver = replace(self.solver, steps=math.ceil(self.solver.steps / times.shape[1]))
        return replace(self, solver=solver)._land(dynamics, state, query, times)

    def evaluate(self, dynamics: Dynamics, z: Tensor, query: Query) -> Parts:
        """Return the parts of the rate at points z, each in the block that its time falls in."""
        rates: Parts = ()
        spans, held = list(self._spans(query.t)), self._holding(query.t)
        for block, start, stop in (spans[index] for index in held):
            t = stop if isinstance(stop, Tensor) else z.new_full((), stop)
            inputs = Inputs(block.weights, block.context(query.context))
            rate = dynamics(block.route, t[:, None] if t.ndim else t, DensityState(z), inputs)
            found = flatten(rate)[1]
            rates = _choose(torch.as_tensor(query.t > start), found, rates) if rates else found
        if not isinstance(query.t, Tensor):
            return rates
        return _tied(rates, [b for index, b in enumerate(self.blocks) if index not in held], query)

    def _interpolate(
        self, dynamics: Dynamics, state: TransportState, query: Query, times: list[float] | Tensor
    ) -> Parts:
        layout, parts = _for_solver(state)
        saved: Parts = ()
        # Times that cannot be read may be anywhere in the span.
        end = self.edges[-1] if isinstance(times, Tensor) else max(times)
        for block, start, stop in self._spans(end):
            if isinstance(times, Tensor):
                within: Any = times.clamp(start, float(stop))
            else:
                within = [min(max(t, start), stop) for t in times]
            inputs = Inputs(block.weights, block.context(query.context))
            parts, found = self._solve(
                block, dynamics, layout, parts, inputs, (start, stop), within
            )
            saved = _choose(_later(times, start, state.z), found, saved) if saved else found
        return saved

    def _land(
        self, dynamics: Dynamics, state: TransportState, query: Query, times: Tensor
    ) -> Parts:
        """Solve from each time to the next, and from a block's last one to that block's end."""
        (layout, parts), saved = _for_solver(state), []
        # One read here spares each solve a check of its times, and each stage a product.
        rows: Any = times.tolist() if can_read(times) and not times.requires_grad else times
        for (block, start, stop), row in zip(self._spans(self.edges[-1]), rows, strict=True):
            inputs = Inputs(block.weights, block.context(query.context))
            ends: Any = [*row] if block is self.blocks[-1] else [*row, stop]
            span = start, ends[-1]
            parts, found = self._solve(
                block, dynamics, layout, parts, inputs, span, ends, lands=True
            )
            saved.append([part[: len(row)] for part in found])
        return tuple(map(torch.cat, zip(*saved, strict=True)))

    def _solve(
        self,
        block: Block,
        dynamics: Dynamics,
        layout: Layout,
        state: Parts,
        inputs: Inputs,
        span: tuple[float | Tensor, float | Tensor],
        save_at: list[float] | Tensor | None = None,
        *,
        lands: bool = False,
    ) -> Result:
        input_layout, tensors = flatten(inputs)
        request = Request(
            block=block,
            dynamics=dynamics,
            solver=_with_tolerances_by_part(block.solver(self.solver), layout),
            device=state[0].device,
            dtype=state[0].dtype,
            gradients=torch.is_grad_enabled() and any(x.requires_grad for x in state + tensors),
            system=System(dynamics, block.route, layout, input_layout),
            state=state,
            inputs=tensors,
            t0=span[0],
            t1=span[1],
            save_at=save_at,
            memory_budget=self.memory_budget,
            lands=lands,
        )
        if not self.compiled:
            return backends.EAGER.solve(request)
        return backends.solve(request, quickly=self.quickly)

    def _spans(self, t: float | Tensor) -> Iterator[tuple[Block, float, float | Tensor]]:
        """Yield each block that [0, t] reaches, with its part of that interval."""
        for index in range(self._holding(t)[-1] + 1):
            block, (start, stop) = self.blocks[index], self.edges[index : index + 2]
            last = index == len(self.blocks) - 1
            if not isinstance(t, Tensor):
                yield block, start, t if last else min(t, stop)
                continue
            # Unlike a clamp, this gives a time on a boundary to one block's gradient only.
            reach = t if last else torch.where(t > stop, stop, t)
            yield block, start, torch.where(t > start, reach, start) if index else reach

    def _holding(self, t: float | Tensor) -> list[int]:
        """Return, in order, the blocks that hold any of the times; all, if those cannot be read."""
        knots = self.edges[1:-1]
        if not isinstance(t, Tensor):
            return [bisect_left(knots, t)]
        if not (knots and t.numel() and can_read(t)):
            return list(range(len(self.blocks)))
        return torch.stack([t > knot for knot in knots]).sum(0).unique().tolist()


def require_flow_tolerances(solver: Solver) -> None:
    """Refuse tolerances that are neither numbers nor given for a flow's two kinds of part."""
    for name, value in (("rtol", solver.rtol), ("atol", solver.atol)):
        by_kind = isinstance(value, dict) and set(value) == {"position", "density"}
        if any(isinstance(x, dict | tuple) for x in (value.values() if by_kind else [value])):
            raise ValueError(
                f"A flow's {name} must be a number, or a dict of two for 'position' and 'density', "
                f"got {value!r}."
            )


def _with_tolerances_by_part(solver: Solver, layout: Layout) -> Solver:
    """Give z and its derivatives the tolerance for `position`, and the rest that for `density`."""
    given = {x: value for x in ("rtol", "atol") if isinstance(value := getattr(solver, x), dict)}
    if not given:
        return solver
    moved = 1 + len(getattr(layout.positions, "z_rows", ()))
    kinds = ["position"] * moved + ["density"] * (len(layout.batch_axes) - moved)
    changes: dict[str, Any] = {x: [value[kind] for kind in kinds] for x, value in given.items()}
    return replace(solver, **changes)


def _with_aimed_probes(
    dynamics: Dynamics, block: Block, inputs: Inputs, z: Tensor, start: float, stop: float | Tensor
) -> tuple[Dynamics, Inputs]:
    """Turn Hutch++ into Hutchinson's estimator, on probes that suit this block's Jacobian at z."""
    if not (isinstance(dynamics, Density) and isinstance(dynamics.estimator, HutchPlusPlus)):
        return dynamics, inputs
    assert inputs.probes is not None
    with torch.no_grad():
        t = z.new_zeros(()) + start + TRIAL_FRACTION * (stop - start)
        point = (t[:, None] if t.ndim else t, z, inputs.weights, inputs.context)
        pullback = dynamics.with_pullback(block.route, *point)[1]
    probes = dynamics.estimator._aimed(inputs.probes, pullback)
    return replace(dynamics, estimator=Hutchinson()), inputs._replace(probes=probes)


def _tied(parts: Parts, skipped: Sequence[Block], query: Query) -> Parts:
    """Give skipped blocks zero gradients, so that the graph does not depend on a batch's times."""
    if not (skipped and torch.is_grad_enabled()):
        return parts
    tensors = tensors_of(tuple((block.weights, block.context(query.context)) for block in skipped))
    if not (empties := [x.flatten()[:0].to(parts[0]) for x in tensors if x.requires_grad]):
        return parts
    zero = torch.cat(empties).sum()
    return tuple(part + zero for part in parts)


def _for_solver(state: DensityState | TransportState) -> tuple[Layout, Parts]:
    layout, parts = flatten(state)
    return layout, layout.swap_rows(parts)


def _later(times: list[float] | Tensor, start: float, like: Tensor) -> Tensor:
    if isinstance(times, Tensor):
        return times > start
    return torch.stack([like.new_full((), t > start, dtype=torch.bool) for t in times])


def _choose(condition: Tensor, new: Parts, old: Parts) -> Parts:
    """Take from `new` where a condition holds, which is shared or runs along the first axis."""
    return tuple(
        torch.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b)
        for a, b in zip(new, old, strict=True)
    )
