"""The table of jet rules.

A rule is called as `rule(op, *args, **kwargs)`. It may return `NotImplemented` to leave a form of
the operation to the fallback.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.jet import Jet

RULES: dict[Callable, Callable] = {}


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


def mark_aliased(*values: Any) -> None:
    """Note that these jets stand for tensors which may be views of one another."""
    for value in values:
        if isinstance(value, Jet):
            value.aliased = True
