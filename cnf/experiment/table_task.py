"""Fitting a flow to rows of data."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cnf.errors import InputError, listing, notify, quoted
from cnf.experiment import building
from cnf.experiment.config import Config
from cnf.experiment.data_config import DataConfig
from cnf.experiment.dataset import Dataset, load_dataset
from cnf.experiment.run import Run
from cnf.experiment.table_defaults import adopt_table_defaults
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import Objective
from cnf.objectives.flow_matching import FlowMatching
from cnf.objectives.likelihood import Likelihood
from cnf.objectives.minibatches import Rows

_OBJECTIVES = {"likelihood": Likelihood, "flow_matching": FlowMatching}
_MOST_VALIDATION_ROWS = 2048
_PREVIEW_ROWS = 3000
_ROWS_AT_ONCE = 65_536
_EDGE = 1e-6


class TableTask:
    def __init__(self, config: Config, data: DataConfig) -> None:
        self._config = config
        self._dataset = dataset = load_dataset(data, config.model.transform.bounds, config.seed)
        self.columns, self.dtype = dataset.columns, _stored_dtype(config, dataset)
        if config.model.dim not in (None, len(self.columns.names)):
            raise InputError(
                f"model.dim is {config.model.dim}, but the data has {len(self.columns.names)} "
                "modelled columns; remove model.dim."
            )
        adopt_table_defaults(config, len(dataset.training), len(self.columns.names))
        shape = building.Architecture.of(config.model, len(self.columns.names))
        options = building.transform_options(shape, self.columns)
        try:
            self.transform = ColumnTransform.fit(
                torch.from_numpy(dataset.points[dataset.training]), **options
            )
        except ValueError as error:
            raise InputError(f"In model.transform: {error}") from None
        validation = dataset.validation if len(dataset.validation) else dataset.training
        self.objective: Objective = _OBJECTIVES[config.objective.kind](
            self._in_flow_space(dataset.training),
            self._in_flow_space(validation[:_MOST_VALIDATION_ROWS]),
            config.train.batch_size,
            self._dequantized_afresh if dataset.widths.any() else None,
            **config.objective.options,
        )
        self.facts = {
            "training_rows": len(dataset.training),
            **dataset.facts,
            "validation": None,
            "test": None,
        }
        self.arrays = _data_record(dataset)

    @cached_property
    def fingerprint(self) -> str:
        dataset, digest = self._dataset, hashlib.sha256()
        for part in (dataset.points, dataset.context, dataset.training, dataset.validation):
            if part is not None:
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()

    def prepare(self, flow: CNF) -> None:
        """Start a warped flow at rest: it is then the best Gaussian, and can only improve."""
        if self.transform.warped:
            for block in flow.blocks:
                for weight in block.layers[-1].parameters():
                    nn.init.zeros_(weight)

    def score(self, run: Run) -> dict[str, Any]:
        dataset, scores = self._dataset, {}
        for split, rows in (("validation", dataset.validation), ("test", dataset.test)):
            if len(rows):
                score = run._density.score(dataset.points[rows], dataset.context_at(rows))
                gaussian = dataset.gaussian_log_prob(rows)
                baseline = None if gaussian is None else float(gaussian.mean())
                scores[split] = score | {"gaussian_mean_log_prob": baseline}
        return scores

    def _in_flow_space(self, rows: np.ndarray, points: np.ndarray | None = None) -> Rows:
        """Undo the transform in float64, so that no column's offset costs it any digits."""
        device, dtype = self._config.device, getattr(torch, self._config.dtype)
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


def _stored_dtype(config: Config, dataset: Dataset) -> str:
    """Training sees standardised columns, but the saved flow takes them in their own units."""
    if config.dtype == "float32" and (names := dataset.beyond_float32()):
        notify(
            f"float32 cannot hold column {listing(map(quoted, names))} faithfully, "
            "so the saved flow works in float64."
        )
        return "float64"
    return config.dtype


def _data_record(dataset: Dataset) -> dict[str, np.ndarray]:
    """The split, and enough rows to draw the figures again wherever the folder is moved."""
    shown = np.concatenate([dataset.test, dataset.validation, dataset.training])[:_PREVIEW_ROWS]
    record = {
        "test_rows": np.sort(dataset.table_rows[dataset.test]),
        "validation_rows": np.sort(dataset.table_rows[dataset.validation]),
        "points": dataset.points[shown],
        "context": dataset.context_at(shown),
    }
    return {key: np.ascontiguousarray(value) for key, value in record.items() if value is not None}
