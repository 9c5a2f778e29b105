"""Seeds for code that draws from the global generators, as a user's functions do."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import torch
from torch import Tensor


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
