"""Memory budgets: the size of a function's widest tensor, and how many of them fit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEFAULT_BUDGET = 2**28
_BUDGETS_IN_A_GPU = 16

# About how many tensors of the widest shape are alive together while jets pass through a layer.
_ALIVE = 8
_MOST_ROOM = 2**26
_BLOCK = 120 * 2**10  # glibc maps blocks of 128 KiB or more apart from its heap


def default_budget(device: torch.device) -> int:
    """Return the bytes that one evaluation may take. A GPU needs large batches to be kept busy."""
    if device.type != "cuda":
        return DEFAULT_BUDGET
    # Unlike the free memory, the total gives every run the same chunks.
    total = torch.cuda.get_device_properties(device).total_memory
    return max(total // _BUDGETS_IN_A_GPU, DEFAULT_BUDGET)


def how_many_fit(elements: int, like: Tensor, budget: int | None) -> int:
    """Return how many pieces fit the budget, at least one, if each widens to `elements` numbers."""
    piece = _ALIVE * max(elements, 1) * like.element_size()
    return max((default_budget(like.device) if budget is None else budget) // piece, 1)


@contextmanager
def reusing_memory(elements: int, like: Tensor) -> Iterator[None]:
    """Within this scope, keep room in the heap for temporaries of up to `elements` numbers.

    Otherwise glibc shrinks its heap after each evaluation, and the next faults the pages back in.
    It can shrink only from the top, so the room is allocated, and all but its top freed again. The
    room is never written to, and no setting of the allocator changes.
    """
    wanted = like.is_cpu and not torch.compiler.is_compiling()
    room = min(4 * _ALIVE * elements * like.element_size(), _MOST_ROOM) if wanted else 0
    blocks = [np.empty(_BLOCK, np.uint8) for _ in range(room // _BLOCK)]
    del blocks[:-1]
    yield


def keep_freed_memory() -> None:
    """Ask glibc to keep up to 62 MiB of freed memory for reuse, for the rest of the process.

    This does between calls what `reusing_memory` does within one. It is for a program that owns
    its process, such as the `cnf` command. Other allocators are not affected.
    """
    bytes(31 * 2**20)  # glibc keeps twice the largest block that it has seen freed, up to 32 MiB


class Widest(TorchFunctionMode):
    """A scope that measures the largest tensor computed from `x`, in `elements`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.elements = x.numel()
        self._derived = {id(x)}

    def __torch_function__(
        self, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if any(id(x) in self._derived for x in tensors_among([*args, *(kwargs or {}).values()])):
            for tensor in tensors_among([result]):
                self._derived.add(id(tensor))
                self.elements = max(self.elements, tensor.numel())
        return result


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among the values, and in any that are lists or tuples."""
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for group in groups for item in group if isinstance(item, Tensor)]
