"""Scopes that set a context variable or seed the global generators, and put them back after."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import blake2b
from typing import Any, TypeVar

import torch
from torch import Tensor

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


def seed_from(state: Tensor) -> int:
    """Return a seed that follows from a generator's state, for code that takes no generator."""
    return int.from_bytes(blake2b(bytes(state.tolist()), digest_size=7).digest())


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of the CPU and of any device, and put them back afterwards."""
    others = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=others[0].type if others else "cpu"):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield
