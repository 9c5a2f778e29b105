"""Integrating a state through a flow's blocks of time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.fields.base import Block
from cnf.flow import backends
from cnf.flow.backends.base import Request, Result
from cnf.flow.dynamics import (
    DensityState,
    Dynamics,
    Inputs,
    Layout,
    Parts,
    System,
    TransportState,
    flatten,
)
from cnf.flow.query import Query
from solvers import Solver


@dataclass(frozen=True)
class Integrator:
    """Cuts a solve at the boundaries between blocks, and hands each piece to a back end.

    Blocks share [0, t1] equally, and a boundary belongs to the earlier one.
    """

    blocks: Sequence[Block]
    t1: float
    solver: Solver
    compiled: bool
    memory_budget: int | None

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
            inputs = Inputs(block.weights, _context(block, query), probes, scales)
            span = (stop, start) if to_base else (start, stop)
            parts = self._solve(block, dynamics, layout, parts, inputs, span).state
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
        spans = list(self._spans(query.t))
        for block, start, stop in spans if isinstance(query.t, Tensor) else spans[-1:]:
            t = stop if isinstance(stop, Tensor) else z.new_full((), stop)
            inputs = Inputs(block.weights, _context(block, query))
            rate = dynamics(block.route, t[:, None] if t.ndim else t, DensityState(z), inputs)
            found = flatten(rate)[1]
            rates = _choose(torch.as_tensor(query.t > start), found, rates) if rates else found
        return rates

    def _interpolate(
        self, dynamics: Dynamics, state: TransportState, query: Query, times: list[float] | Tensor
    ) -> Parts:
        layout, parts = _for_solver(state)
        saved: Parts = ()
        # Times that cannot be read may be anywhere in the span.
        for block, start, stop in self._spans(self.t1 if isinstance(times, Tensor) else max(times)):
            if isinstance(times, Tensor):
                within: Any = times.clamp(start, float(stop))
            else:
                within = [min(max(t, start), stop) for t in times]
            inputs = Inputs(block.weights, _context(block, query))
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
        for (block, start, stop), row in zip(self._spans(self.t1), rows, strict=True):
            inputs = Inputs(block.weights, _context(block, query))
            for span in pairwise([start, *row]):
                parts = self._solve(block, dynamics, layout, parts, inputs, span).state
                saved.append(parts)
            if block is not self.blocks[-1]:
                parts = self._solve(block, dynamics, layout, parts, inputs, (row[-1], stop)).state
        return tuple(map(torch.stack, zip(*saved, strict=True)))

    def _solve(
        self,
        block: Block,
        dynamics: Dynamics,
        layout: Layout,
        state: Parts,
        inputs: Inputs,
        span: tuple[float | Tensor, float | Tensor],
        save_at: list[float] | Tensor | None = None,
    ) -> Result:
        input_layout, tensors = flatten(inputs)
        request = Request(
            block=block,
            dynamics=dynamics,
            solver=self.solver,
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
        )
        return backends.solve(request) if self.compiled else backends.EAGER.solve(request)

    def _spans(self, t: float | Tensor) -> Iterator[tuple[Block, float, float | Tensor]]:
        """Yield each block that [0, t] reaches, with its part of that interval."""
        count = len(self.blocks)
        for index, block in enumerate(self.blocks):
            start, stop = self.t1 * index / count, self.t1 * (index + 1) / count
            last = index == count - 1
            if not isinstance(t, Tensor):
                if index == 0 or t > start:
                    yield block, start, t if last else min(t, stop)
                continue
            # Unlike a clamp, this gives a time on a boundary to one block's gradient only.
            reach = t if last else torch.where(t > stop, stop, t)
            yield block, start, torch.where(t > start, reach, start) if index else reach


def _for_solver(state: DensityState | TransportState) -> tuple[Layout, Parts]:
    layout, parts = flatten(state)
    return layout, layout.swap_rows(parts)


def _context(block: Block, query: Query) -> Tensor | None:
    return None if block.encode_context is None else block.encode_context(query.context)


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
