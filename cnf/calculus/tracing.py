"""Jets through ordinary PyTorch code: each operation is looked up in a table of rules."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.utils._pytree import tree_flatten, tree_unflatten

from cnf.calculus.autodiff import push_forward
from cnf.calculus.errors import DerivativeError, UntraceableError
from cnf.calculus.events import report
from cnf.calculus.gradients import outside_inference_mode
from cnf.calculus.jet import Jet, Value, plain
from cnf.calculus.rules import RULES
from cnf.calculus.rules.pointwise import by_autograd
from cnf.calculus.rules.table import mark_aliased, with_torch_keywords
from cnf.calculus.scopes import setting
from cnf.calculus.spelling import spelt_out
from solvers import SolverError

_IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_NEEDS_A_TENSOR = {"grad", "backward", "item", "numpy", "tolist", "register_hook", "__setitem__"}

_announced: set[str] = set()
_quiet: ContextVar[bool] = ContextVar("quiet", default=False)
_tally: ContextVar[Counter[str] | None] = ContextVar("tally", default=None)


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


def propagate(
    fn: Callable[[Value], Sequence[Value]], x: Value, *, scalars: Collection[int] = ()
) -> Sequence[Value]:
    """Return the jets of `fn(x)`'s outputs: by the rules if they can follow, else by autodiff."""
    if not isinstance(x, Jet):
        with spelt_out():
            return fn(x)
    outputs = trace(fn, x)
    return push_forward(fn, [x], scalars=scalars) if outputs is None else outputs


def trace(fn: Callable[[Value], Sequence[Value]], x: Jet) -> Sequence[Value] | None:
    """Return `fn(x)`, or `None` if it runs code that jets cannot follow."""
    x = copy(x)
    x.aliased = True
    try:
        with outside_inference_mode(), _set_fwd_grad_enabled(True):
            return fn(x)
    except (DerivativeError, SolverError, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # If the code itself is at fault, it fails again on plain tensors, in torch's own words.
        report("autodiff")
        reason = str(error).partition("\n")[0]
        _announce(
            f"Jets cannot follow this function ({reason}), so all of it takes slower autodiff."
        )
        return None


def quietly() -> AbstractContextManager[bool]:
    """Do not announce fallbacks, for work that is too small for its speed to matter."""
    return setting(_quiet, True)


def tally() -> AbstractContextManager[Counter[str]]:
    """Count how many numbers take their derivatives `"by rule"`, and how many `"by autodiff"`."""
    return setting(_tally, Counter())


def dispatch(op: Callable, args: tuple, kwargs: dict) -> Any:
    """Apply an operation to arguments of which some are jets."""
    if not torch._C._is_fwd_grad_enabled():
        # Only a custom Function's forward pass turns this off; following on would bypass its
        # own backward pass.
        raise UntraceableError("it calls a custom autograd.Function")
    if kwargs.get("out") is not None:
        raise UntraceableError("it passes out=")
    if kwargs.get("inplace"):
        return _overwrite(args[0], dispatch(op, args, {**kwargs, "inplace": False}))
    if op in RULES:
        result = RULES[op](op, *args, **with_torch_keywords(op, kwargs))
        if result is not NotImplemented:
            _note("by rule", result)
            return result
    name = getattr(op, "__name__", repr(op))
    if name in _NEEDS_A_TENSOR:
        raise UntraceableError(f"it calls {name}")
    if name in _IN_PLACE_OPERATORS:
        return _overwrite(args[0], dispatch(getattr(Tensor, "__" + name[3:]), args, kwargs))
    if name.endswith("_") and not name.endswith("__"):
        fresh = getattr(Tensor, name[:-1], None)
        if not callable(fresh):
            raise UntraceableError(f"it calls {name}")
        return _overwrite(args[0], dispatch(fresh, args, kwargs))
    _announce(f"Jets have no rule for {name}, so it takes slower autodiff; see register_jet_rule.")
    report("autodiff")
    if _is_pointwise(op, name):
        result = by_autograd(op, *args, **kwargs)
        if result is not NotImplemented:
            mark_aliased(*args, result)  # Some, like `positive`, return their input.
            return result
    return _by_autodiff(op, args, kwargs)


def _overwrite(target: Value, result: Value) -> Jet:
    """Stand in for an operation in place, which is sound only if nothing else sees the memory."""
    if not isinstance(target, Jet) or target.aliased or not isinstance(result, Jet):
        raise UntraceableError("it writes in place to a view, an input or a constant")
    target.value, target.first, target.second = result.value, result.first, result.second
    target.frame = result.frame
    return target


def _is_pointwise(op: Callable, name: str) -> bool:
    if (getattr(op, "__module__", None) or "torch").partition(".")[0] != "torch":
        return False
    packet = getattr(torch.ops.aten, name, None)
    overload = getattr(packet, "default", None)
    return overload is not None and torch.Tag.pointwise in overload.tags


def _by_autodiff(op: Callable, args: tuple, kwargs: dict) -> Any:
    leaves, call = tree_flatten((args, kwargs))
    slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Jet | Tensor)]
    outputs: list[Any] = []
    structure: list[Any] = []

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        filled = dict(zip(slots, tensors, strict=True))
        args, kwargs = tree_unflatten([filled.get(i, leaf) for i, leaf in enumerate(leaves)], call)
        outputs[:], *structure[:] = tree_flatten(op(*args, **kwargs))
        tensors_out = [y for y in outputs if isinstance(y, Tensor)]
        if any(y.is_complex() for y in tensors_out):
            raise UntraceableError("it computes with complex numbers")
        return tensors_out

    jets = push_forward(on_tensors, [leaves[i] for i in slots])
    mark_aliased(*leaves, *jets)
    _note("by autodiff", *leaves, *jets)
    remaining = iter(jets)
    merged = [next(remaining) if isinstance(y, Tensor) else y for y in outputs]
    return tree_unflatten(merged, structure[0])


def _note(way: str, *values: Any) -> None:
    if (counts := _tally.get()) is not None:
        counts[way] += max((plain(u).numel() for u in values if isinstance(u, Jet)), default=0)


def _announce(message: str) -> None:
    if not _quiet.get() and message not in _announced:
        _announced.add(message)
        warnings.warn(message, stacklevel=2)
