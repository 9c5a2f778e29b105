"""The initial value problem that a stepper is given: a right-hand side, a span and a norm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, strided

from solvers._torch_compat import has_memory, versions
from solvers.callee import Callee
from solvers.state import SampleNorm, State, Tolerance, combine, difference
from solvers.structure import Structure
from solvers.times import Progress, Span
from solvers.trusted import detach


class BufferGuard:
    """Protects a step's stages from an `f` that returns the same memory at every call.

    It copies the first derivative, and all the others if the second is in the same memory.
    """

    def __init__(self) -> None:
        self.needed = True
        self._reused = False
        # Holding the memory keeps the allocator from handing it out again.
        self._first: list[UntypedStorage] | None = None

    def __call__(self, derivative: State) -> State:
        if not self._reused:
            storages = [part.untyped_storage() for part in derivative if _has_storage(part)]
            if self._first is None:
                self._first, self.needed = storages, bool(storages)
            else:
                known = {storage.data_ptr() for storage in self._first if storage.nbytes()}
                self.needed = self._reused = any(s.data_ptr() in known for s in storages)
                self._first = None
        return tuple(part.clone() for part in derivative) if self.needed else derivative


def _has_storage(x: Tensor) -> bool:
    return has_memory(x) and type(x) is Tensor and x.layout == strided


@dataclass
class Stats:
    """Counts of the work of a solve.

    Attributes:
        evaluations: The calls of `f`.
        accepted: The steps that were kept. With steps per sample, the most of any sample.
        rejected: The steps that were tried and taken back, likewise.
        accepted_by_sample: With steps per sample, each one's count; otherwise None.
        rejected_by_sample: Likewise.
    """

    evaluations: int = 0
    accepted: int = 0
    rejected: int = 0
    accepted_by_sample: Tensor | None = field(default=None, repr=False, compare=False)
    rejected_by_sample: Tensor | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, eq=False)  # torch 2.6's compiler hashes it before it has its fields
class Field:
    """The user's `f`, called on the solver's tuple of tensors whatever the structure of `y0`.

    Between jumps, the time that it gets is held within the `window`, and keeps its derivative.
    """

    callee: Callee
    structure: Structure
    guard: BufferGuard
    window: tuple[Any, Any] | None = None

    def __call__(self, t: Tensor, y: State) -> State:
        if self.window is not None:
            t = t + (detach(t).clamp(*self.window) - detach(t))
        f, args = self.callee.get()
        structure = self.structure
        given = y if structure.is_bare else structure.for_user(y)
        before = versions(given)
        result = f(structure.time(t), y[0] if structure.is_bare else structure.nest(given), *args)
        if versions(given) != before:
            raise ValueError("f changed its state y in place: compute the derivative out of place.")
        derivative = structure.derivative(result, given)
        return self.guard(derivative) if self.guard.needed else derivative


@dataclass(frozen=True)
class Problem:
    """An ODE in progress s from 0 to 1: dy/ds = span.factor * slope(s, y).

    It is `coupled` if it is known that one sample's slope depends on another's state.
    """

    slope: Callable[[Progress, State], State]
    span: Span
    norm: SampleNorm
    stats: Stats
    tolerance: Tolerance = field(default_factory=Tolerance)
    coupled: bool = False

    def evaluate(self, progress: Progress, y: State) -> State:
        """The slope, counted."""
        self.stats.evaluations += 1
        return self.slope(progress, y)

    def size(self, start: Progress, end: Progress) -> float | Tensor:
        """What a step multiplies its slopes by."""
        size = (end - start) * self.span.factor
        return size.to(self.span.dtype) if isinstance(size, Tensor) else size

    def at_node(self, start: Progress, end: Progress, node: float) -> Callable[[State], State]:
        """The slope at a fraction of a step, as a function of the state."""
        progress = end if node == 1 else _between(start, end, node)
        if node > 1:
            excess = (progress - 1) * (progress > 1)
            if excess.any() if isinstance(excess, Tensor) else excess:
                return partial(self._extrapolate, progress - excess, excess)
        return partial(self.evaluate, progress)

    def _extrapolate(self, progress: Progress, excess: Progress, y: State) -> State:
        """The slope past the span's end, where f may be undefined, to fifth order from within."""
        last, *earlier = (self.evaluate(progress - back * excess, y) for back in range(5))
        changes = [difference(slope, last) for slope in earlier]
        return combine(last, changes, (-10.0, 10.0, -5.0, 1.0), 1.0)


def _between(start: Progress, end: Progress, fraction: float) -> Progress:
    if isinstance(start, Tensor) and isinstance(end, Tensor):
        return torch.lerp(start, end, fraction)
    return start + fraction * (end - start)
