"""Holding a function's autograd graph against finite differences.

Differences can be wrong too, so a gap counts only if both slopes hold steady over several step
sizes. The functions checked take `(batch, ...)` to `(batch, ...)`, each row by itself. Checks read
on the host, and pass where that is impossible.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cnf.calculus.errors import DerivativeError
from cnf.calculus.gradients import Tape, graph_nodes
from cnf.calculus.inspection import Cuts, is_ours
from cnf.calculus.spelling import spelt_out
from solvers.ambient import RandomState
from solvers.host import can_read, is_transformed

Function = Callable[[Tensor], Tensor]

CUT_GRAPH = (
    "changes with its input in a way that autograd does not see, so its derivatives would come "
    "out wrong; remove any detach, no_grad or NumPy on the input's path, and pass "
    "create_graph=True to torch.autograd.grad."
)

_GROSS = 0.02  # A gap that counts, as a share of the slope.
_STEADY = 0.05  # How far either slope may move between step sizes, as a share of the gap.
_BY_CHANCE = 0.02  # The share of rows in which ripples finer than the steps might mimic a gap.


def require_sound(fn: Function, x: Tensor) -> None:
    """Raise if autograd's derivatives of `fn` near x are not those of its values."""
    if not _can_check(x):
        return
    with torch.no_grad(), Tape() as tape, spelt_out(track_statistics=False):
        watched = tape.watch(x.detach())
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
    found = (getattr(node, "_forward_cls", None) for node in graph_nodes([y], source))
    return sorted({f.__name__ for f in found if f and not is_ours(f.__module__)})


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
        with random_state.replayed(), spelt_out(track_statistics=False):
            return fn(point.clone()).reshape(len(x), -1)

    try:
        with torch.no_grad(), Tape() as tape:
            return _has_steady_gap(tape, repeatable, x)
    except (RuntimeError, ValueError):
        return False  # A trial point may be outside the function's domain, which proves nothing.


def _has_steady_gap(tape: Tape, fn: Function, x: Tensor) -> bool:
    eps, direction = torch.finfo(x.dtype).eps, _direction(x)

    def at(step: float) -> tuple[Tensor, Tensor]:
        """Return the terms of a weighted sum of the outputs, and those of its slope by autograd."""
        watched = tape.watch(x + step * direction)
        y = fn(watched)
        weights = _irregular(y, 1.0)
        (gradient,) = tape.gradient([y], [watched], [weights], last=True)
        return weights * y.detach(), (gradient * direction).reshape(len(x), -1)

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
    """Move a little, keeping signs: at round numbers slopes vanish, and kinks lie in wait."""
    x = x.detach()
    nudge = _irregular(x, 3.0).abs()
    return torch.where(x == 0, 0.4 * nudge, x * (1 - 0.03 * nudge))


def _direction(x: Tensor) -> Tensor:
    return _irregular(x, 0.5) * x.abs().clamp(min=1)


def _irregular(like: Tensor, phase: float) -> Tensor:
    """Return numbers of size 0.5 to 1 and either sign, without drawing from any generator."""
    index = torch.arange(like.numel(), dtype=like.dtype, device=like.device)
    wave = torch.sin((index % 1009 + phase).square()).reshape(like.shape)
    return (wave + torch.ones_like(wave).copysign(wave)) / 2
