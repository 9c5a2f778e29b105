"""Carrying a state through a flow's blocks of time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.fields.closed_form import ClosedForm
from cnf.fields.route import Block, Route, Tensors
from cnf.flow.compiled import CompiledSystem
from cnf.flow.fused.solve import solve_fused
from cnf.flow.query import Query
from cnf.flow.systems import State, System
from solvers import Solution, Solver, solve


@dataclass(frozen=True)
class Integrator:
    """Blocks share [0, t1] equally, and a boundary belongs to the earlier one."""

    blocks: Sequence[Block]
    t1: float
    solver: Solver
    compiled: bool
    memory_budget: int | None

    def carry(
        self,
        make_system: Callable[[Route], System],
        state: State,
        query: Query,
        *,
        to_base: bool,
        extra: Tensors | None = None,
    ) -> State:
        """Integrate between the query's time and the base, in the direction that `to_base` says."""
        spans = list(self._spans(query.t))
        state = _swap_rows(state)
        for block, start, stop in reversed(spans) if to_base else spans:
            tensors = {**block.tensors(query.context), **(extra or {})}
            t0, t1 = (stop, start) if to_base else (start, stop)
            state = self._advance(make_system, block, tensors, state, t0, t1)
        return _swap_rows(state)

    def path(
        self,
        make_system: Callable[[Route], System],
        state: State,
        query: Query,
        times: list[float] | Tensor,
    ) -> State:
        """Return the states at `times` on the way from the base, each as `(times, batch, ...)`."""
        state = _swap_rows(state)
        saved: State = ()
        # Times that cannot be read may be anywhere in the span.
        for block, start, stop in self._spans(self.t1 if isinstance(times, Tensor) else max(times)):
            if isinstance(times, Tensor):
                within: Any = times.clamp(start, float(stop))
            else:
                within = [min(max(t, start), stop) for t in times]
            tensors = block.tensors(query.context)
            solution = self._solve(make_system, block, tensors, state, start, stop, within)
            state, found = solution.y, solution.saved
            if saved:
                found = _choose(_later(times, start, state[0]), found, saved)
            saved = found
        return saved

    def walk(
        self, make_system: Callable[[Route], System], state: State, query: Query, knots: Tensor
    ) -> State:
        """Return the states at rising times `(blocks, times)`, with fixed steps that land on them.

        A block's steps are shared out between its times, and one more leads on to the next block.
        """
        assert self.solver.steps is not None
        steps = math.ceil(self.solver.steps / knots.shape[1])
        stepper = replace(self, solver=replace(self.solver, steps=steps))
        state, saved = _swap_rows(state), []
        # One read here spares each solve a check of its times, and each stage a product.
        rows: Any = knots.tolist() if can_read(knots) and not knots.requires_grad else knots
        for (block, start, stop), times in zip(self._spans(self.t1), rows, strict=True):
            tensors = block.tensors(query.context)
            for t0, t1 in pairwise([start, *times]):
                state = stepper._solve(make_system, block, tensors, state, t0, t1).y
                saved.append(state)
            if block is not self.blocks[-1]:
                state = stepper._solve(make_system, block, tensors, state, times[-1], stop).y
        return tuple(map(torch.stack, zip(*saved, strict=True)))

    def evaluate(self, make_system: Callable[[Route], System], z: Tensor, query: Query) -> State:
        """Return a system's rate at points z, in the block that each sample's time falls in."""
        rates: State = ()
        spans = list(self._spans(query.t))
        for block, start, stop in spans if isinstance(query.t, Tensor) else spans[-1:]:
            t = stop if isinstance(stop, Tensor) else z.new_full((), stop)
            t = t[:, None] if t.ndim else t
            found = make_system(block.route)(t, (z,), block.tensors(query.context))
            rates = _choose(torch.as_tensor(query.t > start), found, rates) if rates else found
        return rates

    def _advance(
        self,
        make_system: Callable[[Route], System],
        block: Block,
        tensors: Tensors,
        state: State,
        t0: float | Tensor,
        t1: float | Tensor,
    ) -> State:
        """Return the state at t1, from the fused kernel if that can give it."""
        if self.compiled:
            system = make_system(block.route)
            rate, budget = partial(_rate, system, tuple(tensors)), self.memory_budget
            if found := solve_fused(system, rate, state, tensors, (t0, t1), self.solver, budget):
                return found
        return self._solve(make_system, block, tensors, state, t0, t1).y

    def _solve(
        self,
        make_system: Callable[[Route], System],
        block: Block,
        tensors: Tensors,
        state: State,
        t0: float | Tensor,
        t1: float | Tensor,
        save_at: Any = None,
    ) -> Solution:
        system: Any = make_system(block.route)
        if self.compiled and isinstance(block.route, ClosedForm):
            system = CompiledSystem(system, block.width, len(state), tuple(tensors))
        rate, args = partial(_rate, system, tuple(tensors)), tuple(tensors.values())
        return solve(rate, state, t0, t1, self.solver, args=args, save_at=save_at)

    def _spans(self, t: float | Tensor) -> Iterator[tuple[Block, float, float | Tensor]]:
        """Yield each block that [0, t] reaches, with its share of that interval."""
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


def _rate(
    system: Callable[[Tensor, State, Tensors], State],
    names: tuple[str, ...],
    t: Tensor,
    state: State,
    *tensors: Tensor,
) -> State:
    return _swap_rows(system(t, _swap_rows(state), dict(zip(names, tensors, strict=True))))


def _swap_rows(state: State) -> State:
    """Go between the systems' layout, rows first, and the solver's, batch first."""
    return tuple(part.transpose(0, 1) if part.ndim == 3 else part for part in state)


def _later(times: list[float] | Tensor, start: float, like: Tensor) -> Tensor:
    if isinstance(times, Tensor):
        return times > start
    return torch.stack([like.new_full((), t > start, dtype=torch.bool) for t in times])


def _choose(condition: Tensor, new: State, old: State) -> State:
    """Take from `new` where a condition holds, which is shared or runs along the first axis."""
    return tuple(
        torch.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b)
        for a, b in zip(new, old, strict=True)
    )
