"""The kernel, bound to one solve's network and times.

It works on a packed state, `(batch, units, rows)`: the units are z's entries and then, if it is
carried, the divergence's integral, and the rows are those of their jets.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cnf.fields.closed_form import ClosedForm
from cnf.fields.route import Tensors
from cnf.flow.fused import structures
from cnf.flow.fused.structures import Backward, Forward, Task, address, addresses, doubles
from cnf.flow.systems import SCALES, State
from solvers.methods.runge_kutta import Tableau


@dataclass(frozen=True)
class Kernel:
    """Steps count in progress from `t0` to `t1`, which are both `()` or both `(batch, 1)`."""

    library: ctypes.CDLL
    route: ClosedForm
    tableau: Tableau
    t0: Tensor
    t1: Tensor
    threads: int

    def bind(self, tensors: Tensors, like: Tensor, gradients: Tensors | None = None) -> "Bound":
        return Bound(self, tensors, like, gradients or {})


class Bound:
    """A kernel with its tensors, for states like `like`. Backward passes add to `gradients`."""

    def __init__(self, kernel: Kernel, tensors: Tensors, like: Tensor, gradients: Tensors) -> None:
        dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
        times = kernel.t0.contiguous(), kernel.t1.contiguous()
        scales = _packed_scales(tensors, like)
        with_divergence = like.shape[1] > dense["weight0"].shape[1]
        self._library = kernel.library
        self._addressed = dense, times, scales, gradients
        self._task = Task(
            structures.network(kernel.route, dense, gradients, with_divergence=with_divergence),
            structures.method(kernel.tableau),
            len(like),
            kernel.threads,
            kernel.t0.ndim > 0,
            *map(address, (*times, scales)),
        )

    def steps(self, grid: Sequence[float], before: Tensor, starts: Sequence[Tensor]) -> Tensor:
        """Return the state at the grid's end. `starts`, if any, receive it before each step."""
        after = torch.empty_like(before)
        job = Forward(len(grid) - 1, doubles(grid), address(before), address(after))
        job.starts = addresses(starts) if starts else None
        self._run(self._library.forward, job)
        return after

    def slope(self, progress: float, state: Tensor) -> Tensor:
        slope = torch.empty_like(state)
        job = Forward(0, doubles([progress]), address(state), end_slope=address(slope))
        self._run(self._library.forward, job)
        return slope

    def attempt(self, start: float, end: float, before: Tensor, slope: Tensor) -> State:
        """Return the state after one step, the slope there, and the step's error estimate."""
        after, end_slope, error = results = tuple(torch.empty_like(before) for _ in range(3))
        job = Forward(1, doubles([start, end]), address(before), address(after))
        job.slope, job.end_slope, job.error = map(address, (slope, end_slope, error))
        self._run(self._library.forward, job)
        return results

    def pull_back(self, grid: Sequence[float], starts: Sequence[Tensor], cotangent: Tensor) -> None:
        """Turn the cotangent of the last state into that of the first, in place."""
        job = Backward(len(starts), doubles(grid), addresses(starts), address(cotangent))
        self._run(self._library.backward, job)

    def _run(self, entry: Callable[..., bool], job: ctypes.Structure) -> None:
        if not entry(ctypes.byref(self._task), ctypes.byref(job)):
            raise MemoryError("The fused kernel ran out of memory; lower the flow's memory_budget.")


def pack(state: State) -> Tensor:
    """Take the solver's parts: z and its rows of derivatives, then the same for the divergence."""
    rows = [part if part.ndim == 3 else part.reshape(len(part), 1, -1) for part in state]
    half = max(len(state) // 2, 1)
    jets = [torch.cat(parts, 1).mT for parts in (rows[:half], rows[half:]) if parts]
    return torch.cat(jets, 1).contiguous()


def unpack(packed: Tensor, shapes: Sequence[torch.Size]) -> State:
    half, dim = max(len(shapes) // 2, 1), shapes[0][1]
    counts = [shape[1] if len(shape) == 3 else 1 for shape in shapes[:half]]
    parts = [part for jet in (packed[:, :dim], packed[:, dim:]) for part in jet.mT.split(counts, 1)]
    return tuple(
        part.reshape(shape).clone(memory_format=torch.contiguous_format)
        for part, shape in zip(parts, shapes, strict=False)
    )


def _packed_scales(tensors: Tensors, like: Tensor) -> Tensor | None:
    scales = [tensors[name][..., 0].T for name in SCALES if name in tensors]
    return torch.cat([like.new_ones(len(like), 1), *scales], 1).contiguous() if scales else None
