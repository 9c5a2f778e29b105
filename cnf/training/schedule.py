"""A training's budget, and the schedule of its learning rate, validations and early stopping."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_RISE = 0.02  # the fraction of the budget over which the learning rate rises
# Validation comes at least this many times in a run, unless that leaves fewer steps in between.
_VALIDATIONS, _CLOSEST_VALIDATIONS = 20, 20
_LEAST_GAIN = 1e-3  # nats
_WARM_UP_RATE = 0.25  # At likelihood's rate, the noise in flow matching's gradient drowns it.
# The last anneal takes this fraction of the steps that led to the best weights.
_ANNEAL, _SHORTEST_ANNEAL, _ANNEAL_VALIDATIONS = 0.2, 20, 4


class Budget:
    """A limit of `steps` or `seconds`, whichever comes first. Its clock starts when it is made."""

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
        """Return the part used after `step` steps, from 0 to 1. There is always a first step."""
        if step == 0:
            return 0.0
        elapsed = self.elapsed
        if self._first_step_ended is None:
            self._first_step_ended = elapsed
        fractions = [] if self.steps is None else [step / self.steps]
        if self.seconds is not None:
            # Reading and compiling count against the deadline, but must not eat the rate's rise.
            span = self.seconds - self.reserve - self._first_step_ended
            fractions.append((elapsed - self._first_step_ended) / span if span > 0 else 1.0)
        return min(1.0, max(fractions))

    def state_dict(self) -> dict[str, Any]:
        return {"elapsed": self.elapsed, "reserve": self.reserve, "first": self._first_step_ended}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Add the seconds from before the checkpoint to those that have passed since the start."""
        self._start -= state["elapsed"]
        self.reserve, self._first_step_ended = state["reserve"], state["first"]


def rise(spent: float) -> float:
    """Return the learning rate's factor in its linear rise from a tenth, and 1 afterwards."""
    return min(1.0, 0.1 + 0.9 * spent / _RISE)


def learning_rate_factor(spent: float, hold: float = 0.0) -> float:
    """Return the rate over its peak: a short rise, 1 until `hold`, then a cosine fall to zero."""
    fallen = max(spent - hold, 0.0) / (1 - hold)
    return rise(spent) * (1 + math.cos(math.pi * fallen)) / 2


@dataclass
class Schedule:
    """Where a training stands in its phases: warm-up, descent, and the anneal of early stopping.

    Fractions are of the budget. A checkpoint holds these numbers by position.
    """

    warming_up: bool
    progress: float = 0.0
    """The fraction that the objective is told of. It stands still if the budget is extended."""
    start_step: int = 0
    start_fraction: float = 0.0
    """Where the warm-up ended, and the rate began to rise anew."""
    rate_scale: float = 1.0
    """Halved whenever training runs away with the solver's error."""
    validated_step: int = 0
    validated_fraction: float = 0.0
    loss_to_beat: float = math.inf
    stalls: int = 0
    anneal_steps: int = 0
    last_step: int | None = None
    """The step at which early stopping ends the training, once validation has stalled."""

    def advance(self, step: int, spent: float) -> None:
        if self.start_step and step == self.start_step + 1:
            self.start_fraction = spent  # That step may have compiled, which must not eat the rise.
        self.progress = max(self.progress, spent)
        self.start_fraction = min(self.start_fraction, spent)
        self.validated_fraction = min(self.validated_fraction, spent)

    def end_warm_up(self, step: int, spent: float) -> None:
        self.warming_up, self.start_step, self.start_fraction = False, step, spent

    def rate_factor(self, step: int, spent: float, hold: float = 0.0) -> float:
        if self.warming_up:
            return _WARM_UP_RATE * rise(spent)
        fraction = (spent - self.start_fraction) / (1 - self.start_fraction)
        return self.rate_scale * self._anneal_left(step) * learning_rate_factor(fraction, hold)

    def objective_progress(self, step: int) -> float:
        """Return the progress to tell the objective. Under early stopping it still reaches 1."""
        return self.progress + (1 - self.progress) * (1 - self._anneal_left(step))

    def validation_is_due(self, step: int, spent: float, most_steps: int) -> bool:
        if spent - self.validated_fraction >= 1 / _VALIDATIONS:
            most_steps = min(most_steps, _CLOSEST_VALIDATIONS)
        elif self.last_step is not None:
            part = max(self.anneal_steps // _ANNEAL_VALIDATIONS, _CLOSEST_VALIDATIONS)
            most_steps = min(most_steps, part)
        return step - self.validated_step >= most_steps

    def count_stall(self, loss: float, loss_scale: float) -> None:
        if loss < self.loss_to_beat:
            self.loss_to_beat, self.stalls = loss - _LEAST_GAIN * loss_scale, 0
        else:
            self.stalls += 1

    def begin_anneal(self, step: int, best_step: int) -> None:
        self.anneal_steps = max(round(_ANNEAL * (best_step - self.start_step)), _SHORTEST_ANNEAL)
        self.last_step = step + self.anneal_steps

    def reset_stalls(self) -> None:
        self.stalls, self.last_step = 0, None

    def _anneal_left(self, step: int) -> float:
        return 1.0 if self.last_step is None else (self.last_step - step) / self.anneal_steps
