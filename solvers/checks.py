"""Checks of single arguments. Each returns the value in its plain type, or names it in an error."""

import math
from numbers import Integral, Real


def whole_number(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def positive_number(name: str, value: object) -> float:
    if not 0 < (number := as_number(value)) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return number


def non_negative_number(name: str, value: object) -> float:
    if not 0 <= (number := as_number(value)) < math.inf:
        raise ValueError(f"{name} must be a number that is not negative, got {value!r}.")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return value


def as_number(value: object) -> float:
    """The value as a float, or NaN if it is not a real number."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
