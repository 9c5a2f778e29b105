"""The size of an error, sample by sample."""

import functools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from solvers.state import State


@dataclass(frozen=True)
class SampleNorm:
    """Each sample's root mean square over the parts of a group; the largest group counts.

    Parts in `shared` have no batch axis and count against every sample. Parts in neither are
    not measured.
    """

    batch: int | None
    groups: tuple[slice, ...] = (slice(None),)
    shared: slice = field(default_factory=lambda: slice(0))

    def __call__(self, state: State) -> Tensor:
        """One value for each sample; a state without a batch axis is one sample."""
        sizes = [_mean_square(state[group], self.batch) for group in self.groups]
        sizes += [_mean_square((part,), None) for part in state[self.shared]]
        return functools.reduce(torch.maximum, sizes).sqrt()

    def worst(self, state: State) -> Tensor:
        """The largest sample's value, or NaN if any is NaN."""
        sizes = self(state)
        return sizes.max() if sizes.numel() else sizes.sum()

    def non_finite(self, state: State) -> list[int]:
        """The samples that hold NaN or infinity."""
        return where(self(tuple(part.detach() * 0 for part in state)).isnan())


def where(mask: Tensor) -> list[int]:
    """The indices of the true entries. Unlike `tolist`, `int` works inside `torch.func.grad`."""
    return [int(index) for index in mask.nonzero()[:, 0]]


def _mean_square(parts: State, batch: int | None) -> Tensor:
    sums, count = [], 0
    for part in parts:
        # Half precision overflows on squaring anything above 256.
        squares = (part.float() if part.itemsize < 4 else part).square()
        if batch is None:
            squares = squares.reshape(1, -1)
        count += math.prod(squares.shape[1:])
        sums.append(squares.sum(tuple(range(1, squares.ndim))) if squares.ndim > 1 else squares)
    return functools.reduce(torch.add, sums) / max(count, 1)
