"""Registration of jet rules, built-in and users', and the helpers that rules share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.jet import RULES, Jet, Value, plain


def register_jet_rule(op: Callable, rule: Callable) -> None:
    """Add a jet rule for an operation, or replace the one that it has, for the whole process.

    Args:
        op: A torch function, tensor method or custom operator. `torch.name` covers the method
            `Tensor.name` too.
        rule: Gets the operation's arguments, some of them `cnf.Jet`s, and returns its result as
            one. It must treat a jet's parts with torch operations, since they may be jets again.

    Examples:
        >>> import cnf, torch
        >>> def asinh(u):
        ...     slope = torch.rsqrt(1 + u.value**2)
        ...     return u.chain(torch.asinh(u.value), slope, -u.value * slope**3)
        >>> cnf.register_jet_rule(torch.asinh, asinh)
    """
    if not callable(op) or not callable(rule):
        raise TypeError(
            f"register_jet_rule takes an operation and a function, got {op!r}, {rule!r}."
        )
    name = getattr(op, "__name__", "")
    ops = [op]
    if op is getattr(torch, name, None) and hasattr(Tensor, name) and name != "where":
        ops.append(getattr(Tensor, name))
    for each in ops:
        RULES[each] = lambda _, /, *args, **kwargs: rule(*args, **kwargs)


def _operations(names: str) -> list[Callable]:
    """Return every function and tensor method that has one of these space-separated names."""
    homes = (torch, Tensor, functional, torch.special)
    found = [getattr(home, name, None) for name in names.split() for home in homes]
    return [op for op in found if callable(op)]


def rule(names: str, *others: Callable) -> Callable[[Callable], Callable]:
    """Enter the decorated function as the rule for the named operations, and for `others`."""

    def enter(function: Callable) -> Callable:
        RULES.update(dict.fromkeys([*_operations(names), *others], function))
        return function

    return enter


def promoted(constant: Value, partner: Value) -> Value:
    """Give a constant the dtype in which it meets a jet, before a rule computes with it alone."""
    if isinstance(constant, np.generic):
        return constant.item()
    if isinstance(constant, Tensor) and isinstance(partner, Jet):
        return constant.to(torch.result_type(constant, plain(partner)))
    return constant


def substituted(values: Sequence[Any], slots: Sequence[int], new: Sequence[Tensor]) -> list[Any]:
    """Return an operation's arguments, with new ones at these positions."""
    at_slot = dict(zip(slots, new, strict=True))
    return [at_slot.get(i, value) for i, value in enumerate(values)]
