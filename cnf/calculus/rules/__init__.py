"""The ways to enter a jet rule in the table: `rule` for built-in ones, and a function for users."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.jet import RULES, Jet, Value, plain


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


def promoted(constant: Value, partner: Value) -> Value:
    """Give a constant the dtype in which it meets a jet, before a rule computes with it alone."""
    if isinstance(constant, np.generic):
        return constant.item()
    if isinstance(constant, Tensor) and isinstance(partner, Jet):
        return constant.to(torch.result_type(constant, plain(partner)))
    return constant


def register_jet_rule(op: Callable, rule: Callable) -> None:
    """Teach jets an operation, or replace the rule that they have for it.

    `op` is a torch function, tensor method or custom operator; `torch.name` covers the method
    `Tensor.name` too. `rule` gets the operation's arguments, some of them `cnf.Jet`s, and returns
    its result as one. It must treat a jet's parts with torch operations: they may be jets again.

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
