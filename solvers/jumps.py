"""Cutting a span at the times where `f` is discontinuous, into pieces that are solved in turn."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvers._torch_compat import can_read
from solvers.errors import warn
from solvers.times import SaveTimes, Span, Time, as_times, bounded
from solvers.trusted import detach


class Cut(NamedTuple):
    """A piece of the span, with the `window` of the times that `f` may get in it.

    Its `saves` are those of the whole solve at the keys of `owners`. A value there says which
    samples come to that time in this piece, or is None for all of them.
    """

    span: Span
    window: tuple[Time, Time]
    saves: SaveTimes
    owners: dict[int, Tensor | None]


def as_jumps(jumps: object, span: Span, batch: int | None) -> list[Time]:
    """The user's jumps, checked."""
    times = [] if jumps is None else as_times("jumps", jumps, span, batch)
    for time in times:
        if can_read(time) and time.isnan().any() if isinstance(time, Tensor) else math.isnan(time):
            raise ValueError("jumps holds NaN: for a jump that never comes, use a time past t1.")
    return times


def precision(jumps: object, dtype: torch.dtype) -> torch.dtype:
    """The coarsest dtype in which `f` may compare its time, of `dtype`, with the user's jumps."""
    given = jumps if isinstance(jumps, list | tuple) else [jumps]
    dtypes = [x.dtype for x in given if isinstance(x, Tensor) and x.is_floating_point()]
    return max([dtype, *dtypes], key=lambda each: torch.finfo(each).eps)


def cut(
    span: Span, jumps: list[Time], saves: SaveTimes, dtype: torch.dtype, *, even: bool
) -> Iterator[Cut]:
    """The pieces in order, for an `f` that reckons time in `dtype` and steps that may be `even`."""
    if any(isinstance(time, Tensor) for time in (span.length, *jumps)):
        edges = _tensor_edges(span, jumps)
    else:
        low, high = sorted((span.start, span.end))
        within = sorted({t for t in jumps if low < t < high}, reverse=bool(span.length < 0))
        edges = [span.start, *within, span.end]
        _warn_of_short_pulses(within, dtype)
    for index, (start, end) in enumerate(pairwise(edges)):
        piece = span.part(start, end)
        yield Cut(piece, _window(piece, dtype, even), *_saves_in(piece, saves, first=not index))


def _warn_of_short_pulses(times: list[Any], dtype: torch.dtype) -> None:
    # Times that differ by the rounding of Python's own numbers were meant as one.
    least, eps = 16 * torch.finfo(torch.float64).eps, torch.finfo(dtype).eps
    for a, b in pairwise(times):
        if least * abs(a) < abs(b - a) < eps * abs(a):
            warn(
                f"No time in {dtype} lies between the jumps at {a} and {b}, so whatever f does "
                "there is lost: give y0 and jumps in float64."
            )
            return


def _tensor_edges(span: Span, jumps: list[Time]) -> list[Time]:
    """t0, each sample's jumps in its own order, and t1. A jump outside the span moves to an end."""
    start, end, *times = torch.broadcast_tensors(*map(span.tensor, (span.start, span.end, *jumps)))
    direction, stacked = detach(end - start).sign(), torch.stack(times)
    keys, order = (detach(stacked) * direction).nan_to_num().sort(dim=0)
    early, late = keys <= start * direction, keys >= end * direction
    edges = torch.where(early, start, torch.where(late, end, stacked.gather(0, order)))
    if can_read(edges):
        if edges.requires_grad:
            _warn_of_ties(times, stacked, ~(early | late).gather(0, order.argsort(dim=0)))
        edges = edges[~(early | late).reshape(len(edges), -1).all(dim=1)]
    return [start, *edges, end]


def _warn_of_ties(times: list[Tensor], stacked: Tensor, within: Tensor) -> None:
    """No time lies between jumps that coincide, so `f` cannot show what each of them changes."""
    for index, time in enumerate(times):
        tied = within[index] & ((stacked == time).sum(dim=0) > 1)
        if time.requires_grad and tied.any():
            warn(
                f"Two jumps coincide at t = {detach(time)[tied][0].item():g}, so only the sum of "
                "their gradients is right: name that time once, or if they can move apart, start "
                "them apart."
            )
            return


def _window(piece: Span, dtype: torch.dtype, even: bool) -> tuple[Time, Time]:
    """The piece less a few roundings at each end, so that `f` takes this piece's branch there.

    Near zero those are lost in a sum such as `t + 1`. Adaptive steps then shrink until it does not
    matter. Even ones cannot, and resolve nothing as fine as a rounding of the piece's length.
    """
    eps, piece = 2 * torch.finfo(dtype).eps, piece.detached()
    start, end = piece.start, piece.end
    length: Any = piece.length
    tiny = torch.finfo(dtype).tiny + even * eps * abs(length)
    if isinstance(start, Tensor) and isinstance(end, Tensor):
        low, high, middle = start.minimum(end), start.maximum(end), (start + end) / 2
        low, high = low + (eps * low.abs() + tiny), high - (eps * high.abs() + tiny)
        return low.minimum(middle).to(piece.dtype), high.maximum(middle).to(piece.dtype)
    (least, most), centre = sorted((float(start), float(end))), float(start + end) / 2
    least, most = least + eps * abs(least) + float(tiny), most - eps * abs(most) - float(tiny)
    return min(least, centre), max(most, centre)


def _saves_in(
    piece: Span, saves: SaveTimes, *, first: bool
) -> tuple[SaveTimes, dict[int, Tensor | None]]:
    """The save times in a piece. One at a jump belongs to the piece before it."""
    whole, placed = piece.whole, []
    owners: dict[int, Tensor | None] = {}
    for index, time in enumerate(saves.times):
        # The ends of the whole span reach out to times that rounding has put beyond them.
        after = ((time - piece.start) * whole.length > 0) | (piece.start == whole.start)
        before = ((piece.end - time) * whole.length >= 0) | (piece.end == whole.end)
        owner = after & before & ((piece.length != 0) | ((whole.length == 0) & first))
        if not isinstance(owner, Tensor):
            if owner:
                at = min(max((time - piece.start) / (piece.length or 1), 0.0), 1.0)
                placed.append((time, at, (at, at)))
                owners[index] = None
        elif not can_read(owner) or owner.any():
            length = piece.tensor(piece.length)
            at = (time - piece.start) / torch.where(length == 0, 1.0, length)
            placed.append((time, *bounded(torch.where(owner, at, 0.0))))
            owners[index] = owner
    return SaveTimes(*zip(*placed, strict=True)), owners
