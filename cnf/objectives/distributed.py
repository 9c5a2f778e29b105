"""Data-parallel training, as an objective sees it.

Every process makes the whole batch's random draws, which cost little, and solves only its share.
So the number of processes changes neither the batch nor the gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from cnf.errors import InputError


class PeerError(RuntimeError):
    """Another process could not finish its share of the batch."""


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train one flow together, and this one's rank among them."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that decides and writes for all."""
        return self.rank == 0

    def rows(self, n: int) -> slice:
        """Return this process's rows of a batch of n."""
        if n < self.size:
            raise InputError(
                f"A batch of {n} cannot be shared between {self.size} processes; "
                "raise train.batch_size, or start fewer."
            )
        return slice(self.rank * n // self.size, (self.rank + 1) * n // self.size)

    def share(self, batch: Tensor, dim: int = 0) -> Tensor:
        """Return this process's part of a whole batch that lies along `dim`."""
        if self.size == 1:
            return batch
        rows = self.rows(batch.shape[dim])
        return batch.narrow(dim, rows.start, rows.stop - rows.start)

    def mean(self, values: Tensor) -> Tensor:
        """Return the differentiable mean over every process's `values`."""
        return values.mean() if self.size == 1 else _Mean.apply(values)

    def confirm(self, like: Tensor, *, failed: bool) -> None:
        """End a batch, or raise `PeerError` if another process has failed in it.

        This takes the same message as `mean`, so it also reaches those who are waiting there.
        """
        if self.size > 1:
            _all_reduce(like.new_zeros(()), 0, failed=failed)


SINGLE_PROCESS = ProcessGroup()


def _all_reduce(total: Tensor, count: int, *, failed: bool = False) -> tuple[Tensor, Tensor]:
    """Sum a total and a count over all processes, which also learn of any one's failure."""
    message = torch.cat([total.double().reshape(1), total.new_tensor([count, failed]).double()])
    distributed.all_reduce(message)
    if message[2] and not failed:
        raise PeerError
    return message[0].to(total.dtype), message[1].to(total.dtype)


class _Mean(torch.autograd.Function):
    """The mean over all processes, whose backward pass sums their cotangents."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total, ctx.count = _all_reduce(values.sum(), values.numel())
        ctx.shape = values.shape
        return total / ctx.count

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (_all_reduce(gradient, 0)[0] / ctx.count).expand(ctx.shape)
