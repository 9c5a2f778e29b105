"""The interface of a task, and the registry that finds one by its objective's kind."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from cnf.calculus.directions import UNDEFINED_DERIVATIVE
from cnf.config.references import blaming
from cnf.config.root import FIRST_AUTOMATIC_STEPS, Config
from cnf.data.columns import Columns
from cnf.errors import InputError
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import Objective
from cnf.objectives.distributed import ProcessGroup
from cnf.plots.overview import Shown
from cnf.runs.run import Run
from cnf.runs.saved_flow import SavedFlow
from cnf.runs.shapes import Flattened, shaped_transform
from cnf.training.base import Trainer
from cnf.training.schedule import Budget

TASKS: dict[str, type["Task"]] = {}


class Task(ABC):
    """One kind of problem: its defaults, objective, first weights, report and figure.

    It is made from a config as it was read. A subclass that sets `kind` is entered in `TASKS`.
    """

    kind: ClassVar[str]
    """The value of `objective.kind` that asks for it."""

    with_data: ClassVar["type[Task] | None"] = None
    """The task that serves instead if the config has data, for a kind that works either way."""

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
    start: SavedFlow | None = None
    """The run that `train.init` names."""
    first_solver_steps = FIRST_AUTOMATIC_STEPS
    """What `solver.steps: auto` starts with."""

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

    @property
    def has_own_field(self) -> bool:
        """Whether the field is the user's own."""
        return self.config.model.field.kind == "own"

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
    def figure(cls, run: Run, flow: CNF) -> Figure:
        """Draw the fit of a saved run, from its folder and its `flow` alone."""
        return cls.figure_over(run, flow, None)

    @classmethod
    @abstractmethod
    def figure_over(cls, run: Run, flow: CNF, shown: Shown) -> Figure:
        """Draw the fit over the columns at these positions, or else over the first few."""

    @torch.no_grad()
    def start_at_rest(self, flow: CNF) -> None:
        """Make a new flow the identity, unless it has an earlier run's weights."""
        for block in flow.blocks if self.start is None else ():
            flat = block.flat if isinstance(block, Flattened) else block
            for weight in self.config.model.field.output_weights(flat):
                weight.zero_()

    def attach_transform(self, flow: CNF) -> None:
        """Give a flow a copy of the transform, unless that changes nothing."""
        own = self.transform
        moves = own.shift.any() or (own.scale != 1).any() or own.mixing is not None
        if moves or own.bounded or own.warped:
            copied = copy.deepcopy(own).to(next(flow.parameters()))
            flow.transform = shaped_transform(copied, flow.event_shape)

    @torch.no_grad()
    def try_out_field(self, flow: CNF, context: torch.Tensor | None) -> None:
        """Call the user's own field as training and the report will, and name what is wrong."""
        if not self.has_own_field:
            return
        z = next(flow.parameters()).new_empty(3, *flow.event_shape)
        z.normal_(generator=torch.Generator(z.device).manual_seed(0))
        context = None if context is None else context[:3]
        called = "field(t, z)" if context is None else "field(t, z, context)"
        with blaming(f"model.field could not be called as {called}, with z of shape {(*z.shape,)}"):
            velocity = flow.velocity_and_divergence(z, t=flow.t1 / 2, context=context)[0]
        with blaming("model.field failed in float64, in which a saved run is evaluated"):
            precise = None if context is None else context.double()
            copy.deepcopy(flow).double().velocity(z.double(), t=flow.t1 / 2, context=precise)
        if not velocity.isfinite().all():
            raise InputError("model.field gives a velocity that is NaN or infinite; correct it.")

    def try_out_objective(
        self, objective: Objective, flow: CNF, generator: torch.Generator
    ) -> Tensor:
        """Return a loss like training's, having checked its gradient. No batch is used up."""
        state = objective.state_dict()
        with blaming(
            "The objective could not be computed" + " with model.field" * self.has_own_field
        ):
            if objective.warm_up:
                objective.loss(flow, generator, 0.0)
            loss = objective.loss(flow, generator, 1.0)
            weights = [weight for weight in flow.parameters() if weight.requires_grad]
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        objective.load_state_dict(state)
        if not all(value.isfinite().all() for value in (loss, *gradients) if value is not None):
            what = (
                "objective.loss or its"
                if self.config.objective.kind == "own"
                else "The objective's"
            )
            raise InputError(f"{what} derivatives are not finite; {UNDEFINED_DERIVATIVE}.")
        return loss


def task_class(kind: str, *, data: bool) -> type[Task]:
    """Return the task for an `objective.kind`, in a config with data or without."""
    return (data and TASKS[kind].with_data) or TASKS[kind]


def bounding_transform(columns: Columns, whiten: bool = False) -> ColumnTransform:
    """Return the float64 transform that imposes the columns' bounds, and does nothing else."""
    lower, upper = torch.tensor([c.bounds for c in columns.modelled], dtype=torch.float64).T
    transform = ColumnTransform(len(lower), lower=lower, upper=upper, whiten=whiten).double()
    transform.lower, transform.upper = lower.contiguous(), upper.contiguous()
    return transform
