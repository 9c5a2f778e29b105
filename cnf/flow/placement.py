"""Moving and copying distributions and transforms, which are not modules, along with a flow."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from cnf._torch_compat import InverseTransform, attributes_without_caches, move_module

_CONTAINERS = (Distribution, Transform, Constraint)


def moved(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy with every tensor moved. Modules and parameters move in place, as usual."""
    if isinstance(value, nn.Module):
        return move_module(value, move)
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
    vars(result).update(
        {name: moved(item, move) for name, item in attributes_without_caches(value).items()}
    )
    return result


def picklable(value: Any) -> Any:
    """Return a copy without caches, which shares the tensors and survives pickle and deepcopy."""
    if type(value) in (list, tuple):
        return type(value)(map(picklable, value))
    if isinstance(value, nn.Module) or not isinstance(value, _CONTAINERS):
        return value
    result = _Inverse(value.inv) if type(value) is InverseTransform else copy(value)
    vars(result).update(
        {name: picklable(item) for name, item in attributes_without_caches(value).items()}
    )
    return result


class _Inverse(InverseTransform):
    """An inverse that keeps its transform when pickled; torch's own takes it for a cache."""

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple) or isinstance(value, _CONTAINERS):
        for item in (
            value if isinstance(value, list | tuple) else attributes_without_caches(value).values()
        ):
            yield from tensors_in(item)
