"""Calling a user's function: on copies of its arguments, and so that a failure names it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from cnf._torch_compat import can_read, lacks_graph
from cnf.calculus.diagnostics import FINAL_ERRORS
from cnf.calculus.jet import Jet, Value, plain
from cnf.calculus.tape import Tape
from cnf.errors import FunctionError, quoted, where_and_why
from cnf.scopes import holding
from solvers import SolverError

_RUNAWAY = 1e6  # A function that overflows so far out is not at fault.

_tolerated: ContextVar[float | None] = ContextVar("tolerated", default=None)


def naming_failures() -> AbstractContextManager[Any]:
    """Within this scope, `guarded` raises a `FunctionError` for an exception, NaN or infinity."""
    return holding(_tolerated, 0.0)


def tolerating(fraction: float) -> AbstractContextManager[Any]:
    """Let this fraction of a call's points have no finite value, for a caller that copes."""
    return holding(_tolerated, None if _tolerated.get() is None else fraction)


def isolated(function: Callable, *arguments: Any) -> Any:
    """Call a function so that it shares no memory with the caller, and may itself call autograd."""
    try:
        return _copied(function(*map(_copied, arguments)))
    except RuntimeError as error:
        if not lacks_graph(error) or any(isinstance(argument, Jet) for argument in arguments):
            raise
    with Tape() as tape:
        result = function(*(tape.watch(x) if x.is_floating_point() else x for x in arguments))
    return tape.result(result)


def guarded(key: str, function: Callable, *arguments: Value, zeros: float = 0) -> Any:
    """Call `function(x)` or `function(t, x)` in isolation. `key` is its name in a config.

    A log-density may be -inf at as many points as `zeros` says.
    """
    tolerated, x = _tolerated.get(), arguments[-1]
    try:
        result = isolated(function, *arguments)
    except FINAL_ERRORS:
        raise
    except Exception as error:
        if isinstance(x, Jet):  # The caller tries again on plain tensors.
            raise
        if len(arguments) == 2 and needs_one_time(function, *arguments):
            if tolerated is None:
                raise ValueError(f"The {key.rpartition('.')[2]} {one_time_only(error)}") from error
            raise FunctionError(f"{key} {one_time_only(error)}") from error
        if tolerated is None:
            raise
        place = _place(_narrowed(function, arguments), 0)
        raise FunctionError(
            f"{key} failed on points of shape {tuple(x.shape)}, such as {place}, and raised"
            f"{where_and_why(error)}; correct it."
        ) from error
    if tolerated is not None and tolerated < 1 and isinstance(result, Tensor | Jet):
        _require_finite(key, plain(result), arguments, tolerated, zeros)
    return result


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Turn an exception from the user's code that calls a flow into a `FunctionError`."""
    try:
        yield
    except (SolverError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise FunctionError(f"{what} raised{where_and_why(error)}; correct it.") from error


def guarded_draw(key: str, draw: Callable[[torch.Size], Tensor], shape: torch.Size) -> Tensor:
    """Return a distribution's samples. `key` is its name in a config."""
    if _tolerated.get() is None:
        return draw(shape)
    try:
        samples = draw(shape)
    except FINAL_ERRORS:
        raise
    except Exception as error:
        raise FunctionError(
            f"{key} could not be sampled{where_and_why(error)}; correct it."
        ) from error
    if can_read(samples) and not samples.isfinite().all():
        raise FunctionError(f"{key} drew samples that are NaN or infinite; correct it.")
    return samples


def shaped(name: str, result: Any, *shapes: tuple[int, ...]) -> Any:
    """Check what a user's function returned against the shapes that it may have."""
    like_a_tensor = hasattr(result, "requires_grad")
    if not like_a_tensor or tuple(result.shape) not in shapes:
        got = f"shape {tuple(result.shape)}" if like_a_tensor else type(result).__name__
        raise FunctionError(
            f"{name} must return a tensor of shape {shapes[0]}, but returned {got}."
        )
    return result


def needs_one_time(function: Callable, t: Tensor, x: Tensor) -> bool:
    """Say whether a function raises on these points' own times, but not on one that they share."""
    if not (t.ndim and len(t)):
        return False
    return not _raises(function, [t.flatten()[0], x]) and _raises(function, [t, x])


def one_time_only(error: Exception) -> str:
    """Return the rest of a sentence on a function for which `needs_one_time` holds."""
    return (
        "takes only one shared t, but here the points have their own times, shaped (batch, 1), and "
        f"it raised{where_and_why(error)}; write it in torch operations that broadcast, such as "
        "torch.where and t.expand(batch, 1)."
    )


def _require_finite(
    key: str, result: Tensor, arguments: tuple[Value, ...], tolerated: float, zeros: float
) -> None:
    result, x = result.detach(), plain(arguments[-1]).detach()
    if not (len(x) and can_read(result)) or result.sum().isfinite():
        return
    vanishes = result.isneginf()
    faulty = ~result.isfinite() & ~(vanishes & (vanishes.sum() <= zeros))
    faulty = faulty.reshape(len(x) if result.shape[:1] == x.shape[:1] else 1, -1).any(1)
    sizes = x.flatten(1).abs().amax(1)
    faulty = faulty & (sizes < _RUNAWAY)
    if faulty.sum() > tolerated * len(x):
        nearest = int(sizes.masked_fill(~faulty, torch.inf).argmin())
        raise FunctionError(
            f"{key} is NaN or infinite at {_place(arguments, nearest)}; make it finite "
            "everywhere, or bound the coordinates in model.transform."
        )


def _narrowed(function: Callable, arguments: tuple[Value, ...]) -> tuple[Value, ...]:
    """Bisect a batch on which a function raises, for as long as one half does too."""
    while (count := len(arguments[-1])) > 1:
        cuts = slice(count // 2), slice(count // 2, None)
        halves = (tuple(part[cut] if part.ndim else part for part in arguments) for cut in cuts)
        if (half := next((half for half in halves if _raises(function, half)), None)) is None:
            break
        arguments = half
    return arguments


def _raises(function: Callable, arguments: Any) -> bool:
    try:
        isolated(function, *arguments)
    except Exception:
        return True
    return False


def _place(arguments: tuple[Value, ...], row: int) -> str:
    *times, x = (plain(part).detach() for part in arguments)
    point = quoted([float(f"{u:.5g}") for u in x[row : row + 1].flatten().tolist()])
    return "".join(
        [f"x = {point}", *(f", t = {float(t[row] if t.ndim else t):.4g}" for t in times)]
    )


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor | Jet) else value
