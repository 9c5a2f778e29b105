"""The interface between `cnf.train` and a trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from cnf.errors import FunctionError
from cnf.fields.mlp import MLP
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.distributed import ProcessGroup
from cnf.progress import Report
from cnf.seeds import seed_from
from cnf.training.schedule import Budget

Status = Literal["finished", "interrupted", "diverged", "failed"]
LogRow = dict[str, float | None]


class Fitted(NamedTuple):
    """A flow whose shape its training chose. Each block's own span gives the knots."""

    blocks: list[MLP]
    scale: float
    """The least spread of a coordinate at any time, which the solver's `atol` must resolve."""
    transform: ColumnTransform | None = None
    """If there is one, it replaces the config's, and the base is the standard normal."""
    base: tuple[list[float], list[float]] | None = None
    """In a box, the means and the scales of the Gaussian that takes that normal's place."""


class CheckpointHook(Protocol):
    def __call__(self, trainer: "Trainer", *, now: bool) -> None:
        """Save a trainer that is between two steps, if that is due or asked for `now`."""


class Trainer(ABC):
    """A training that can be stopped, saved and resumed.

    Every process of a group runs one. They decide alike, since they decide on the same numbers.
    """

    compiled = False
    """What `train.compile` has come to."""

    def __init__(self, budget: Budget, group: ProcessGroup) -> None:
        self.budget, self.group = budget, group
        self.step = self.skipped_steps = 0
        self.finished = False
        self.diagnosis = ""
        """Why it diverged."""
        self.failure: FunctionError | None = None
        """How a function of the user's failed."""
        self.log: list[LogRow] = []
        """The rows of `log.csv`. One of them has the `best_step`."""
        self.watcher: Callable[[LogRow], None] | None = None
        """Hears of each new row, while the weights are those that it describes."""

    def record(self, row: LogRow) -> None:
        self.log.append(row)
        if self.watcher is not None:
            self.watcher(row)

    @property
    @abstractmethod
    def best_step(self) -> int:
        """The step whose weights are kept, or 0 if nothing has been learnt."""

    @property
    def stalled(self) -> bool:
        """Whether early stopping has set in."""
        return False

    @abstractmethod
    def fit(
        self, report: Report, checkpoint: CheckpointHook, must_stop: Callable[[], bool]
    ) -> Status:
        """Train until the budget ends, `must_stop` says so or the loss diverges."""

    def fitted(self) -> Fitted | None:
        """Return the result so far, unless it is in the weights of the flow that was given."""
        return None

    def validated(self) -> CNF | None:
        """Return the flow of the last validation, unless `fitted` has it."""
        return None

    def revalidate(self) -> None:
        """Score the kept weights anew, after a move to a device whose random numbers differ."""
        return

    def doubts(self) -> list[str]:
        """Return what the user should hear about a training that has finished."""
        return []

    def late_gain(self) -> float | None:
        """Return the fall of the loss in the second half, if it was still falling at the end."""
        return None

    @abstractmethod
    def limit_reached(self) -> str:
        """Name the key of `train` that ended it."""

    @abstractmethod
    def initial_loss(self, state: dict[str, Any] | None = None) -> float:
        """Return the untrained flow's loss, as it is now or as a checkpoint's `state` has it."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Go on from a generator's saved state. That of another kind of device serves as a seed."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        generator.manual_seed(seed_from(state))
