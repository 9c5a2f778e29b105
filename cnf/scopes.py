"""Scopes that set a context variable, and put it back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

_Value = TypeVar("_Value")
times_are_trusted = ContextVar("times_are_trusted", default=False)


@contextmanager
def holding(variable: ContextVar[Any], value: _Value) -> Iterator[_Value]:
    """Give a context variable this value within a `with` block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def trusted_times() -> Iterator[None]:
    """Within this scope, tensors of times are known to be in range, and are not read to check."""
    with holding(times_are_trusted, True):
        yield
