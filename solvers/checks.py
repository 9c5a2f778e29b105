"""Checks of single settings. Each raises a `ValueError` that names the setting."""

import math
from numbers import Integral, Real


def check_size(name: str, value: object, *, zero: bool = False) -> None:
    number = as_number(value)
    if not (0 < number < math.inf or (zero and number == 0)):
        kind = "zero or a positive number" if zero else "a positive number"
        raise ValueError(f"{name} must be {kind}, not {value!r}.")


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def as_number(value: object) -> float:
    """The value as a float, or NaN if it is not a real number."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
