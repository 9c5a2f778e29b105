"""Running a kernel of one fixed batch size on a batch of any size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Axes = Sequence[int | None]
"""Each tensor's batch axis, or `None` for a tensor that all samples share."""


@dataclass(frozen=True)
class Tiled:
    """Gives a kernel's outputs for the whole batch: joined along it, or else summed.

    A short tile is filled with copies of its last sample. The last `cotangents` inputs are filled
    with zeros instead, so that the copies add nothing to a sum.
    """

    kernel: Callable[[list[Tensor]], Sequence[Tensor]]
    size: int
    batch: int
    input_axes: Axes
    output_axes: Axes
    cotangents: int = 0

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.batch == self.size:
            return tuple(self.kernel([_dense(x) for x in inputs]))
        results = [self.kernel(self._tile(inputs, i)) for i in range(0, self.batch, self.size)]
        return tuple(
            sum(pieces[1:], pieces[0])
            if axis is None
            else torch.cat(pieces, axis).narrow(axis, 0, self.batch)
            for pieces, axis in zip(zip(*results, strict=True), self.output_axes, strict=True)
        )

    def _tile(self, inputs: Sequence[Tensor], start: int) -> list[Tensor]:
        count, tile = min(self.size, self.batch - start), []
        for index, (x, axis) in enumerate(zip(inputs, self.input_axes, strict=True)):
            if axis is not None:
                x = x.narrow(axis, start, count)
                if count < self.size:
                    zeros = index >= len(inputs) - self.cotangents
                    filler = x.new_zeros(()) if zeros else x.narrow(axis, -1, 1)
                    shape = (*x.shape[:axis], self.size - count, *x.shape[axis + 1 :])
                    x = torch.cat([x, filler.expand(shape)], axis)
            tile.append(_dense(x))
        return tile


def _dense(x: Tensor) -> Tensor:
    """Return a plain tensor with the standard strides, also on axes of length 1.

    Anything else about a tensor would be a reason to compile anew.
    """
    x = x.detach().contiguous()
    return x.view(-1).view(x.shape) if 1 in x.shape else x
