"""The tasks of the user's own loss, with data and without."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cnf.calculus.tape import graph_leaves
from cnf.config.fields import adopted
from cnf.config.objectives import OwnLossConfig
from cnf.config.references import blaming, imported
from cnf.config.root import Config, Defaults
from cnf.errors import InputError, listing, notify, quoted
from cnf.flow.boxed_base import unboxed
from cnf.flow.model import CNF
from cnf.objectives.base import Objective
from cnf.objectives.own import OwnLoss, OwnRowLoss
from cnf.problems.densities import Estimate
from cnf.runs import format as layout
from cnf.runs.run import Run, saved_flow
from cnf.seeds import seeded
from cnf.tasks.base import Task
from cnf.tasks.equation import EquationTask, with_error
from cnf.tasks.table import TableTask

_FAR_FROM_UNIT = 30
_MOST_BATCHES = 64  # behind the reported loss


class _OwnLossTask(Task):
    """What the two tasks share: building the loss, and the parameters that it learns."""

    function: Callable

    def own_loss(self) -> Callable:
        keys, key = self.config.objective, "objective.loss"
        assert isinstance(keys, OwnLossConfig)
        found, parameters = imported(keys.loss.source, {}, key, arguments=2), keys.loss.parameters
        if inspect.isclass(found):
            with blaming(f"{key} could not be built"), seeded(self.config.seed):
                found = imported(found, parameters, key, arguments=0)()
        elif not isinstance(found, nn.Module):
            found = imported(found, parameters, key, arguments=2)
        elif parameters:
            raise InputError(f"{key} is built already; remove {key}.parameters.")
        if not callable(found):
            raise InputError(f"{key} is {quoted(found)}; name a function loss(flow, batch).")
        with blaming(f"{key} could not be copied"):
            self.function = adopted(found) if isinstance(found, nn.Module) else found
        return self.function

    def attach_loss(self, flow: CNF) -> None:
        """Make a module's parameters the flow's, so that they are trained, averaged and saved."""
        # What the loss solves is not known, nor what a build would gain.
        flow._builds_quickly = True
        if not isinstance(self.function, nn.Module):
            return
        flow.loss = self.function.to(next(flow.parameters()))
        if self.config.train.init is not None:
            metrics = Path(self.config.train.init).expanduser() / layout.METRICS
            with suppress(OSError, *layout.MALFORMED), torch.no_grad():
                learnt = json.loads(metrics.read_bytes())["learnt"]
                for name, weight in self.function.named_parameters():
                    if np.shape(learnt.get(name)) == weight.shape and name in learnt:
                        weight.copy_(weight.new_tensor(learnt[name]))

    def try_out_objective(
        self, objective: Objective, flow: CNF, generator: torch.Generator
    ) -> Tensor:
        # A leaf that two calls share was not made by the loss for derivatives of its own.
        first = set(graph_leaves(super().try_out_objective(objective, flow, generator)))
        loss = super().try_out_objective(objective, flow, generator)
        lasting = first & set(graph_leaves(loss))
        if first.isdisjoint(flow.parameters()):
            raise InputError(
                "objective.loss has no gradient in the flow's weights; compute it from the flow "
                "that it is given, whose field is a copy of model.field."
            )
        if lasting - set(flow.parameters()):
            notify(
                "objective.loss depends on a tensor that requires grad and is not trained; to "
                "learn it, make it a parameter of flow.field, or of a module that is the loss."
            )
        return loss

    def learnt(self) -> dict[str, Any]:
        """Return the entry of `metrics.json` with the values of the loss's own parameters."""
        named = self.function.named_parameters() if isinstance(self.function, nn.Module) else ()
        values = {name: weight.tolist() for name, weight in named if weight.requires_grad}
        return {"learnt": values} if values else {}


class OwnTableTask(_OwnLossTask, TableTask):
    in_flow_space = False
    objective: OwnRowLoss

    @classmethod
    def first_transform(cls, config: Config) -> Defaults:
        return {"kind": "identity"}  # An equation's base is its start, in the table's own units.

    @classmethod
    def defaults(cls, config: Config, scarcity: float, steps: float) -> Defaults:
        train = {"optimizer": "soap", "learning_rate": 0.01, "weight_decay": 0.0, "patience": None}
        return {"train": train | {"steps": steps, "hold": 0.0, "average_share": 0.05}}

    def build(self, *rows: Any) -> OwnRowLoss:
        return OwnRowLoss(*rows, loss=self.own_loss())

    def prepare(self, flow: CNF) -> None:
        self.start_at_rest(flow)
        self._context_is_the_losses = self.ignores_context(flow)
        if self._context_is_the_losses:  # so the saved run has none
            self.columns = self.columns.model_copy(update={"context": []})
            del self.arrays["context"]
        self.try_out_field(flow, self.objective.training.context if self.columns.context else None)
        self.attach_transform(flow)
        self.attach_loss(flow)
        self.try_out_objective(
            self.objective, flow, torch.Generator(self.config.device).manual_seed(0)
        )
        if self.columns.weights is not None and self.objective.ignores_weights(flow):
            notify(
                f"objective.loss does not use batch.weights, so {self.columns.weights.key} has no "
                "effect on the training; multiply each row's loss by its weight."
            )
        sizes = self.objective.training.x.flatten(1).square().mean(0).sqrt().log().abs()
        far = (sizes > np.log(_FAR_FROM_UNIT)).nonzero()[:, 0].tolist()
        far = [axis for axis in far if self.columns.modelled[axis].ends is None]
        if far and flow.transform is None and unboxed(flow.base) is None:
            notify(
                f"The flow starts as a standard normal in the table's own units, which is far from "
                f"{listing(quoted(self.columns.names[i]) for i in far)}; set model.transform to "
                "standardize, or give model.base."
            )

    def report(self, run: Run) -> dict[str, Any]:
        return super().report(run) | self.learnt()

    @torch.no_grad()
    def scores(self, run: Run, split: str, rows: np.ndarray) -> dict[str, Any]:
        flow = saved_flow(run).flow(self.config.dtype, fused=True)
        loss = with_error("loss", Estimate.of(self.objective.batch_losses(flow, self._rows(rows))))
        # Only the loss knows what such a context, a time perhaps, means for a row's density.
        return loss if self._context_is_the_losses else super().scores(run, split, rows) | loss


class OwnTask(_OwnLossTask, EquationTask[OwnLoss]):
    kind = "own"
    with_data = OwnTableTask

    def build(self, keys: OwnLossConfig, dim: int) -> OwnLoss:
        return OwnLoss(self.own_loss(), max(self.config.train.batch_size, 2))

    def prepare(self, flow: CNF) -> None:
        self.attach_loss(flow)
        super().prepare(flow)

    def measure(self, flow: CNF, n: int) -> dict[str, Any]:
        n = min(n, _MOST_BATCHES * self.equation.batch_size)
        losses = self.equation._validation_losses(flow, n, self.fresh_generator(flow))
        return with_error("loss", Estimate.of(losses))

    def report(self, run: Run) -> dict[str, Any]:
        return super().report(run) | self.learnt()
