"""How much of a run's steps or seconds is spent, and the learning rate that follows from it."""

import math
import time
from collections.abc import Callable
from typing import Any

_RISE = 0.02


class Budget:
    """Ends at `steps` or after `seconds`, whichever comes first. Its clock starts with it."""

    def __init__(
        self,
        steps: int | None,
        seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.steps, self.seconds = steps, seconds
        self.reserve = 0.0  # seconds kept back for the last step and validation
        self._clock, self._start = clock, clock()
        self._first_step_ended: float | None = None

    @property
    def elapsed(self) -> float:
        return self._clock() - self._start

    def spent(self, step: int) -> float:
        """Return the share used after `step` steps, from 0 to 1. There is always a first step."""
        if step == 0:
            return 0.0
        elapsed = self.elapsed
        if self._first_step_ended is None:
            self._first_step_ended = elapsed
        shares = [] if self.steps is None else [step / self.steps]
        if self.seconds is not None:
            # Reading and compiling count against the deadline, but must not eat the rate's rise.
            span = self.seconds - self.reserve - self._first_step_ended
            shares.append((elapsed - self._first_step_ended) / span if span > 0 else 1.0)
        return min(1.0, max(shares))

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed, "reserve": self.reserve, "first": self._first_step_ended}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Add the seconds of earlier sittings to those that this one has taken so far."""
        self._start -= state["elapsed"]
        self.reserve, self._first_step_ended = state["reserve"], state["first"]


def rise(spent: float) -> float:
    return min(1.0, 0.1 + 0.9 * spent / _RISE)


def learning_rate_factor(spent: float, hold: float = 0.0) -> float:
    """A short linear rise, the peak up to the share `hold`, then half a cosine down to zero."""
    fallen = max(spent - hold, 0.0) / (1 - hold)
    return rise(spent) * (1 + math.cos(math.pi * fallen)) / 2
