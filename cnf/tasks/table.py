"""The tasks that fit a flow to a table: maximum likelihood and flow matching."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from cnf.config.limits import require_room_for_table
from cnf.config.model import RunBaseConfig
from cnf.config.root import Config, Defaults, resolve
from cnf.data.columns import Columns
from cnf.errors import InputError, listing, notify, quoted
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import Objective
from cnf.objectives.flow_matching import FlowMatching
from cnf.objectives.likelihood import Likelihood
from cnf.objectives.minibatches import Rows
from cnf.plots import overview
from cnf.runs import format as layout
from cnf.runs.builder import read_base_run
from cnf.runs.run import Run, evaluator_of, saved_arrays, saved_flow
from cnf.tasks.base import Task
from cnf.tasks.dataset import Dataset, load_dataset

_MOST_VALIDATION_ROWS = 2048
_PREVIEW_ROWS = 3000
_ROWS_AT_ONCE = 65_536
_EDGE = 1e-6

# The defaults follow from a table's size. docs/fitting.md has the measurements.
_NARROWEST, _WIDTH, _WIDEST = 64, 96, 256
_FEW_COLUMNS = 4
_BATCH = 256
_LANES = 32  # The fused kernel takes rows, and is fastest on widths, in multiples of this.
_MOST_STEPS = 4000
_MATCHING_STEPS_A_SOLVE = 5  # Flow matching takes this many steps in the time of one.


class TableTask(Task):
    """Fits a density to rows of data. A subclass names the objective, and tunes its optimiser."""

    objective_class: ClassVar[Callable[..., Objective]]

    def __init__(self, config: Config) -> None:
        assert config.data is not None
        base, bounds = config.model.base, config.model.transform.bounds
        earlier = read_base_run(base, "cpu") if isinstance(base, RunBaseConfig) else None
        like = None if earlier is None else earlier.manifest.columns
        self._dataset = dataset = load_dataset(config.data, bounds, config.seed, like)
        if earlier is not None:
            config = _with_transform_of(earlier.manifest.model, config, dataset.columns)
        self.columns, self.dtype = dataset.columns, _stored_dtype(config, dataset)
        rows, dim = len(dataset.training), len(self.columns.names)
        if config.model.dim not in (None, dim):
            raise InputError(
                f"model.dim is {config.model.dim}, but the data has {dim} modelled columns; "
                "remove model.dim."
            )
        self.config = config = self.resolve(config, rows, dim)
        require_room_for_table(config, self.columns, rows)
        self.transform = self._fitted_transform() if earlier is None else earlier.weights.transform
        validation = dataset.validation if len(dataset.validation) else dataset.training
        self.objective = type(self).objective_class(
            self._in_flow_space(dataset.training),
            self._in_flow_space(validation[:_MOST_VALIDATION_ROWS]),
            config.train.batch_size,
            self._dequantized_afresh if dataset.widths.any() else None,
            **config.objective.options,
        )
        self.facts = {"training_rows": rows, **dataset.facts, "validation": None, "test": None}
        self.arrays = _data_record(dataset)

    @classmethod
    def resolve(cls, config: Config, rows: int, dim: int) -> Config:
        """Return the config with the defaults for `rows` training rows of `dim` columns."""
        least = _NARROWEST if dim <= _FEW_COLUMNS else _WIDTH
        model = {
            "hidden": [min(max(least, _LANES * math.ceil(2 * dim / _LANES)), _WIDEST)] * 2,
            "activation": "tanh" if dim <= _FEW_COLUMNS else "silu",
            "time_degree": 1,
            "affine": False,
            # Any other base was chosen for the standardised columns, which a warp would move.
            "transform": {"kind": "warp" if config.model.base.kind == "normal" else "standardize"},
        }
        config = config.with_defaults({"model": model})
        # About the error of a covariance matrix from these rows. The regularisers grow with it.
        scarcity = math.sqrt(dim / rows)
        own = cls.defaults(config, scarcity, steps=min(75 * rows ** (1 / 3), _MOST_STEPS))
        rate = own["train"]["learning_rate"]
        rate = min(rate, 0.02) if config.train.optimizer == "adam" else rate
        train = own["train"] | {
            "steps": round(_rounded(own["train"]["steps"])),
            "batch_size": min(_BATCH, _LANES * max(rows // (4 * _LANES), 1)),
            "learning_rate": _rounded(rate * min(1.0, _WIDTH / max(config.model.hidden))),
            "weight_decay": _rounded(min(own["train"]["weight_decay"], 1.5)),
            "hold": 0.7,
            "momentum": 0.9,
            "average_share": 0.125,
            "patience": 6,
        }
        return resolve(config, {**own, "train": train})

    @classmethod
    @abstractmethod
    def defaults(cls, config: Config, scarcity: float, steps: float) -> Defaults:
        """Return the objective's own defaults, given the `steps` that suit likelihood.

        Under `train` they hold `optimizer`, `steps`, `learning_rate` and `weight_decay`, which
        `resolve` rounds, and adapts to the network's width.
        """

    @cached_property
    def digest(self) -> str:
        dataset, digest = self._dataset, hashlib.sha256()
        for part in (dataset.points, dataset.context, dataset.training, dataset.validation):
            if part is not None:
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()

    def prepare(self, flow: CNF) -> None:
        # The flow is then the best Gaussian, or the earlier run, and can only improve.
        if self.transform.warped or isinstance(self.config.model.base, RunBaseConfig):
            self.start_at_rest(flow)

    def report(self, run: Run) -> dict[str, Any]:
        splits = {"validation": self._dataset.validation, "test": self._dataset.test}
        return {name: self._scores(run, name, rows) for name, rows in splits.items() if len(rows)}

    def _scores(self, run: Run, split: str, rows: np.ndarray) -> dict[str, Any]:
        dataset = self._dataset
        result = evaluator_of(run).mean_log_prob(
            dataset.points[rows],
            dataset.context_at(rows),
            f"the {split} part of {dataset.table.source}",
            lambda row: dataset.row_name(rows[row]),
        )
        gaussian = dataset.gaussian_log_prob(rows)
        baseline = math.inf if gaussian is None else float(gaussian.mean())
        return result | {"gaussian_mean_log_prob": baseline if math.isfinite(baseline) else None}

    @classmethod
    def figure(cls, run: Run, flow: CNF) -> Figure:
        weight = next(flow.parameters())
        record = saved_arrays(run)
        data, context = record["points"], record.get("context")
        generator = torch.Generator(weight.device).manual_seed(0)
        if context is None:
            samples = flow.sample(len(data), generator=generator)
            return overview.fit(flow, data, samples.cpu().numpy(), run.columns)
        given = weight.new_tensor(context)
        samples = flow.sample(1, context=given, generator=generator)[0]
        typical = np.square(context - np.median(context, 0)).sum(1).argmin()
        caption = "given " + saved_flow(run).manifest.columns.describe_context(context[typical])
        return overview.fit(flow, data, samples.cpu().numpy(), run.columns, given[typical], caption)

    def _fitted_transform(self) -> ColumnTransform:
        shape = layout.Architecture.of(self.config.model, len(self.columns.names))
        points = torch.from_numpy(self._dataset.points[self._dataset.training])
        try:
            return ColumnTransform.fit(points, **shape.transform_options(self.columns))
        except ValueError as error:
            raise InputError(f"In model.transform: {error}") from None

    def _in_flow_space(self, rows: np.ndarray, points: np.ndarray | None = None) -> Rows:
        """Return rows in the flow's space. The transform is undone in float64, to lose no digit."""
        device, dtype = self.config.device, getattr(torch, self.config.dtype)
        x = torch.from_numpy(self._dataset.points[rows] if points is None else points)
        z, log_jacobian = x.new_empty(x.shape, dtype=dtype), x.new_empty(len(x), dtype=dtype)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            z[part] = exact = self.transform.inv(x[part])
            log_jacobian[part] = -self.transform.log_abs_det_jacobian(exact, x[part])
        context = self._dataset.context_at(rows)
        return Rows(
            z.to(device),
            None if context is None else torch.from_numpy(context).to(device, dtype),
            log_jacobian.to(device),
        )

    def _dequantized_afresh(self, index: Tensor, generator: torch.Generator) -> Rows:
        rows = self._dataset.training[index.cpu().numpy()]
        cells = self._dataset.cells(rows)
        assert cells is not None
        corner, extent = cells
        uniform = torch.rand(corner.shape, generator=generator, device=generator.device)
        # A cell's edge may be a column's bound, which the transform cannot reach.
        inside = uniform.cpu().double().clamp(_EDGE, 1 - _EDGE).numpy()
        return self._in_flow_space(rows, corner + extent * inside)


class LikelihoodTask(TableTask):
    kind = "likelihood"
    objective_class = Likelihood

    @classmethod
    def defaults(cls, config: Config, scarcity: float, steps: float) -> Defaults:
        # A high rate regularises. Without decay to match, it makes the field stiff and slow.
        rate, decay = min(max(0.75 * scarcity, 0.01), 0.04), max(3.5 * scarcity, 0.08)
        train = {"optimizer": "soap", "steps": steps, "learning_rate": rate, "weight_decay": decay}
        # Noise would drown the thin directions of unwhitened rows, and an earlier run's detail.
        sharp = config.model.transform.kind == "standardize" or config.model.base.kind == "run"
        noise = 0.0 if sharp else _rounded(min(3 * scarcity, 0.6))
        return {"train": train, "objective": {"noise": noise}}


class FlowMatchingTask(TableTask):
    kind = "flow_matching"
    objective_class = FlowMatching

    @classmethod
    def defaults(cls, config: Config, scarcity: float, steps: float) -> Defaults:
        train = {"optimizer": "adam", "learning_rate": 0.01, "weight_decay": scarcity}
        return {"train": train | {"steps": steps * _MATCHING_STEPS_A_SOLVE}}


def _with_transform_of(earlier: layout.Architecture, config: Config, columns: Columns) -> Config:
    """Return the config with the transform of the run that is its base."""
    kind = "warp" if earlier.warp else "whiten" if earlier.whiten else "standardize"
    if config.model.transform.kind not in (None, kind):
        notify(f"The run keeps the transform of its base run, so model.transform.kind is {kind}.")
    bounded = {
        column.name: [column.lower, column.upper]
        for column in columns.modelled
        if (column.lower, column.upper) != (None, None)
    }
    transform = config.model.transform.replace(kind=kind, positive=[], bounded=bounded)
    return config.replace(model=config.model.replace(transform=transform))


def _stored_dtype(config: Config, dataset: Dataset) -> str:
    """Return the saved flow's dtype. Unlike training, it takes the columns in their own units."""
    if config.dtype == "float32" and (names := dataset.beyond_float32()):
        notify(
            f"float32 cannot hold column {listing(map(quoted, names))} faithfully, "
            "so the saved flow works in float64."
        )
        return "float64"
    return config.dtype


def _data_record(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the split, and enough rows to draw the figures again wherever the folder is moved."""
    shown = np.concatenate([dataset.test, dataset.validation, dataset.training])[:_PREVIEW_ROWS]
    record = {
        "test_rows": np.sort(dataset.table_rows[dataset.test]),
        "validation_rows": np.sort(dataset.table_rows[dataset.validation]),
        "points": dataset.points[shown],
        "context": dataset.context_at(shown),
    }
    return {key: np.ascontiguousarray(value) for key, value in record.items() if value is not None}


def _rounded(value: float) -> float:
    """Round to two digits, which read well in a run's config."""
    return float(f"{value:.2g}")
