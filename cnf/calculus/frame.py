"""Which second derivatives a jet carries."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import torch
from torch import Tensor

Curvature = Literal["none", "sum", "each", "pairs"]

_levels: Iterator[int] = count()


@dataclass(frozen=True)
class Frame:
    """What the jets of one differentiation share.

    Along directions v_1..v_K, the rows of a jet's `second` are, by `curvature`:

    - `none`: not carried;
    - `sum`: one row, the sum of D2[v_k, v_k];
    - `each`: K rows, D2[v_k, v_k];
    - `pairs`: D2[v_i, v_j] for i <= j, in the order of `torch.triu_indices`.

    Differentiations nest: a newer frame has a higher level, and its jets hold the older ones'.
    """

    curvature: Curvature
    level: int = field(default_factory=lambda: next(_levels), compare=False)

    @property
    def order(self) -> int:
        return 1 if self.curvature == "none" else 2

    def rows(self, directions: int) -> int:
        """Return how many rows `second` has."""
        pairs = directions * (directions + 1) // 2
        return {"none": 0, "sum": 1, "each": directions, "pairs": pairs}[self.curvature]

    def factors(self, left: Any, right: Any) -> tuple[Any, Any]:
        """Line up two sets of first derivatives, so that their product can be collected."""
        if self.curvature != "pairs":
            return left, right
        rows, columns = torch.triu_indices(left.shape[0], left.shape[0], device=left.device)
        return left.index_select(0, rows), right.index_select(0, columns)

    def collect(self, products: Any) -> Any:
        """Turn products of first derivatives into rows of `second`."""
        return products.sum(0, keepdim=True) if self.curvature == "sum" else products


def symmetric(pairs: Tensor, directions: int) -> Tensor:
    """Unfold the rows of a frame of pairs into `(directions, directions, ...)`."""
    index = torch.arange(directions, device=pairs.device)
    row, column = torch.minimum(index[:, None], index), torch.maximum(index[:, None], index)
    position = row * directions - row * (row + 1) // 2 + column
    return pairs.index_select(0, position.flatten()).unflatten(0, (directions, directions))
