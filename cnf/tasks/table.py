"""The tasks that fit a flow to a table: maximum likelihood and flow matching."""

import copy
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
from cnf.config.model import RunBaseConfig, SpaceConfig
from cnf.config.root import Config, Defaults, resolve
from cnf.data.columns import Columns, is_image
from cnf.errors import InputError, listing, notify, quoted
from cnf.fields.general import takes_context
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.flow_matching import FlowMatching
from cnf.objectives.likelihood import Likelihood
from cnf.objectives.minibatches import RowObjective, Rows
from cnf.plots import contexts, overview
from cnf.runs import format as layout
from cnf.runs.evaluation import TableEvaluator
from cnf.runs.reader import read_base_run
from cnf.runs.run import Run, evaluator_of, saved_arrays, saved_flow
from cnf.tasks.base import Task, bounding_transform
from cnf.tasks.baselines import Baselines
from cnf.tasks.dataset import Dataset, EarlierRun, load_dataset
from cnf.tasks.fine_tuning import read_start

_MOST_VALIDATION_ROWS = 2048
_PREVIEW_ROWS = 3000
_ROWS_AT_ONCE = 65_536
_EDGE = 1e-6

# The defaults follow from a table's size. docs/fitting.md has the reasons.
_NARROWEST, _WIDTH, _WIDEST = 64, 96, 256
_FEW_COLUMNS = 4
_BATCH = 256
_LANES = 32  # The fused kernel takes rows, and is fastest on widths, in multiples of this.
_MOST_STEPS = 4000
# In a space, no transform scales the rows, so the field must contract a uniform start onto them.
# With the usual rate and solver steps, that makes the solves unstable.
_RATE_IN_A_SPACE, _SOLVER_STEPS_IN_A_SPACE = 0.4, 12
_HARMONICS = 3
_MATCHING_STEPS_A_SOLVE = 5  # Flow matching takes this many steps in the time of one.


class TableTask(Task):
    """Fits a density to rows of data. A subclass names the objective, and tunes its optimiser."""

    objective_class: ClassVar[Callable[..., RowObjective]]
    objective: RowObjective
    in_flow_space: ClassVar[bool] = True
    """Whether the objective gets its rows with the transform undone, and a flow without one."""

    def __init__(self, config: Config) -> None:
        config, self.start = read_start(config)
        earlier, key = self.start, "train.init"
        if earlier is None and config.model.base.kind == "run":
            earlier, key = read_base_run(config), "model.base.path"
        elif earlier is None:
            config = config.with_defaults({"model": {"transform": self.first_transform(config)}})
        assert config.data is not None
        like = (
            None
            if earlier is None
            else EarlierRun(earlier.manifest.columns, key, earlier.manifest.model.box)
        )
        bounds = config.model.transform.bounds
        self._dataset = dataset = load_dataset(config.data, bounds, config.seed, like, config.model)
        if earlier is not None:
            config = _with_transform_of(earlier.manifest.model, config, dataset.columns)
        config, self.dtype = _with_dtypes(config, dataset)
        self.columns = dataset.columns
        rows, dim = len(dataset.training), len(self.columns.names)
        self.config = config = self.resolve(config, dataset.facts.get("effective_rows", rows), dim)
        require_room_for_table(config, self.columns, rows)
        if dataset.space is not None:
            shared = math.ceil(_SOLVER_STEPS_IN_A_SPACE / config.model.blocks)
            self.first_solver_steps = max(self.first_solver_steps, shared)
        self.transform = self._fitted_transform() if earlier is None else earlier.weights.transform
        validation = dataset.validation if len(dataset.validation) else dataset.training
        if len(validation) > _MOST_VALIDATION_ROWS:
            checked = self._rows(dataset.representatives(validation, _MOST_VALIDATION_ROWS))
            checked = checked._replace(weights=None)
        else:
            checked = self._rows(validation)
        self.objective = self.build(
            self._rows(dataset.training),
            checked,
            config.train.batch_size,
            self._dequantized_afresh if dataset.widths.any() else None,
        )
        self.facts = {"training_rows": rows, **dataset.facts, "validation": None, "test": None}
        self.arrays = _data_record(dataset)

    def build(self, *rows: Any) -> RowObjective:
        """Return the objective, given the arguments of a `RowObjective`."""
        objective = type(self).objective_class(*rows, **self.config.objective.options)
        # The exact trace of the user's own field takes a pass for each coordinate.
        objective.estimates_validation = self.has_own_field and self.config.trace.kind != "exact"
        return objective

    @classmethod
    def first_transform(cls, config: Config) -> Defaults:
        """Return the default of `model.transform`."""
        # Any other base was chosen for the standardised columns, which a warp would move.
        return {
            "kind": "warp" if config.model.base.kind in ("normal", "uniform") else "standardize"
        }

    @classmethod
    def resolve(cls, config: Config, rows: float, dim: int) -> Config:
        """Return the config with the defaults for `rows` training rows of `dim` columns."""
        least = _NARROWEST if dim <= _FEW_COLUMNS else _WIDTH
        model = {
            "hidden": [min(max(least, _LANES * math.ceil(2 * dim / _LANES)), _WIDEST)] * 2,
            "activation": "tanh" if dim <= _FEW_COLUMNS else "silu",
            "time_degree": 1,
            "affine": False,
            "transform": cls.first_transform(config),
        }
        model |= {"harmonics": _HARMONICS} if config.model.space.periodic else {}
        config = config.with_defaults({"model": model})
        # About the error of a covariance matrix from these rows. The regularisers grow with it.
        scarcity = math.sqrt(dim / rows)
        own = cls.defaults(config, scarcity, steps=min(75 * rows ** (1 / 3), _MOST_STEPS))
        rate = own["train"]["learning_rate"]
        rate = min(rate, 0.02) if config.train.optimizer == "adam" else rate
        usual = {"hold": 0.7, "momentum": 0.9, "average_share": 0.125, "patience": 6}
        train = (
            usual
            | own["train"]
            | {
                "steps": round(_rounded(own["train"]["steps"])),
                "batch_size": min(_BATCH, _LANES * max(int(rows) // (4 * _LANES), 1)),
                "learning_rate": _rounded(rate * min(1.0, _WIDTH / max(config.model.hidden))),
                "weight_decay": _rounded(min(own["train"]["weight_decay"], 1.5)),
            }
        )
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
        split = dataset.training, dataset.validation
        for part in (dataset.points, dataset.context, *split, dataset.weights, dataset.times):
            if part is not None:
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()

    def prepare(self, flow: CNF) -> None:
        # The flow is then the best Gaussian, or the earlier run, and can only improve.
        if self.transform.warped or isinstance(self.config.model.base, RunBaseConfig):
            self.start_at_rest(flow)
        if self.has_own_field:
            if self.ignores_context(flow):
                raise InputError(
                    "model.field takes no context, so the density could not depend on "
                    "data.context; write forward(t, z, context)."
                )
            self.try_out_field(flow, self.objective.training.context)
            self.try_out_objective(
                self.objective, flow, torch.Generator(self.config.device).manual_seed(0)
            )

    def ignores_context(self, flow: CNF) -> bool:
        """Whether there is a context, and the user's own field has no argument for it."""
        return (
            self.has_own_field and bool(self.columns.context) and not takes_context(flow.blocks[0])
        )

    def report(self, run: Run) -> dict[str, Any]:
        splits = {"validation": self._dataset.validation, "test": self._dataset.test}
        held_out = {name: rows for name, rows in splits.items() if len(rows)}
        return {name: self.scores(run, name, rows) for name, rows in held_out.items()}

    def scores(self, run: Run, split: str, rows: np.ndarray) -> dict[str, Any]:
        """Return the figures of one held-out part, beside those of the baselines."""
        dataset, evaluator = self._dataset, evaluator_of(run)
        if self.has_own_field:  # A convolution is ten times slower in float64.
            evaluator = TableEvaluator(saved_flow(run).flow(), self.columns)
        table, source = dataset.table, f"the {split} part of {dataset.table.source}"
        if split == "validation" and dataset.validation_table is not None:
            table, source = dataset.validation_table, dataset.validation_table.source
        result = evaluator.mean_log_prob(
            dataset.points[rows],
            dataset.context_at(rows),
            dataset.times_at(rows),
            dataset.weights_at(rows),
            source,
            lambda row: table.row_name(dataset.table_rows[rows[row]]),
        )
        result |= self._baselines.scores(rows)
        return result | evaluator.bits(result)

    @classmethod
    def figure_over(cls, run: Run, flow: CNF, shown: overview.Shown) -> Figure:
        weight, record = next(flow.parameters()), saved_arrays(run)
        image = is_image(flow.event_shape) and shown is None
        rows = slice(overview.IMAGES if image else None)
        data, context, times = (record.get(key) for key in ("points", "context", "times"))
        assert data is not None
        data = data[rows]
        given = None if context is None else weight.new_tensor(context[rows])
        t = None if times is None else weight.new_tensor(times[rows]).clamp(max=flow.t1)
        with torch.no_grad():
            generator = torch.Generator(weight.device).manual_seed(0)
            z = flow.base_samples(len(data), generator=generator)
            samples = flow.from_base(z, t=t, context=given).flatten(1).cpu().numpy()
        if image:
            return overview.images(*(u.reshape(-1, *flow.event_shape) for u in (data, samples)))
        if not (known := [part for part in (times, context) if part is not None]):
            return overview.fit(flow, data, samples, run.columns, shown)
        columns, conditions = saved_flow(run).manifest.columns, []
        for row, near in contexts.representatives(np.column_stack(known)).items():
            time = None if times is None else min(float(times[row]), flow.t1)
            caption = [] if time is None else [f"{columns.time} = {time:.4g}"]
            caption += [] if context is None else [columns.describe_context(context[row])]
            one = None if given is None else given[row]
            conditions.append(overview.Condition(", ".join(caption), near, one, time))
        return overview.conditional_fit(flow, data, samples, conditions, run.columns, shown)

    @cached_property
    def _baselines(self) -> Baselines:
        return Baselines(self._dataset)

    def _fitted_transform(self) -> ColumnTransform:
        if self.config.model.transform.kind == "identity":
            return bounding_transform(self.columns)
        dataset = self._dataset
        shape = layout.Architecture.of(self.config.model, len(self.columns.names))
        shape = shape.within(dataset.space)
        points, weights = dataset.points[dataset.training], dataset.weights_at(dataset.training)
        try:
            return ColumnTransform.fit(
                torch.from_numpy(points),
                weights=None if weights is None else torch.from_numpy(weights),
                **shape.transform_options(self.columns),
            )
        except ValueError as error:
            raise InputError(f"In model.transform: {error}") from None

    def _rows(self, rows: np.ndarray) -> Rows:
        """Return rows as the objective takes them, on its device."""
        dataset, device = self._dataset, self.config.device
        dtype, x = getattr(torch, self.config.dtype), torch.from_numpy(dataset.points[rows])
        parts = [self._mapped(part, self.transform) for part in x.split(_ROWS_AT_ONCE)]
        z, log_jacobian = (torch.cat(each).to(device) for each in zip(*parts, strict=True))
        context, weights, t = (
            None if part is None else torch.from_numpy(part).to(device, dtype)
            for part in (dataset.context_at(rows), dataset.weights_at(rows), dataset.times_at(rows))
        )
        return Rows(z, context, log_jacobian, weights, t)

    def _mapped(self, x: Tensor, transform: ColumnTransform) -> tuple[Tensor, Tensor]:
        """Return points as `Rows` hold them. Any transform is undone in float64, for precision."""
        dtype, event = getattr(torch, self.config.dtype), self.config.model.event(x.shape[1])
        if not self.in_flow_space:
            return x.unflatten(1, event).to(dtype), x.new_zeros(len(x), dtype=dtype)
        z = transform.inv(x)
        return z.unflatten(1, event).to(dtype), -transform.log_abs_det_jacobian(z, x).to(dtype)

    @cached_property
    def _cells(self) -> tuple[Tensor, ColumnTransform]:
        """The training rows' corners and extents with the transform, in float64 on the device."""
        cells, device = self._dataset.cells(self._dataset.training), self.config.device
        assert cells is not None
        stacked = torch.from_numpy(np.stack(cells, 1))
        return stacked.to(device), copy.deepcopy(self.transform).to(device)

    def _dequantized_afresh(self, index: Tensor, generator: torch.Generator) -> Rows:
        cells, transform = self._cells
        corner, extent = cells[index].unbind(1)
        # A cell's edge may be a column's bound, which the transform cannot reach.
        inside = torch.empty_like(corner).uniform_(_EDGE, 1 - _EDGE, generator=generator)
        x, log_jacobian = self._mapped(corner.addcmul(extent, inside), transform)
        _, context, _, *others = self.objective.training
        context, weights, t = (None if u is None else u[index] for u in (context, *others))
        return Rows(x, context, log_jacobian, weights, t)


class LikelihoodTask(TableTask):
    kind = "likelihood"
    objective_class = Likelihood

    @classmethod
    def defaults(cls, config: Config, scarcity: float, steps: float) -> Defaults:
        # A high rate regularises. Without decay to match, it makes the field stiff and slow.
        rate, decay = min(max(0.75 * scarcity, 0.01), 0.04), max(3.5 * scarcity, 0.08)
        if config.model.space.ends:
            rate *= _RATE_IN_A_SPACE
        train = {"optimizer": "soap", "steps": steps, "learning_rate": rate, "weight_decay": decay}
        # Noise would drown the thin directions of unwhitened rows, and an earlier run's detail.
        sharp = config.model.transform.kind in ("identity", "standardize")
        sharp = sharp or config.model.base.kind == "run" or config.train.init is not None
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
    """Return the config with the transform and the space of the run that it starts from."""
    kind = "warp" if earlier.warp else "whiten" if earlier.whiten else "standardize"
    if config.model.transform.kind == "identity" and kind == "standardize":
        kind = "identity"  # The manifest does not tell these two apart.
    if config.model.transform.kind not in (None, kind):
        whose = "its base run" if config.train.init is None else "train.init"
        notify(f"The run keeps the transform of {whose}, so model.transform.kind is {kind}.")
    bounded = {
        column.name: [column.lower, column.upper]
        for column in columns.modelled
        if (column.lower, column.upper) != (None, None)
    }
    transform = config.model.transform.replace(kind=kind, positive=[], bounded=bounded)
    space = SpaceConfig.of(earlier.box, columns.names)
    return config.replace(model=config.model.replace(transform=transform, space=space))


def _with_dtypes(config: Config, dataset: Dataset) -> tuple[Config, str]:
    """Return the config with the dtype of training, and that of the saved flow.

    The saved flow takes all columns in their own units, and training those with ends in a space.
    """
    if config.dtype != "float32" or not (blurred := dataset.beyond_float32()):
        return config, config.dtype
    trains = any(column.ends for column in blurred)
    notify(
        f"float32 cannot hold column {listing(quoted(c.name) for c in blurred)} faithfully, "
        f"so the {'flow trains and' if trains else 'saved flow'} works in float64."
    )
    return config.replace(dtype="float64") if trains else config, "float64"


def _data_record(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the split, and enough rows to draw the figures again wherever the folder is moved."""
    rows = np.concatenate([dataset.test, dataset.validation, dataset.training])
    shown = dataset.representatives(rows, _PREVIEW_ROWS)
    validation = dataset.validation[: None if dataset.validation_table is None else 0]
    record = {
        "test_rows": np.sort(dataset.table_rows[dataset.test]),
        "validation_rows": np.sort(dataset.table_rows[validation]),
        "points": dataset.points[shown],
        "context": dataset.context_at(shown),
        "times": dataset.times_at(shown),
    }
    return {key: np.ascontiguousarray(value) for key, value in record.items() if value is not None}


def _rounded(value: float) -> float:
    """Round to two digits, which read well in a run's config."""
    return float(f"{value:.2g}")
