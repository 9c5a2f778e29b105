"""The table of jet rules.

A rule is called as `rule(op, *args, **kwargs)`. It may return `NotImplemented` to leave a form of
the operation to the fallback.
"""

from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.jet import Jet, Value, plain

RULES: dict[Callable, Callable] = {}

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def operations(names: str) -> list[Callable]:
    """Return every function and tensor method that has one of these space-separated names."""
    homes = (torch, Tensor, functional, torch.special)
    found = [getattr(home, name, None) for name in names.split() for home in homes]
    return [op for op in found if callable(op)]


def rule(names: str, *others: Callable) -> Callable[[Callable], Callable]:
    """Enter the decorated function as the rule for the named operations, and for `others`."""

    def enter(function: Callable) -> Callable:
        RULES.update(dict.fromkeys([*operations(names), *others], function))
        return function

    return enter


def with_torch_keywords(op: Callable, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Rename the NumPy keywords that torch's built-in operations accept, and rules do not."""
    if kwargs and isinstance(op, BuiltinFunctionType | MethodDescriptorType):
        return {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    return kwargs


def promoted(constant: Value, partner: Value) -> Value:
    """Give a constant the dtype in which it meets a jet, before a rule computes with it alone."""
    if isinstance(constant, np.generic):
        return constant.item()
    if isinstance(constant, Tensor) and isinstance(partner, Jet):
        return constant.to(torch.result_type(constant, plain(partner)))
    return constant


def mark_aliased(*values: Any) -> None:
    """Note that these jets stand for tensors which may be views of one another."""
    for value in values:
        if isinstance(value, Jet):
            value.aliased = True
