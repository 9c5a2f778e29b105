"""Launches of the kernels, with the tensors that they read and the room that they work in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cnf.flow.backends.base import Declined
from cnf.flow.backends.fused import Record, packed_scales
from cnf.flow.backends.gpu_kernel.plan import Plan
from cnf.flow.dynamics import Inputs, Layout, Parts
from solvers import Solver, Tableau
from solvers.times import Span

_RECORDED_STEPS = 64  # that an adaptive solve's grids have room for at first
_PROGRAMS_A_PROCESSOR = 4


class FailedSolve(Exception):
    """An adaptive solve that has met NaN, or has run out of steps."""


@dataclass(frozen=True)
class TritonKernel:
    """The kernels of a plan, with all of one solve but its state and inputs."""

    plan: Plan
    inputs: Layout
    solver: Solver
    tableau: Tableau
    span: Span
    """Of tensors, both `()` or both `(batch, 1)`."""
    largest_step: float
    budget: int
    """The bytes that all programs' room may take."""

    def forward(self, state: Parts, inputs: Parts, *, recorded: bool) -> tuple[Parts, Record]:
        first = _packed(state, self.plan)
        last, shared = torch.empty_like(first), self._shared(first, inputs)
        if (steps := self.solver.steps) is not None:
            grids = _even_grid(steps, first.device)
            self._advance(first, last, None, None, *shared, grids, 0)
        else:
            grids, steps = self._adapt(first, last, shared, _RECORDED_STEPS if recorded else 0)
            if recorded and steps > _RECORDED_STEPS:
                grids, steps = self._adapt(first, last, shared, steps)
        if recorded:
            self._programs(first, self._room(steps))  # The backward pass could no longer decline.
        kept = self.span.start, self.span.end, grids
        return _unpacked(last, state, self.plan), Record(kept, steps)

    def backward(
        self, state: Parts, inputs: Parts, record: Record, cotangents: Parts, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        plan, size, grids = self.plan, self._room(record.notes), record.tensors[-1].contiguous()
        first, d_state = _packed(state, plan), _packed(cotangents, plan)
        programs, stride = self._programs(first, size), grids.shape[1] if grids.ndim == 2 else 0
        sums = first.new_zeros(programs, plan.weights)
        room = first.new_empty(programs, size, plan.tile)
        d_context = first.new_zeros(len(first), plan.context) if plan.context else sums
        given = first, d_state, sums, d_context, *self._shared(first, inputs), grids, stride
        launch("backward", programs, (*given, room, size), plan)
        weights = self._weights(inputs)
        pieces = sums.sum(0).split([x.numel() for x in weights])
        found = [piece.view(x.shape) for piece, x in zip(pieces, weights, strict=True)]
        found += [d_context] if plan.context else []
        gradients = [found[index] if need else None for index, need in enumerate(needed)]
        return *_unpacked(d_state, state, plan), *gradients

    def _advance(self, first: Tensor, *others: Any) -> None:
        programs = self._programs(first, size := self._room(0))
        room = first.new_empty(programs, size, self.plan.tile)
        launch("forward", programs, (first, *others, room, size), self.plan)

    def _adapt(
        self, first: Tensor, last: Tensor, shared: tuple, capacity: int
    ) -> tuple[Tensor, int]:
        """Solve by adaptive steps. Return the tiles' grids, and the most steps of any."""
        tiles = -(-len(first) // self.plan.tile)
        grids = first.new_empty(tiles, capacity + 1, dtype=torch.float64)
        counts = first.new_empty(tiles, dtype=torch.int32)
        self._advance(first, last, counts, self._control(first), *shared, grids, capacity + 1)
        fewest, most = torch.stack(counts.aminmax()).tolist()
        if fewest < 0:
            raise FailedSolve
        return grids, most

    def _control(self, like: Tensor) -> Tensor:
        """Return the numbers that `source.steps` names."""
        solver, order = self.solver, self.tableau.order
        first = (0.01 * (solver.rtol + solver.atol)) ** (1 / order)  # Hairer's, at unit speed
        numbers = solver.rtol, solver.atol, first, self.largest_step, order, solver.max_steps
        return like.new_tensor([*numbers, torch.finfo(like.dtype).eps], dtype=torch.float64)

    def _shared(self, first: Tensor, tensors: Parts) -> tuple:
        """Return the arguments of both kernels from `weights` to `stages`."""
        inputs: Inputs = self.inputs.fill(tensors)
        weights = torch.cat([x.flatten() for x in self._weights(tensors)])
        scales = packed_scales(inputs.scales, first)
        t0, t1 = map(self.span.tensor, (self.span.start, self.span.end))
        return (
            weights,
            weights if inputs.context is None else inputs.context.contiguous(),
            weights if scales is None else scales,
            *(each for t in (t0, t1) for each in (t, t.stride(0) if t.ndim else 0)),
            len(first),
            _rows_of(self.tableau, first.device),
            self._stages,
        )

    def _weights(self, inputs: Parts) -> Parts:
        return inputs[: self.inputs.batch_axes.count(None)]

    @property
    def _stages(self) -> int:
        return len(self.tableau.weights)

    def _room(self, recorded_steps: int) -> int:
        """Return the numbers that a program needs for each sample of its tile."""
        states = self._stages + 3 + self._stages * recorded_steps
        return self.plan.exchange // self.plan.tile + states * self.plan.entries

    def _programs(self, first: Tensor, room: int) -> int:
        """Return how many programs the batch needs, and the budget and the device can hold."""
        fitting = self.budget // ((room * self.plan.tile + self.plan.weights) * first.itemsize)
        if not fitting:
            raise Declined("one tile is too large for the memory budget")
        return min(-(-len(first) // self.plan.tile), fitting, _resident_programs(first.device))


def launch(name: str, programs: int, arguments: tuple, plan: Any, *, warmup: bool = False) -> Any:
    """Compile a kernel if need be and, unless this is a `warmup`, run it on its tensors' device."""
    from cnf.flow.backends.gpu_kernel.source import columns, constants, solves

    kernel = columns.columns if name == "columns" else getattr(solves, name)
    # With more stages, the compiler may start a load ahead of the barrier that guards it. Unless it
    # is told the most registers, the assembler may give a large kernel very few.
    options = {"num_warps": plan.warps, "num_stages": 1, "maxnreg": 255}
    arguments = *arguments, constants.as_constant(plan)
    with torch.cuda.device_of(arguments[0]):
        return kernel.run(*arguments, grid=(programs,), warmup=warmup, **options)


def _packed(state: Parts, plan: Plan) -> Tensor:
    """Return a new tensor `(batch, rows, columns)`: each row of z's jet, then its integral's."""
    if not plan.divergence:
        return state[0][:, None].clone(memory_format=torch.contiguous_format)
    (z, *z_rows), (change, *change_rows) = state[: len(state) // 2], state[len(state) // 2 :]
    halves = [z[:, None], *z_rows], [change[:, None, None], *change_rows]
    return torch.cat([torch.cat(half, 1) if z_rows else half[0] for half in halves], 2).contiguous()


def _unpacked(packed: Tensor, like: Parts, plan: Plan) -> Parts:
    """Undo `_packed`. Points, which a caller may get as they are, have the usual strides."""
    rows = [x.shape[1] for x in like[1 : len(like) // 2]]
    halves = packed.split([plan.dim, 1], 2) if plan.divergence else [packed]
    views = [piece for half in halves for piece in half.split([1, *rows], 1)]
    # Autograd would forbid changing views that one function has returned.
    z, *others = (view.view(x.shape).detach() for view, x in zip(views, like, strict=True))
    return z if rows else z.contiguous(), *others


@cache
def _rows_of(tableau: Tableau, device: torch.device) -> Tensor:
    """Return the nodes and rows of `source.steps.Method`."""
    width, numbers = len(tableau.weights) + 1, [0.0, *tableau.nodes, 1.0]
    for row in (), *tableau.couplings, tableau.weights, tableau.error:
        numbers += [*row, *[0.0] * (width - len(row))]
    return torch.tensor(numbers, dtype=torch.float64, device=device)


@cache
def _even_grid(steps: int, device: torch.device) -> Tensor:
    return torch.tensor([n / steps for n in range(steps + 1)], dtype=torch.float64, device=device)


@cache
def _resident_programs(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # Triton's interpreter runs them in turn.
    return _PROGRAMS_A_PROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count
