"""Save times: where in the span they fall, and the states that the steps give there."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from solvers.errors import AdjointError
from solvers.host import can_read, is_forward_mode
from solvers.norm import where
from solvers.runge_kutta import Step
from solvers.span import Span, Time, as_time
from solvers.state import State, per_sample


@dataclass(frozen=True)
class SaveTimes:
    """Times in any order, each with its progress through the span.

    Progress is a tensor if it differs between samples, is differentiated or cannot be read.
    `bounds` holds the least and the greatest value that each may have.
    """

    times: Sequence[Time] = ()
    progress: Sequence[Time] = ()
    bounds: Sequence[tuple[float, float]] = ()

    def detached(self) -> "SaveTimes":
        """The same points without derivatives, as numbers wherever that is possible."""
        progress = [
            at.detach() if isinstance(at, Tensor) and low != high else low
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


class Recorder:
    """Collects the states at the save times from steps that arrive in order."""

    def __init__(self, saves: SaveTimes) -> None:
        self._saves = saves
        self._states: dict[int, State] = {}
        self._waiting = sorted(range(len(saves.bounds)), key=lambda i: -saves.bounds[i][0])

    def is_due(self, end: float) -> bool:
        """Whether a step that ends at this progress may hold a save time."""
        return bool(self._waiting) and self._saves.bounds[self._waiting[-1]][0] <= end

    def record(self, step: Step) -> None:
        unfinished = []
        while self.is_due(step.end):
            index = self._waiting.pop()
            self._states[index] = self._interpolate(index, step)
            if self._saves.bounds[index][1] > step.end:
                unfinished.append(index)
        self._waiting += reversed(unfinished)

    def states(self) -> list[State]:
        return [self._states[index] for index in range(len(self._states))]

    def _interpolate(self, index: int, step: Step) -> State:
        progress = self._saves.progress[index]
        fraction = (progress - step.start) / (step.end - step.start)
        if not isinstance(fraction, Tensor):
            return step.interpolate(fraction)
        # Samples that are not there yet get a stand-in, which a later step replaces.
        if self._saves.bounds[index][1] > step.end:
            fraction = torch.where(fraction > 2, 0.0, fraction)
        if index not in self._states:
            return step.interpolate(fraction)
        reached = fraction > 0
        state = step.interpolate(torch.where(reached, fraction, 0.0))
        return tuple(
            torch.where(per_sample(reached, new), new, old)
            for new, old in zip(state, self._states[index], strict=True)
        )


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
    if samples := where((outside | time.isnan()).reshape(-1)):
        value = time.detach().expand_as(progress).reshape(-1)[samples[0]].item()
        raise _outside(value, span.time_of(samples[0], 0.0), span.time_of(samples[0], 1.0))
    if not _is_constant(progress) and empty.any():
        raise AdjointError(
            "Saved states have no derivative in time where t0 equals t1: "
            "detach t0, t1 and save_at, or use solution.y."
        )
    values = progress.detach().nan_to_num() if progress.numel() else progress.new_zeros(1)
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
