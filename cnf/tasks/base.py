"""The interface of a task, and the registry that finds one by its objective's kind."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure

from cnf.config.root import Config
from cnf.data.columns import Columns
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import Objective
from cnf.objectives.distributed import ProcessGroup
from cnf.runs.run import Run
from cnf.training.base import Trainer
from cnf.training.schedule import Budget

TASKS: dict[str, type["Task"]] = {}


class Task(ABC):
    """One kind of problem: its defaults, objective, first weights, report and figure.

    It is made from a config as it was read. A subclass that sets `kind` is entered in `TASKS`.
    """

    kind: ClassVar[str]
    """The value of `objective.kind` that asks for it."""

    config: Config
    """The config, resolved with this task's defaults."""
    columns: Columns
    transform: ColumnTransform
    dtype: str
    """That of the saved flow."""
    objective: Objective
    facts: dict[str, Any]
    """The entries of `metrics.json` that are known before training."""
    arrays: dict[str, np.ndarray]
    """What the figure needs besides the flow."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            TASKS[cls.kind] = cls

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    @property
    def annealing(self) -> float:
        """The fraction of the training in which the loss's aim moves, and stalls do not count."""
        return 0.0

    @property
    def digest(self) -> str:
        """A hash of the data and its split, by which a resumed training knows them again."""
        return ""

    @abstractmethod
    def prepare(self, flow: CNF) -> None:
        """Give a new flow, which has no transform and is not compiled yet, its first weights."""

    def own_trainer(self, flow: CNF, budget: Budget, group: ProcessGroup) -> Trainer | None:
        """Return a trainer for a prepared flow, if descending the objective is not the way."""
        return None

    @abstractmethod
    def report(self, run: Run) -> dict[str, Any]:
        """Return the entries of `metrics.json` that say how good a saved run is."""

    @classmethod
    @abstractmethod
    def figure(cls, run: Run, flow: CNF) -> Figure:
        """Draw the fit of a saved run, from its folder and its `flow` alone."""

    @torch.no_grad()
    def start_at_rest(self, flow: CNF) -> None:
        """Make a new flow the identity."""
        for block in flow.blocks:
            for weight in self.config.model.field.output_weights(block):
                weight.zero_()
