"""Calls of a built kernel, forward and backward."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import CDLL, Array, byref
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.fields.mlp_closed_form import Perceptron
from cnf.flow.backends.cpu_kernel.library import OUT_OF_MEMORY, Variant
from cnf.flow.backends.cpu_kernel.network import network_of
from cnf.flow.backends.cpu_kernel.structures import Job, Method, Parameter, Part, Steps, Task
from cnf.flow.backends.fused import Record, packed_scales
from cnf.flow.dynamics import Density, DensityJets, Inputs, Parts, Position, System
from solvers.failures import require_finite, too_many_steps, underflow
from solvers.options import Solver
from solvers.problem import Problem, Stats
from solvers.state import SampleNorm
from solvers.times import Span

_BRIEF_WORK = 1.5e10  # multiplications for each thread: about a fifth of a second
_ADAPTIVE_STEPS = 32  # that a trail has room for at first. Room that is not used is never touched.
_FEW_STEPS = 16
_ALIGNMENT = 64  # of the widest vectors, and of torch's own allocations
_NOT_FINITE, _UNDERFLOW = 1, 2  # of `Failure`


@dataclass(frozen=True)
class PerceptronKernel:
    """A built kernel with all of one solve but its state and inputs."""

    library: CDLL
    variant: Variant
    system: System
    solver: Solver
    method: Method
    steps: Steps
    span: Span
    """Of tensors, both `()` or both `(batch, 1)`."""
    threads: int
    rows: int
    """Of the field's jets."""
    trail_bytes: int
    """The most that a trail may take."""

    def forward(self, state: Parts, inputs: Parts, *, recorded: bool) -> tuple[Parts, Record]:
        results, trail, most_steps = BoundKernel(self, state, inputs).solve(recorded=recorded)
        kept = self.span.start, self.span.end, trail and trail.stages
        return results, Record(kept, (trail and trail[:2], most_steps))

    def backward(
        self, state: Parts, inputs: Parts, record: Record, cotangents: Parts, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        steps, most_steps = record.notes
        pairs = zip(inputs, needed, strict=True)
        gradients = [x.new_zeros(x.shape) if need else None for x, need in pairs]
        trail = steps and Trail._make([*steps, _aligned(record.tensors[-1])])
        found = BoundKernel(self, state, inputs).pull_back(cotangents, trail, most_steps, gradients)
        return *found, *gradients


class Trail(NamedTuple):
    """The steps and the stages' states that a forward pass records for the backward, by tile."""

    counts: Tensor
    grids: Tensor
    stages: Tensor


class BoundKernel:
    """A kernel with a solve's first state and its inputs, both flat."""

    def __init__(self, kernel: PerceptronKernel, state: Parts, inputs: Parts) -> None:
        self._kernel, self._state, self._tile = kernel, state, kernel.library.tile_size()
        self._like, self._entries = state[0], sum(part.numel() for part in state) // len(state[0])
        self._tiles = range(-(-len(self._like) // self._tile))
        self._tensors = [tensor.contiguous() for tensor in inputs]
        self._inputs: Inputs = kernel.system.inputs.fill(self._tensors)
        span, probes = kernel.span, self._inputs.probes
        self._per_sample = (
            *(span.tensor(t).contiguous() for t in (span.start, span.end)),
            packed_scales(self._inputs.scales, self._like),
            None if probes is None else probes.transpose(0, 1).contiguous(),
        )

    def solve(self, *, recorded: bool) -> tuple[Parts, Trail | None, int]:
        """Return the last state and the saved ones, a trail if it fits, and a tile's most steps."""
        steps, tiles = self._kernel.steps, len(self._tiles)
        fitting = self._kernel.trail_bytes // (self._bytes_a_tile(1) * tiles)
        if steps.grid:
            fits = self._bytes_a_tile(steps.count) * tiles <= self._kernel.trail_bytes
            capacity = steps.count if fits else 0
        else:
            capacity = min(_ADAPTIVE_STEPS, fitting)
        trail, results = self._trail(tiles, capacity) if recorded else None, self._results()
        self._forward(self._tiles, self._state + results, trail)
        most = steps.count if steps.grid or trail is None else int(trail.counts.max())
        return results, trail if most <= capacity else None, most

    def pull_back(
        self,
        cotangents: Parts,
        trail: Trail | None,
        most_steps: int,
        gradients: Sequence[Tensor | None],
    ) -> Parts:
        """Return the first state's cotangents from those of the results.

        It adds to `gradients`, which hold a tensor or `None` for each input. Without a trail, it
        solves again, a few tiles at a time.
        """
        task, found = self._task(gradients), self._new_state()
        backward = partial(self._run, self._kernel.library.backward, task, found + cotangents)
        if trail is not None:
            backward(self._tiles, trail, 3 * most_steps)
            return found
        # A short trail stays in the cache.
        fitting = self._kernel.trail_bytes // 8 // self._bytes_a_tile(most_steps)
        size = max(fitting // self._kernel.threads, 1) * self._kernel.threads
        trail, states = self._trail(size, most_steps), self._state + self._results()
        for start in self._tiles[::size]:
            tiles = self._tiles[start : start + size]
            self._forward(tiles, states, trail)
            if trail.counts[: len(tiles)].max() > most_steps:
                raise RuntimeError("A solve took more steps when it was repeated for its gradient.")
            backward(tiles, trail, 3 * most_steps)
        return found

    def _new_state(self) -> Parts:
        """Return an empty state. Jets have the batch innermost, where torch is quickest on them."""
        if not isinstance(self._kernel.system.dynamics, DensityJets):
            return tuple(part.new_empty(part.shape) for part in self._state)
        batch = len(self._like)
        return tuple(
            x.new_empty_strided(
                x.shape, (1, batch * x.shape[-1], batch) if x.ndim > 2 else (1, batch)[: x.ndim]
            )
            for x in self._state
        )

    def _results(self) -> Parts:
        saves = self._kernel.steps.saves
        return self._new_state() + tuple(x.new_empty(saves, *x.shape) for x in self._state if saves)

    def _forward(self, tiles: range, states: Parts, trail: Trail | None) -> None:
        task = self._task([None] * len(self._tensors))
        run = partial(self._run, self._kernel.library.forward, task, states, tiles, trail)
        if task.steps.grid:
            return run(task.steps.count)
        # Most adaptive solves are brief, so they are first tried with as few steps as that takes.
        allowed, brief = task.steps.count, int(_BRIEF_WORK / self._work(len(tiles))) - 1
        for attempts in [brief, allowed] if _FEW_STEPS <= brief < allowed else [allowed]:
            task.steps.count = attempts
            failures = self._like.new_zeros(len(self._like), 2, dtype=torch.float64)
            run(attempts, failures)
            if not failures.any():
                return None
        return _raise_failure(self._kernel, failures)

    def _task(self, gradients: Sequence[Tensor | None]) -> Task:
        kernel, probes = self._kernel, self._inputs.probes
        route, dynamics = kernel.system.route, kernel.system.dynamics
        assert isinstance(route, Perceptron)
        pairs = zip(self._tensors, gradients, strict=True)
        parameters = [Parameter(x.data_ptr(), _address(dx), x.numel()) for x, dx in pairs]
        density = dynamics if isinstance(dynamics, Density) else Density()
        return Task(
            network_of(route, self._inputs, kernel.system.inputs.fill(parameters)),
            kernel.method,
            kernel.steps,
            len(self._like),
            self._like.shape[1] + 1 if isinstance(dynamics, DensityJets) else self._entries,
            len(self._state),
            kernel.threads,
            kernel.span.tensor(kernel.span.start).ndim > 0,
            density.estimator is None and not isinstance(dynamics, Position),
            density.regularize,
            0 if probes is None else len(probes),
            False,
            *map(_address, self._per_sample),
        )

    def _bytes_a_tile(self, capacity: int) -> int:
        state = self._tile * self._entries * self._like.itemsize
        return (capacity * self._kernel.method.stages + 1) * state

    def _trail(self, tiles: int, capacity: int) -> Trail:
        new = self._like.new_empty
        stages = new(tiles, self._bytes_a_tile(capacity) // self._like.itemsize)
        return Trail(
            new(tiles, dtype=torch.int64), new(tiles, capacity + 1, dtype=torch.float64), stages
        )

    def _run(
        self,
        entry: Callable[..., bool],
        task: Task,
        states: Parts,
        tiles: range,
        trail: Trail | None,
        steps: int,
        failures: Tensor | None = None,
    ) -> None:
        count = len(self._state)
        before, after, saved = (states[i * count : (i + 1) * count] for i in range(3))
        parts = _parts(before), _parts(after), _parts(saved, saved=True)
        job = Job(tiles.start, tiles.stop, *parts, _address(failures))
        if trail is not None:
            job.capacity = trail.grids.shape[1] - 1
            job.counts, job.grids, job.stages = map(_address, trail)
        call = partial(entry, byref(task), byref(job))
        brief = steps * self._work(len(tiles)) < _BRIEF_WORK
        if not (call() if brief else _interruptibly(call, task)):
            raise MemoryError(OUT_OF_MEMORY)

    def _work(self, tiles: int) -> float:
        """Return about how many multiplications a forward step costs each thread."""
        kernel, matrices = self._kernel, self._inputs.weights.matrices
        network = sum(matrix.numel() + 60 * len(matrix) for matrix in matrices)
        # A deep network's divergence takes a pass for each dimension.
        passes = matrices[0].shape[1] + 1 if len(matrices) > 3 else 2
        if (embedding := self._inputs.weights.embedding) is not None:
            passes = 2 + len(embedding.swept)
        samples = math.ceil(tiles / kernel.threads) * self._tile
        return samples * kernel.rows * network * passes * kernel.method.stages


def _parts(tensors: Parts, *, saved: bool = False) -> Array[Part]:
    parts = []
    for tensor in tensors:
        strides, sizes = ((0,) * (not saved) + tensor.stride()), tensor.shape[1 + saved :]
        inner = (0, 0, *strides[2:])[-2:]
        parts.append(Part(tensor.data_ptr(), *(1, 1, *sizes)[-2:], *strides[:2], *inner))
    return (Part * len(parts))(*parts)


def _interruptibly(call: Callable[[], bool], task: Task) -> bool:
    """Run the kernel in another thread, since Python handles signals only in between calls."""
    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(call)
            while not wait([future], 0.1).done:
                continue
        except BaseException:
            task.cancelled = True
            raise
    return future.result()


def _raise_failure(kernel: PerceptronKernel, failures: Tensor) -> None:
    """Raise the solver layer's error for the gravest kind of failure, with all of its samples."""
    kinds, progress = failures.unbind(1)
    kind = kinds[kinds > 0].min()
    marked = kinds == kind
    samples = marked.nonzero()[:, 0].tolist()
    problem = Problem(lambda _, y: y, kernel.span, SampleNorm(len(kinds)), Stats())
    at = float(progress[samples[0]])
    if kind == _NOT_FINITE:
        require_finite(problem, at, (progress.masked_fill(marked, math.nan),))
    if kind == _UNDERFLOW:
        raise underflow(problem, at, samples)
    raise too_many_steps(problem, kernel.solver, at, samples)


def _aligned(stages: Tensor) -> Tensor:
    """Undo whatever a hook for saved tensors did to a trail's place in memory."""
    if stages.is_contiguous() and not stages.data_ptr() % _ALIGNMENT:
        return stages
    return stages.clone(memory_format=torch.contiguous_format)


def _address(tensor: Tensor | None) -> int | None:
    """Return the address of a tensor, which must be contiguous and outlive every use of it."""
    return None if tensor is None else tensor.data_ptr()
