"""Checks of arguments, each returning the value in its plain type."""

import math
from numbers import Integral, Real
from typing import Any


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


def weight(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number that is not negative, got {value!r}.")
    return float(value)


def shaped(name: str, result: Any, *shapes: tuple[int, ...]) -> Any:
    """Check what a user's function returned against the shapes that it may have."""
    shape = getattr(result, "shape", None)
    if shape is None or not hasattr(result, "requires_grad") or tuple(shape) not in shapes:
        got = (
            f"shape {tuple(result.shape)}"
            if hasattr(result, "requires_grad")
            else type(result).__name__
        )
        raise ValueError(f"{name} must return a tensor of shape {shapes[0]}, but returned {got}.")
    return result
