"""Memory budgets: the size of a function's widest tensor, and how many of them fit."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

DEFAULT_BUDGET = 2**28

# About how many tensors of the widest shape are alive together while jets pass through a layer.
_ALIVE = 8


def how_many_fit(elements: int, like: Tensor, budget: int | None) -> int:
    """Return how many pieces fit the budget, at least one, if each widens to `elements` numbers."""
    piece = _ALIVE * max(elements, 1) * like.element_size()
    return max((DEFAULT_BUDGET if budget is None else budget) // piece, 1)


def keep_freed_memory() -> None:
    """Ask glibc to keep up to 62 MiB of freed memory for reuse, for the rest of the process.

    Otherwise it may return each evaluation's temporaries to the system, and fault them back in for
    the next, which slows uncompiled derivatives on a CPU. The `cnf` command calls this; a library
    must not change its host's allocator unasked. Other allocators are not affected.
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
