"""Checks that autograd's graph of a function gives the derivatives of its values.

Watching one evaluation raises suspicion, and finite differences settle it. They can be wrong too,
so a gap counts only if both slopes hold steady over several step sizes. The functions checked take
`(batch, ...)` to `(batch, ...)`, each row by itself. Checks read on the host, and pass where that
is impossible.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cnf._torch_compat import (
    can_read,
    custom_function,
    is_fused_normalisation,
    is_once_differentiable,
    is_transformed,
    operation_name,
)
from cnf.calculus.decompositions import decomposed
from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.memory import tensors_among
from cnf.calculus.tape import Tape, graph_nodes
from solvers.replay_state import RandomState
from solvers.trusted import TrustedFunction, detach

Function = Callable[[Tensor], Tensor]

CUT_GRAPH = (
    "changes with its input in a way that autograd does not see, so its derivatives would come "
    "out wrong; remove any detach, no_grad or NumPy on the input's path, and pass "
    "create_graph=True to torch.autograd.grad."
)

_GROSS = 0.02  # A gap that counts, as a fraction of the slope.
_STEADY = 0.05  # How far either slope may move between step sizes, as a fraction of the gap.
_BY_CHANCE = 0.02  # The fraction of rows in which ripples finer than the steps might mimic a gap.

# Results that owe nothing to their argument's values, or that differ only at isolated points.
_UNRELATED = {
    *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"),
    *("new_empty", "isfinite", "isnan", "isinf", "eq", "ne", "__eq__", "__ne__"),
}
# The arguments whose values are read, where others lend only a shape or a dtype.
_READ = {
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as", "to"), slice(1)),
    "new_tensor": slice(1, None),
}


class Cuts(TorchFunctionMode):
    """A scope that detects values leaving the autograd graph, which may yet be harmless."""

    found = False

    def __torch_function__(
        self, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.found or op is detach or getattr(result, "requires_grad", False):
            return result
        inputs, outputs = _flow_of_values(op, args, kwargs, result)
        if any(x.requires_grad for x in inputs) and (
            isinstance(result, np.ndarray | float)
            or op is Tensor.tolist
            or any(_is_continuous(y) and not y.requires_grad for y in outputs)
        ):
            self.found = True
        return result


class Switches(TorchFunctionMode):
    """A scope that detects branches: comparisons of values from `x` that enter the arithmetic.

    Any other discrete choice, such as an `argmax`, counts too.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.found = False
        self._varying = {id(x): x}  # Holding the tensors keeps their ids from being used again.

    def __torch_function__(
        self, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = _flow_of_values(op, args, kwargs, result)
        if varying := [x for x in inputs if id(x) in self._varying]:
            discrete = not all(map(_is_continuous, varying))
            self.found |= discrete and any(map(_is_continuous, outputs))
            self._varying.update((id(y), y) for y in outputs)
        return result


def _flow_of_values(
    op: Callable, args: tuple, kwargs: dict | None, result: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors whose values an operation read, and those that it wrote."""
    name = getattr(op, "__name__", "")
    if name in _UNRELATED:
        return [], []
    read = [*args, *(kwargs or {}).values()][_READ.get(name, slice(None))]
    return tensors_among(read), tensors_among([args[0] if name == "__setitem__" else result])


def _is_continuous(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def require_sound(fn: Function, x: Tensor) -> None:
    """Raise if autograd's derivatives of `fn` near x are not those of its values."""
    if not _can_check(x):
        return
    with torch.no_grad(), Tape() as tape, decomposed(track_statistics=False):
        watched = tape.watch(detach(x))
        with Cuts() as cuts:
            y = fn(watched)
        functions = custom_functions(y, watched)
    if (cuts.found or functions or not y.requires_grad) and is_cut(fn, x):
        raise DerivativeError(f"The function {CUT_GRAPH}")
    require_differentiable_backward(fn, x, functions)


def is_cut(fn: Function, x: Tensor) -> bool:
    """Say whether finite differences near x clearly contradict the graph's first derivative."""
    return _can_check(x) and _contradicted(fn, _off_special_points(x))


def custom_functions(y: Tensor, source: Tensor) -> list[str]:
    """Name the user's `autograd.Function`s between a watched tensor and y."""
    found = (custom_function(node) for node in graph_nodes([y], source))
    return sorted({f.__name__ for f in found if f and not issubclass(f, TrustedFunction)})


def require_differentiable_backward(fn: Function, x: Tensor, functions: Sequence[str]) -> None:
    """Raise if the second or third derivatives through these custom functions are wrong."""
    if not (functions and _can_check(x)):
        return
    x = _off_special_points(x)
    gradient = _pulled_back(fn, x)
    if _contradicted(gradient, x) or _contradicted(_pulled_back(gradient, x), x):
        raise DerivativeError(
            f"The backward pass of {' or '.join(functions)} is not differentiable, and higher "
            "derivatives are needed; write it in torch operations on tensors from "
            "ctx.save_for_backward."
        )


def _can_check(x: Tensor) -> bool:
    return x.numel() > 0 and x.dtype.itemsize >= 4 and can_read(x) and not is_transformed()


def _contradicted(fn: Function, x: Tensor) -> bool:
    random_state = RandomState(x.device)

    def repeatable(point: Tensor) -> Tensor:
        with random_state.replayed(), decomposed(track_statistics=False):
            return fn(point.clone()).reshape(len(x), -1)

    try:
        with torch.no_grad(), Tape() as tape:
            return _has_steady_gap(tape, repeatable, x)
    except (RuntimeError, ValueError):
        return False  # A trial point may be outside the function's domain, which proves nothing.


def _has_steady_gap(tape: Tape, fn: Function, x: Tensor) -> bool:
    """Say whether autograd's slope differs from central differences at several step sizes."""
    eps, direction = torch.finfo(x.dtype).eps, _direction(x)

    def at(step: float) -> tuple[Tensor, Tensor]:
        """Return the terms of a weighted sum of the outputs, and those of its slope by autograd."""
        watched = tape.watch(x + step * direction)
        y = fn(watched)
        weights = _irregular(y, 1.0)
        (gradient,) = tape.gradient([y], [watched], [weights], last=True)
        return weights * detach(y), (gradient * direction).reshape(len(x), -1)

    value, claimed = at(0.0)

    def difference(step: float) -> tuple[Tensor, Tensor]:
        """Return the central difference, and how much autograd's slope varies over the step."""
        (ahead, after), (behind, before) = at(step), at(-step)
        drift = torch.maximum((after - claimed).norm(dim=1), (before - claimed).norm(dim=1))
        return (ahead - behind) / (2 * step), drift

    step = eps ** (1 / 3)
    found, drift = difference(step)
    slope = claimed.norm(dim=1) + found.norm(dim=1)
    # A small result may be what is left of terms of size 1, and have their rounding errors.
    rounding = 4 * eps * (1 + value.norm(dim=1) + slope)
    gap = (claimed.sum(1) - found.sum(1)).abs()
    suspect = (gap > _GROSS * slope + 10 * rounding / step) & (drift <= _STEADY * gap)
    for _ in range(4):
        step /= 8
        if step < 64 * eps or not suspect.any():
            break
        finer, drift = difference(step)
        suspect &= (finer - found).sum(1).abs() <= _STEADY * gap + rounding / step
        suspect &= drift <= _STEADY * gap
    return int(suspect.sum()) > _BY_CHANCE * len(x)


def _pulled_back(fn: Function, centre: Tensor) -> Function:
    """Return x -> u(x)' Dfn(x). Since u varies, its derivative tests the path of cotangents too."""
    direction = _direction(centre)

    def gradient(x: Tensor) -> Tensor:
        with Tape() as tape:
            tilt = ((x - centre) / direction).reshape(len(x), -1).mean(1, keepdim=True)
            x = tape.watch(x)
            y = fn(x.clone()).reshape(len(x), -1)
            return tape.gradient([y], [x], [_irregular(y, 2.0) * (1 + tilt)])[0]

    return gradient


def _off_special_points(x: Tensor) -> Tensor:
    """Perturb x a little, keeping signs, since slopes vanish and kinks lie at round numbers."""
    x = detach(x)
    nudge = _irregular(x, 3.0).abs()
    return torch.where(x == 0, 0.4 * nudge, x * (1 - 0.03 * nudge))


def _direction(x: Tensor) -> Tensor:
    return _irregular(x, 0.5) * x.abs().clamp(min=1)


def _irregular(like: Tensor, phase: float) -> Tensor:
    """Return pseudo-random numbers of size 0.5 to 1 and either sign, without a generator."""
    index = torch.arange(like.numel(), dtype=like.dtype, device=like.device)
    wave = torch.sin((index % 1009 + phase).square()).reshape(like.shape)
    return (wave + torch.ones_like(wave).copysign(wave)) / 2


def refuse_unsound_graph(outputs: Sequence[Tensor], source: Tensor) -> None:
    """Raise if an operation between `source` and the outputs has wrong higher derivatives."""
    for node in graph_nodes(outputs, source):
        if is_fused_normalisation(node):
            raise DerivativeError(
                f"Torch's higher derivatives of {operation_name(node)} are wrong, "
                "and it is called where it cannot be decomposed; use the unscripted torch.nn layer."
            )
        function = custom_function(node)
        if function is not None and is_once_differentiable(function.backward):
            raise DerivativeError(
                f"{function.__name__} is once_differentiable, and higher derivatives are needed; "
                "write it, or its backward pass, in differentiable torch operations."
            )
