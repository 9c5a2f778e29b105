"""Moving distributions and transforms, which are not modules, along with a flow."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

_CONTAINERS = (Distribution, Transform, Constraint)


def moved(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy with every tensor moved. Modules and parameters move in place, as usual."""
    if isinstance(value, nn.Module):
        return value._apply(move)
    if isinstance(value, nn.Parameter):
        value.data = move(value.data)
        return value
    if isinstance(value, Tensor):
        return move(value)
    if type(value) in (list, tuple):
        return type(value)(moved(item, move) for item in value)
    if not isinstance(value, _CONTAINERS):
        return value
    result = copy(value)
    for name, item in vars(value).items():
        # A plain transform's `_inv` is a cached weak reference to the inverse of the original.
        cached = name == "_inv" and not isinstance(item, Transform)
        vars(result)[name] = None if cached else moved(item, move)
    return result


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple) or isinstance(value, _CONTAINERS):
        for item in value if isinstance(value, list | tuple) else vars(value).values():
            yield from tensors_in(item)
