"""The time span, as a map from progress in [0, 1] to time.

Steppers see only progress, a Python float. Shared, per-sample, reversed, empty and differentiable
spans are therefore one case to them, and step control is never differentiated.
"""

import math
from numbers import Real

import torch
from torch import Tensor

from solvers.host import can_read
from solvers.state import State, per_sample

Time = float | Tensor


class Span:
    """From `start` to `end`: both numbers, or both tensors of shape () or (batch, 1).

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
            return Span(self.start.detach(), self.end.detach(), self.start)
        return self

    def stretch(self, derivative: State) -> State:
        if not isinstance(self.length, Tensor):
            return derivative
        return tuple(part * per_sample(self.length, part) for part in derivative)

    def longest(self) -> float:
        """The greatest duration of any sample, read on the host."""
        if not isinstance(self.length, Tensor):
            return abs(self.length)
        return self.length.detach().abs().max().item() if self.length.numel() else 0.0

    def time_of(self, sample: int, progress: float) -> float:
        """One sample's time, read on the host."""
        time = self.start + progress * self.length
        if not isinstance(time, Tensor):
            return time
        return (time[sample] if time.ndim else time).detach().item()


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
