"""The time span, as a map from progress in [0, 1] to time, and the save times within it.

Steppers see only progress, a Python float. Shared, per-sample, reversed, empty and differentiable
spans are therefore one case to them, and step control is never differentiated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from solvers._torch_compat import can_read, is_forward_mode
from solvers.errors import AdjointError
from solvers.state import State, per_sample, true_indices
from solvers.trusted import detach

Time = float | Tensor


class Span:
    """The interval from `start` to `end`: both numbers, or both tensors of shape () or (batch, 1).

    The derivative in progress is `factor * stretch(derivative in time)`. Steppers fold `factor`
    into their coefficients, so that a span of numbers costs no tensor operation.
    """

    def __init__(self, start: Time, end: Time, like: Tensor) -> None:
        self.dtype, self.device = like.dtype, like.device
        self.start, self.end = start, end
        if isinstance(start, Tensor) or isinstance(end, Tensor):
            self.start, self.end = torch.broadcast_tensors(self.tensor(start), self.tensor(end))
        self.length = self.end - self.start
        self.factor = 1.0 if isinstance(self.length, Tensor) else self.length

    def tensor(self, time: Time) -> Tensor:
        if isinstance(time, Tensor):
            return time
        return torch.full((), time, dtype=self.dtype, device=self.device)

    def at(self, progress: Time, *, clip: bool = True) -> Time:
        """The time at a progress. Each half counts from its own end, so both ends are exact."""
        if isinstance(progress, Tensor):
            progress = progress.clamp(0, 1) if clip else progress
        elif not isinstance(self.length, Tensor):
            if progress < 0.5:
                return self.start + progress * self.length
            return self.end - (1 - progress) * self.length
        return torch.lerp(self.tensor(self.start), self.tensor(self.end), progress)

    def time(self, progress: float) -> Tensor:
        """The time as `f` receives it."""
        return self.tensor(self.at(progress))

    def detached(self) -> "Span":
        if isinstance(self.start, Tensor) and isinstance(self.end, Tensor):
            return Span(detach(self.start), detach(self.end), self.start)
        return self

    def stretch(self, derivative: State) -> State:
        if not isinstance(self.length, Tensor):
            return derivative
        return tuple(part * per_sample(self.length, part) for part in derivative)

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


def as_time(name: str, value: object, like: Tensor, batch: int | None) -> Time:
    """The user's time as a float, or as a tensor like the state of shape () or (batch, 1)."""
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


def locate(save_at: object, span: Span, batch: int | None) -> SaveTimes:
    """Check the user's `save_at` and place it in the span."""
    if save_at is None:
        return SaveTimes()
    times = _as_times(save_at, span, batch)
    # A time that was rounded to single precision on its way here may lie just outside the span.
    coarse = span.dtype != torch.float64 or getattr(save_at, "itemsize", 8) < 8
    resolution = torch.finfo(span.dtype if span.dtype.itemsize < 4 else torch.float32).eps
    rounding = 2 * (resolution if coarse else torch.finfo(torch.float64).eps)
    placed = [_place(time, span, rounding) for time in times]
    return SaveTimes(times, [progress for progress, _ in placed], [bounds for _, bounds in placed])


def _as_times(save_at: object, span: Span, batch: int | None) -> list[Time]:
    if isinstance(save_at, Tensor):
        if save_at.ndim == 1 and _is_constant(save_at):
            return [float(time) for time in save_at.tolist()]
        if save_at.ndim == 1 or save_at.shape[1:] == (batch,):
            times = save_at.to(span.device, span.dtype)
            return list(times if times.ndim == 1 else times[..., None])
        raise ValueError(
            f"save_at has shape {tuple(save_at.shape)}: give it shape (times,), "
            "or (times, batch) for times per sample."
        )
    values = save_at.tolist() if isinstance(save_at, np.ndarray) else save_at
    if isinstance(values, Sequence):
        if all(isinstance(value, Real) for value in values):
            return [float(value) for value in values]
        if all(isinstance(value, Real | Tensor) for value in values):
            like = torch.empty(0, dtype=span.dtype, device=span.device)
            return [as_time("A time in save_at", value, like, batch) for value in values]
    raise TypeError(f"save_at must be a tensor or a sequence of times, not {save_at!r}.")


def _place(time: Time, span: Span, rounding: float) -> tuple[Time, tuple[float, float]]:
    if isinstance(time, Tensor) or isinstance(span.length, Tensor):
        return _place_tensor(span.tensor(time), span, rounding)
    start, end = float(span.start), float(span.end)
    slack = rounding * (abs(start) + abs(end))
    if not min(start, end) - slack <= time <= max(start, end) + slack:
        raise _outside(time, start, end)
    progress = _clip((time - start) / (end - start)) if start != end else 0.0
    return progress, (progress, progress)


def _place_tensor(time: Tensor, span: Span, rounding: float) -> tuple[Time, tuple[float, float]]:
    start, end = span.tensor(span.start), span.tensor(span.end)
    empty = start == end
    progress = (time - start) / torch.where(empty, 1.0, end - start)
    if not can_read(progress):
        return progress, (0.0, 1.0)
    slack = rounding * (start.abs() + end.abs())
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
    values = detach(progress).nan_to_num() if progress.numel() else progress.new_zeros(1)
    low, high = (_clip(value.item()) for value in values.aminmax())
    return (low if low == high and _is_constant(progress) else progress), (low, high)


def _is_constant(tensor: Tensor) -> bool:
    """Whether numbers could stand in for the tensor without losing a derivative."""
    recorded = tensor.requires_grad and torch.is_grad_enabled()
    return can_read(tensor) and not recorded and not is_forward_mode()


def _clip(progress: float) -> float:
    return min(1.0, max(0.0, progress))


def _outside(time: float, start: float, end: float) -> ValueError:
    return ValueError(
        f"save_at holds {time:g}, which is outside the span from {start:g} to {end:g}: "
        "remove it, or widen t0 and t1."
    )
