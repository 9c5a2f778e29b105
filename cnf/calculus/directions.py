"""The directions of jets: seeding them, splitting them into chunks and reading the result."""

import math

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.jet import Frame, Jet, Value, parts, plain, zero_rows

UNDEFINED_DERIVATIVE = (
    "an operation is at a point where torch cannot differentiate it, such as a norm, root or "
    "sinc at zero. For a table of pair distances, take the pairs i < j first, with "
    "torch.triu_indices"
)


def axes(x: Value, chosen: range | None = None) -> Tensor:
    """Return the coordinate axes of each sample of x as directions, `(axes, *x.shape)`."""
    size = math.prod(x.shape[1:])
    chosen = range(size) if chosen is None else chosen
    index = torch.arange(size, device=x.device)
    unit = (index[chosen.start : chosen.stop, None] == index).to(x.dtype)
    return unit.reshape(len(chosen), 1, *x.shape[1:]).expand(len(chosen), *x.shape)


def as_jet(u: Value, frame: Frame, directions: int) -> Jet:
    """Return u as a jet of this frame, with its zero derivatives written out."""
    value, first, second = parts(u, frame)
    first = zero_rows(directions, value) if first is None else first
    if second is None and frame.order == 2:
        second = zero_rows(frame.rows(directions), value)
    return Jet(value, first, second, frame)


def split_directions(u: Jet, size: int) -> list[Jet]:
    """Split a jet from `as_jet` into ones of at most `size` directions. Pairs cannot be split."""
    if size >= len(u.first):
        return [u]
    firsts = u.first.split(size)
    seconds: list[Value | None] = [None] * len(firsts)
    if u.second is not None and u.frame.curvature == "each":
        seconds = list(u.second.split(size))
    elif u.second is not None:
        seconds = [u.second, *[torch.zeros_like(u.second)] * (len(firsts) - 1)]
    return [Jet(u.value, *rows, u.frame) for rows in zip(firsts, seconds, strict=True)]


def join_directions(pieces: list[Jet]) -> Jet:
    """Undo `split_directions`, on the pieces or on any function of each."""
    head = pieces[0]
    if len(pieces) == 1:
        return head
    seconds = [piece.second for piece in pieces if piece.second is not None]
    second = head.frame.collect(torch.cat(seconds)) if seconds else None
    return Jet(head.value, torch.cat([piece.first for piece in pieces]), second, head.frame)


def require_defined(value: Value, derivatives: Value) -> None:
    """Raise where a sample's value is finite but its derivatives, batch second, are NaN."""
    value, derivatives = plain(value), plain(derivatives)
    if not (value.numel() and can_read(value) and can_read(derivatives)):
        return
    finite = value.isfinite().reshape(len(value), -1).all(1)
    undefined = finite & derivatives.isnan().transpose(0, 1).flatten(1).any(1)
    if undefined.any():
        samples = undefined.nonzero()[:5, 0].tolist()
        raise DerivativeError(
            f"The function is finite at samples {samples} but its derivatives are NaN; "
            f"{UNDEFINED_DERIVATIVE}."
        )


def symmetric(pairs: Tensor, directions: int) -> Tensor:
    """Unfold the rows of a frame of pairs into `(directions, directions, ...)`."""
    index = torch.arange(directions, device=pairs.device)
    row, column = torch.minimum(index[:, None], index), torch.maximum(index[:, None], index)
    position = row * directions - row * (row + 1) // 2 + column
    return pairs.index_select(0, position.flatten()).unflatten(0, (directions, directions))
