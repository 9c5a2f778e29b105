"""Sums and products of jets. Each function also takes plain tensors."""

from __future__ import annotations  # torch 2.6 cannot compile a union in an inner function

from collections.abc import Callable

import torch
from torch import Tensor

from cnf.calculus.jet import Frame, Jet, Value, linear_map, newest_frame, parts, with_row_axis


def add(u: Value, v: Value | float) -> Value:
    frame = newest_frame((u, v))
    if frame is None:
        return u + v
    (u0, u1, u2), (v0, v1, v2) = parts(u, frame), parts(v, frame)
    value = add(u0, v0)
    first = _sum(_broadcast(u1, value), _broadcast(v1, value))
    return _jet(value, first, _sum(_broadcast(u2, value), _broadcast(v2, value)), frame)


def subtract(u: Value, v: Value) -> Value:
    """Return u - v, for values of one shape."""
    return linear_map(torch.sub, u, v, broadcasts=True)


def multiply(u: Value, v: Value | float) -> Value:
    frame = newest_frame((u, v))
    if frame is None:
        return u * v
    (u0, u1, u2), (v0, v1, v2) = parts(u, frame), parts(v, frame)
    value = multiply(u0, v0)
    u1, u2, v1, v2 = [_align(rows, value) for rows in (u1, u2, v1, v2)]
    u0, v0 = with_row_axis((u0, v0))
    first = _plus_product(_plus_product(None, u1, v0), u0, v1)
    second = _plus_product(_plus_product(_cross(frame, multiply, u1, v1), u2, v0), u0, v2)
    return _jet(value, first, second, frame)


def bilinear(fn: Callable[[Tensor, Tensor], Tensor], u: Value, v: Value) -> Value:
    """Apply the product rule to a function that is linear in each of its two arguments."""
    frame = newest_frame((u, v))
    if frame is None:
        return fn(u, v)
    (u0, u1, u2), (v0, v1, v2) = parts(u, frame), parts(v, frame)

    def one_sided(left: Value | None, right: Value | None) -> Value | None:
        return _sum(
            None if left is None else bilinear(torch.vmap(fn, (0, None)), left, v0),
            None if right is None else bilinear(torch.vmap(fn, (None, 0)), u0, right),
        )

    cross = _cross(frame, lambda left, right: bilinear(torch.vmap(fn), left, right), u1, v1)
    return _jet(bilinear(fn, u0, v0), one_sided(u1, v1), _sum(one_sided(u2, v2), cross), frame)


def total(u: Value, dim: int = -1) -> Value:
    """Sum over an axis, counted from the end."""
    return linear_map(lambda part: part.sum(dim), u, broadcasts=True)


def reshape(u: Value, shape: tuple[int, ...]) -> Value:
    if tuple(u.shape) == shape:
        return u
    rank = u.ndim
    return linear_map(
        lambda part: part.reshape((*part.shape[: part.ndim - rank], *shape)), u, broadcasts=True
    )


def where(condition: Tensor, u: Value, v: Value) -> Value:
    return linear_map(lambda a, b: torch.where(condition, a, b), u, v)


def _jet(value: Value, first: Value | None, second: Value | None, frame: Frame) -> Jet:
    assert first is not None  # The frame is that of one of the operands.
    return Jet(value, first, second, frame)


def _cross(frame: Frame, product: Callable, u1: Value | None, v1: Value | None) -> Value | None:
    """Return the cross term of the product rule: what u' and v' add to the second derivative."""
    if frame.order == 1 or u1 is None or v1 is None:
        return None
    cross = frame.collect(product(*frame.factors(u1, v1)))
    if frame.curvature != "pairs":
        return multiply(cross, 2.0)
    right, left = frame.factors(v1, u1)
    return add(cross, product(left, right))


def _sum(u: Value | None, v: Value | None) -> Value | None:
    if u is None or v is None:
        return v if u is None else u
    return add(u, v)


def _plus_product(start: Value | None, u: Value | None, v: Value | None) -> Value | None:
    if u is None or v is None:
        return start
    # The backward pass of addcmul takes two more sweeps than its forward pass saves.
    if isinstance(start, Tensor) and isinstance(u, Tensor) and isinstance(v, Tensor):
        return start + u * v if start.requires_grad else torch.addcmul(start, u, v)
    return _sum(start, multiply(u, v))


def _align(rows: Value | None, value: Value) -> Value | None:
    """Insert axes after the rows' own, so that they broadcast against a value of higher rank."""
    if rows is None or rows.ndim == value.ndim + 1:
        return rows
    return reshape(rows, (rows.shape[0], *[1] * (value.ndim + 1 - rows.ndim), *rows.shape[1:]))


def _broadcast(rows: Value | None, value: Value) -> Value | None:
    rows = _align(rows, value)
    if rows is None or rows.shape[1:] == value.shape:
        return rows
    return rows.expand(rows.shape[0], *value.shape)
