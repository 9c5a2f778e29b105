"""Helpers for torch's distributions and transforms: moving, pickling, and an exact support."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, transforms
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
    """Yield the tensors of a module, a distribution, a transform or a list of them."""
    if isinstance(value, nn.Module):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, _CONTAINERS):
        for item in attributes_without_caches(value).values():
            yield from tensors_in(item)


def reachable(transform: Transform, x: Tensor) -> Tensor:
    """Say for each sample whether it is the image of a finite point.

    Torch's own `codomain` describes only the last part of a composition, and includes the bounds.
    """
    if isinstance(transform, transforms.IndependentTransform):
        return reachable(transform.base_transform, x)
    if isinstance(transform, transforms.ComposeTransform):
        inside = x.new_ones(len(x), dtype=torch.bool)
        for part in reversed(transform.parts):
            inside, x = inside & reachable(part, x), part.inv(x.clone())
        return inside
    if isinstance(transform, transforms.CatTransform | transforms.StackTransform):
        joined = isinstance(transform, transforms.CatTransform)
        pieces = x.split(getattr(transform, "lengths", 1), transform.dim)
        each = [
            reachable(part, piece if joined else piece.squeeze(transform.dim))
            for part, piece in zip(transform.transforms, pieces, strict=True)
        ]
        return torch.stack(each).all(0)
    if isinstance(transform, transforms.SigmoidTransform):
        return all_of_sample((x > 0) & (x < 1))  # Its inverse clamps, and so stays finite.
    finite = transform.inv(x.clone()).isfinite()  # The user's own may write to its input.
    return all_of_sample(transform.codomain.check(x)) & all_of_sample(finite)


def all_of_sample(condition: Tensor) -> Tensor:
    """Say for each sample whether a condition holds in all its entries."""
    return condition.flatten(1).all(1) if condition.ndim > 1 else condition
