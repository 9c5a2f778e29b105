"""The initial value problem that a stepper is given: a right-hand side, a span and a norm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage, strided

from solvers._torch_compat import has_memory, version
from solvers.state import SampleNorm, State, structured_like
from solvers.times import Span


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
        accepted: The steps that were kept.
        rejected: The steps that were tried and taken back.
    """

    evaluations: int = 0
    accepted: int = 0
    rejected: int = 0


@dataclass(frozen=True, eq=False)  # torch 2.6's compiler hashes it before it has its fields
class Field:
    """The user's `f`, called on a tuple of tensors whatever the structure of `y0`."""

    f: Callable[..., Any]
    y0: object
    args: tuple[Any, ...]
    guard: BufferGuard

    def __call__(self, t: Tensor, y: State) -> State:
        versions = list(map(version, y))
        result = self.f(t, structured_like(self.y0, y), *self.args)
        if versions != list(map(version, y)):
            raise ValueError("f changed its state y in place: compute the derivative out of place.")
        parts = (result,) if isinstance(self.y0, Tensor) else result
        if not isinstance(parts, (tuple, list)) or len(parts) != len(y):
            raise ValueError(
                f"f returned {_describe(result)} for a state that is {_describe(y)}: "
                "return one derivative for each part."
            )
        derivative = tuple(map(_conform, parts, y))
        return self.guard(derivative) if self.guard.needed else derivative


@dataclass(frozen=True)
class Problem:
    """An ODE in progress s from 0 to 1: dy/ds = span.factor * slope(s, y)."""

    slope: Callable[[float, State], State]
    span: Span
    norm: SampleNorm
    stats: Stats

    @classmethod
    def of(
        cls, field: Callable[[Tensor, State], State], span: Span, norm: SampleNorm, stats: Stats
    ) -> "Problem":
        """The problem dy/dt = field(t, y)."""
        return cls(lambda s, y: span.stretch(field(span.time(s), y)), span, norm, stats)

    def evaluate(self, progress: float, y: State) -> State:
        """The slope, counted."""
        self.stats.evaluations += 1
        return self.slope(progress, y)


def _conform(derivative: object, part: Tensor) -> Tensor:
    """The derivative of one part, checked against that part and in its dtype."""
    if not isinstance(derivative, Tensor) or derivative.shape != part.shape:
        raise ValueError(
            f"f returned {_describe(derivative)} as the derivative of {_describe(part)}: "
            "return the state's shape."
        )
    if derivative.dtype == part.dtype:
        return derivative
    if derivative.is_complex():
        raise TypeError(f"f returned {derivative.dtype} for a real state: return real numbers.")
    return derivative.to(part.dtype)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of length {len(value)}"
    return f"a value of type {type(value).__name__}"
