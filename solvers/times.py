"""The time span, as a map from progress in [0, 1] to time, and the save times within it.

Steppers see only progress: a Python float, or a tensor of shape (batch, 1) for steps per sample.
Shared, per-sample, reversed, empty and differentiable spans are therefore one case to them, and
step control is never differentiated.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solvers._torch_compat import can_read, is_forward_mode
from solvers.errors import AdjointError
from solvers.state import State, cast, per_sample, true_indices
from solvers.trusted import detach

Time = float | Tensor
Progress = Any
"""A float, or a tensor of shape (batch, 1); within one solve, all of them are the same kind."""

_MOST_SLACK = 0.01


class Span:
    """The interval from `start` to `end`: both numbers, or both tensors of shape () or (batch, 1).

    The derivative in progress is `factor * stretch(derivative in time)`. Steppers fold `factor`
    into their coefficients, so that a span of numbers costs no tensor operation. Times are
    reckoned in `time_dtype`, which may be wider than the `dtype` of the state, `like`.
    """

    def __init__(
        self, start: Time, end: Time, like: Tensor, time_dtype: torch.dtype | None = None
    ) -> None:
        self.dtype, self.device = like.dtype, like.device
        self.time_dtype = time_dtype or like.dtype
        self._whole: Span | None = None
        self._set_ends(start, end)

    def _set_ends(self, start: Time, end: Time) -> None:
        self.start, self.end = start, end
        if isinstance(start, Tensor) or isinstance(end, Tensor):
            self.start, self.end = torch.broadcast_tensors(self.tensor(start), self.tensor(end))
        self.length = self.end - self.start
        self._tensor_ends: tuple[Tensor, Tensor] | None = None
        self.factor = 1.0 if isinstance(self.length, Tensor) else self.length

    @property
    def whole(self) -> "Span":
        """The span that the user asked for, of which this may be a part."""
        return self._whole or self

    @property
    def is_per_sample(self) -> bool:
        return isinstance(self.length, Tensor) and self.length.ndim > 0

    def part(self, start: Time, end: Time) -> "Span":
        """The span between two other times of the same solve."""
        part = copy.copy(self)
        part._whole = self.whole
        part._set_ends(start, end)
        return part

    def tensor(self, time: Time) -> Tensor:
        if isinstance(time, Tensor):
            return time
        return torch.full((), time, dtype=self.time_dtype, device=self.device)

    def at(self, progress: Time, *, clip: bool = True) -> Time:
        """The time at a progress. Each half counts from its own end, so both ends are exact."""
        # An end must not hang on the other one: f may have an infinite derivative in time there.
        if not isinstance(progress, Tensor):
            if progress in (0, 1):
                return self.end if progress else self.start
            if isinstance(self.start, Tensor) and isinstance(self.end, Tensor):
                return torch.lerp(self.start, self.end, progress)
            if progress < 0.5:
                return self.start + progress * self.length
            return self.end - (1 - progress) * self.length
        if self._tensor_ends is None:
            self._tensor_ends = self.tensor(self.start), self.tensor(self.end)
        start, end = self._tensor_ends
        weight = cast(progress.clamp(0, 1) if clip else progress, self.time_dtype)
        time = torch.lerp(start, end, weight)
        if (start.requires_grad or end.requires_grad) and not progress.requires_grad:
            return torch.where(weight == 0, start, torch.where(weight == 1, end, time))
        return time

    def time(self, progress: Time) -> Tensor:
        """The time as `f` receives it."""
        time = self.at(progress)
        if isinstance(time, Tensor):
            return cast(time, self.dtype)
        return torch.full((), time, dtype=self.dtype, device=self.device)

    def detached(self) -> "Span":
        if isinstance(self.start, Tensor) and isinstance(self.end, Tensor):
            return self.part(detach(self.start), detach(self.end))
        return self

    def stretch(self, derivative: State) -> State:
        if not isinstance(self.length, Tensor):
            return derivative
        length = self.length.to(self.dtype)
        return tuple(part * per_sample(length, part) for part in derivative)

    def longest(self) -> float:
        """The greatest duration of any sample, read on the host."""
        if not isinstance(self.length, Tensor):
            return abs(self.length)
        return detach(self.length).abs().max().item() if self.length.numel() else 0.0

    def time_of(self, sample: int, progress: float) -> float:
        """One sample's time, read on the host."""
        time = self.start + progress * self.length
        if not isinstance(time, Tensor):
            return time
        return detach(time[sample] if time.ndim else time).item()


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_coarse(start: float, end: float, dtype: torch.dtype) -> bool:
    """Whether a span lies so far from zero that the dtype cannot resolve a thousandth of it."""
    offset, duration = max(abs(start), abs(end)), abs(end - start)
    return duration > 0 and offset > duration * max(16, 1e-3 / torch.finfo(dtype).eps)


def as_span(t0: object, t1: object, others: list[object], like: Tensor, batch: int | None) -> Span:
    """The user's span, in a dtype that loses no digit of its ends or of the `others` times."""
    given = [x for each in others for x in (each if isinstance(each, list | tuple) else [each])]
    tensors = [x for x in (t0, t1, *given) if isinstance(x, Tensor)]
    wide = any(x.dtype in (torch.float64, torch.int64, torch.int32) for x in tensors)
    if isinstance(t0, Real) and isinstance(t1, Real):
        wide = wide or is_coarse(float(t0), float(t1), like.dtype)
    dtype = widest_dtype(like.device) if wide else like.dtype
    clock = like.new_empty(0, dtype=dtype) if tensors and wide else like
    return Span(as_time("t0", t0, clock, batch), as_time("t1", t1, clock, batch), like, dtype)


def as_time(name: str, value: object, like: Tensor, batch: int | None) -> Time:
    """The user's time as a float, or as a tensor `like` that one, of shape () or (batch, 1)."""
    if isinstance(value, Real):
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}.")
        return float(value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number or a tensor, not a {type(value).__name__}.")
    if batch is not None and value.shape in ((batch,), (batch, 1)):
        return value.to(like).reshape(batch, 1)
    if value.numel() != 1:
        wanted = "since y0 has no batch axis" if batch is None else f"or ({batch},) for the batch"
        raise ValueError(f"{name} has shape {tuple(value.shape)}: give it shape (), {wanted}.")
    if can_read(value) and not value.isfinite():
        raise ValueError(f"{name} must be finite, not {value.item()}.")
    return value.to(like).reshape(())


@dataclass(frozen=True)
class SaveTimes:
    """The times at which the state is saved, in any order, each with its progress in the span.

    Progress is a tensor if it differs between samples, is differentiated or cannot be read.
    `bounds` holds the least and the greatest value that each may have.
    """

    times: Sequence[Time] = ()
    progress: Sequence[Time] = ()
    bounds: Sequence[tuple[float, float]] = ()

    def detached(self) -> "SaveTimes":
        """The same points without derivatives, as numbers wherever that is possible."""
        progress = [
            detach(at) if isinstance(at, Tensor) and low != high else low
            for at, (low, high) in zip(self.progress, self.bounds, strict=True)
        ]
        return SaveTimes((), progress, self.bounds)

    def shared_progress(self, method: str) -> list[float]:
        """Each time's progress as a number, for a back end that can use nothing else."""
        if any(low != high for low, high in self.bounds):
            raise ValueError(
                f"method={method!r} cannot save each sample at a different point of its span: "
                "share t0, t1 and save_at between the samples, or use 'tsit5'."
            )
        return [low for low, _ in self.bounds]


def locate(save_at: object, span: Span, batch: int | None, dtype: torch.dtype) -> SaveTimes:
    """Check the user's `save_at` and place it in the span."""
    if save_at is None:
        return SaveTimes()
    times = as_times("save_at", save_at, span, batch)
    # A time that was rounded to the state's precision on its way here may lie just outside.
    single = getattr(save_at, "itemsize", 8) < 8
    rounding = 2 * max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps * single)
    placed = [_place(time, span, rounding) for time in times]
    return SaveTimes(times, [progress for progress, _ in placed], [bounds for _, bounds in placed])


def as_times(name: str, given: object, span: Span, batch: int | None) -> list[Time]:
    """The user's sequence of times, each a float or a tensor of shape () or (batch, 1)."""
    if isinstance(given, Tensor):
        if given.ndim == 1 and _is_constant(given):
            return [float(time) for time in given.tolist()]
        if given.ndim == 1 or given.shape[1:] == (batch,):
            times = given.to(span.device, span.time_dtype)
            return list(times if times.ndim == 1 else times[..., None])
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}: give it shape (times,), "
            "or (times, batch) for times per sample."
        )
    values = given.tolist() if isinstance(given, np.ndarray) else given
    if isinstance(values, Sequence):
        if all(isinstance(value, Real) for value in values):
            return [float(value) for value in values]
        if all(isinstance(value, Real | Tensor) for value in values):
            like = torch.empty(0, dtype=span.time_dtype, device=span.device)
            return [as_time(f"A time in {name}", value, like, batch) for value in values]
    raise TypeError(f"{name} must be a tensor or a sequence of times, not {given!r}.")


def _place(time: Time, span: Span, rounding: float) -> tuple[Time, tuple[float, float]]:
    if isinstance(time, Tensor) or isinstance(span.length, Tensor):
        return _place_tensor(span.tensor(time), span, rounding)
    start, end = float(span.start), float(span.end)
    slack = rounding * (abs(start) + abs(end))
    if span.time_dtype != span.dtype and start != end:  # Far from zero, that would be no check.
        slack = min(slack, _MOST_SLACK * abs(end - start))
    if not min(start, end) - slack <= time <= max(start, end) + slack:
        raise _outside(time, start, end)
    progress = clipped((time - start) / (end - start)) if start != end else 0.0
    return progress, (progress, progress)


def _place_tensor(time: Tensor, span: Span, rounding: float) -> tuple[Time, tuple[float, float]]:
    start, end = span.tensor(span.start), span.tensor(span.end)
    empty = start == end
    progress = (time - start) / torch.where(empty, 1.0, end - start)
    if not can_read(progress):
        return progress, (0.0, 1.0)
    slack = rounding * (start.abs() + end.abs())
    if span.time_dtype != span.dtype:
        slack = torch.where(empty, slack, slack.minimum(_MOST_SLACK * (end - start).abs()))
    # A NaN among a sample's own t0 and t1 is left to poison that sample, as one in y0 would.
    outside = (time < start.minimum(end) - slack) | (time > start.maximum(end) + slack)
    if samples := true_indices((outside | time.isnan()).reshape(-1)):
        value = detach(time).expand_as(progress).reshape(-1)[samples[0]].item()
        raise _outside(value, span.time_of(samples[0], 0.0), span.time_of(samples[0], 1.0))
    if not _is_constant(progress) and empty.any():
        raise AdjointError(
            "Saved states have no derivative in time where t0 equals t1: "
            "detach t0, t1 and save_at, or use solution.y."
        )
    return bounded(progress)


def bounded(progress: Tensor) -> tuple[Time, tuple[float, float]]:
    """A save time's progress, as a number if that loses nothing, with its least and greatest."""
    if not can_read(progress):
        return progress, (0.0, 1.0)
    values = detach(progress).nan_to_num() if progress.numel() else progress.new_zeros(1)
    low, high = (clipped(value.item()) for value in values.aminmax())
    return (low if low == high and _is_constant(progress) else progress), (low, high)


def _is_constant(tensor: Tensor) -> bool:
    """Whether numbers could stand in for the tensor without losing a derivative."""
    recorded = tensor.requires_grad and torch.is_grad_enabled()
    return can_read(tensor) and not recorded and not is_forward_mode()


def clipped(progress: float) -> float:
    """The nearest progress within the span."""
    return min(1.0, max(0.0, progress))


def _outside(time: float, start: float, end: float) -> ValueError:
    return ValueError(
        f"save_at holds {time:g}, which is outside the span from {start:g} to {end:g}: "
        "remove it, or widen t0 and t1."
    )
