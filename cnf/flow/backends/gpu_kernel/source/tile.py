"""A tile of samples: where its numbers are, and reading and writing blocks of them."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    """What stays the same over a tile's solve. A sample's own entries are `(1, samples)`."""

    weights: tl.tensor
    gradients: tl.tensor
    """The program's own sums, laid out like `weights`."""
    exchange: tl.tensor
    """Room for three blocks: a wide one that is taken a chunk at a time, and two spilled ones."""
    context: tl.tensor
    context_gradients: tl.tensor
    scales: tl.tensor
    t0: tl.tensor
    duration: tl.tensor
    real: tl.tensor
    """Which samples are no padding. That repeats the batch's last sample."""


@triton.jit
def read(memory: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """Return `count` units, padded with zeros to `WIDTH`."""
    units = tl.arange(0, WIDTH)[:, None]
    return tl.load(memory + units * PLAN.tile + tl.arange(0, PLAN.tile)[None, :], units < count, 0)


@triton.jit
def write(memory: tl.tensor, block: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> None:
    """Store a block's first `count` units."""
    units = tl.arange(0, block.shape[0])[:, None]
    tl.store(memory + units * PLAN.tile + tl.arange(0, PLAN.tile)[None, :], block, units < count)


@triton.jit
def add_to(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Add to sums that are this program's alone, so that their order is the same in every run."""
    tl.debug_barrier()
    tl.store(places, tl.load(places, mask, 0) + values, mask)
