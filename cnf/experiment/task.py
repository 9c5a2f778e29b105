"""What a training needs to know of the thing that it learns, be that a table or an equation."""

from typing import Any, Protocol

import numpy as np

from cnf.data.columns import Columns
from cnf.experiment.run import Run
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import Objective


class Task(Protocol):
    """Making one may fill in the config's `train` section, by `TrainConfig.adopt`."""

    columns: Columns
    transform: ColumnTransform
    dtype: str
    """That of the saved flow."""
    objective: Objective
    facts: dict[str, Any]
    """The entries of `metrics.json` before the run is scored."""
    arrays: dict[str, np.ndarray]
    """What the figures need besides the flow."""

    @property
    def fingerprint(self) -> str:
        """A digest of the data and its split, by which a resumed training knows them again."""

    def prepare(self, flow: CNF) -> None:
        """Make a new flow, which has no transform yet, ready for the objective."""

    def score(self, run: Run) -> dict[str, Any]:
        """Return the entries of `metrics.json` that say how good a saved run is."""
