"""Running a kernel of one fixed batch size on a batch of any size."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Axes = Sequence[int | None]
"""Each tensor's batch axis, or `None` for a tensor that all samples share."""


def in_tiles(
    kernel: Callable[[list[Tensor]], Sequence[Tensor]],
    size: int,
    inputs: Sequence[Tensor],
    input_axes: Axes,
    output_axes: Axes,
    *,
    cotangents: int,
) -> tuple[Tensor, ...]:
    """Return the kernel's outputs for the whole batch: joined along it, or else summed.

    A short tile is filled with copies of its last sample. The last `cotangents` inputs are filled
    with zeros instead, so that the copies add nothing to a sum.
    """
    batch = next(x.shape[a] for x, a in zip(inputs, input_axes, strict=True) if a is not None)
    inputs = [x.detach() for x in inputs]
    results = []
    for start in range(0, batch, size):
        tile = [
            x if axis is None else _tile(x, axis, start, size, index >= len(inputs) - cotangents)
            for index, (x, axis) in enumerate(zip(inputs, input_axes, strict=True))
        ]
        results.append(kernel([_dense(x) for x in tile]))
    if batch == size:
        return tuple(results[0])
    return tuple(
        sum(pieces[1:], pieces[0])
        if axis is None
        else torch.cat(pieces, axis).narrow(axis, 0, batch)
        for pieces, axis in zip(zip(*results, strict=True), output_axes, strict=True)
    )


def _tile(x: Tensor, axis: int, start: int, size: int, zeros: bool) -> Tensor:
    if x.shape[axis] == size:
        return x
    x = x.narrow(axis, start, min(size, x.shape[axis] - start))
    if x.shape[axis] == size:
        return x
    shape = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
    filler = x.new_zeros(()) if zeros else x.narrow(axis, -1, 1)
    return torch.cat([x, filler.expand(shape)], axis)


def _dense(x: Tensor) -> Tensor:
    """Give x the standard strides, also on axes of length 1: other ones would compile anew."""
    return x.contiguous().view(-1).view(x.shape) if 1 in x.shape else x.contiguous()
