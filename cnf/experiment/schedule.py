"""Where a training stands: its phase, its learning rate, and when it validates and stops."""

import math
from dataclasses import dataclass

from cnf.experiment.budget import learning_rate_factor, rise

# Validation comes at least this many times in a run, unless that leaves fewer steps in between.
_VALIDATIONS, _CLOSEST_VALIDATIONS = 20, 20
_LEAST_GAIN = 1e-3  # nats
_WARM_UP_RATE = 0.25  # At likelihood's rate, the noise in flow matching's gradient drowns it.
# The last anneal takes this share of the steps that led to the best weights.
_ANNEAL, _SHORTEST_ANNEAL, _ANNEAL_VALIDATIONS = 0.2, 20, 4


@dataclass
class Schedule:
    """Plain numbers, so that a checkpoint holds it whole. Shares are of the budget."""

    warming_up: bool
    progress: float = 0.0
    """The share that the objective is told of. It stands still if the budget is extended."""
    start_step: int = 0
    start_share: float = 0.0
    """Where the warm-up ended, and the rate began to rise anew."""
    caution: float = 1.0
    validated_step: int = 0
    validated_share: float = 0.0
    loss_to_beat: float = math.inf
    stalls: int = 0
    anneal_steps: int = 0
    last_step: int | None = None
    """Set once validation has stalled."""

    def advance(self, step: int, spent: float) -> None:
        if self.start_step and step == self.start_step + 1:
            self.start_share = spent  # That step may have compiled, which must not eat the rise.
        self.progress = max(self.progress, spent)
        self.start_share = min(self.start_share, spent)
        self.validated_share = min(self.validated_share, spent)

    def end_warm_up(self, step: int, spent: float) -> None:
        self.warming_up, self.start_step, self.start_share = False, step, spent

    def rate_factor(self, step: int, spent: float, hold: float = 0.0) -> float:
        if self.warming_up:
            return _WARM_UP_RATE * rise(spent)
        share = (spent - self.start_share) / (1 - self.start_share)
        return self.caution * self._anneal_left(step) * learning_rate_factor(share, hold)

    def objective_progress(self, step: int) -> float:
        """The last anneal ends the training early, so it runs through what is left of that too."""
        return self.progress + (1 - self.progress) * (1 - self._anneal_left(step))

    def validation_is_due(self, step: int, spent: float, most_steps: int) -> bool:
        if spent - self.validated_share >= 1 / _VALIDATIONS:
            most_steps = min(most_steps, _CLOSEST_VALIDATIONS)
        elif self.last_step is not None:
            part = max(self.anneal_steps // _ANNEAL_VALIDATIONS, _CLOSEST_VALIDATIONS)
            most_steps = min(most_steps, part)
        return step - self.validated_step >= most_steps

    def count_stall(self, loss: float, nat: float) -> None:
        if loss < self.loss_to_beat:
            self.loss_to_beat, self.stalls = loss - _LEAST_GAIN * nat, 0
        else:
            self.stalls += 1

    def begin_anneal(self, step: int, best_step: int) -> None:
        self.anneal_steps = max(round(_ANNEAL * (best_step - self.start_step)), _SHORTEST_ANNEAL)
        self.last_step = step + self.anneal_steps

    def forgive_stalls(self) -> None:
        self.stalls, self.last_step = 0, None

    def _anneal_left(self, step: int) -> float:
        return 1.0 if self.last_step is None else (self.last_step - step) / self.anneal_steps
