"""Fitting a flow to rows of data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cnf.errors import InputError, listing, notify, quoted
from cnf.experiment import building
from cnf.experiment.config import Config
from cnf.experiment.data_config import DataConfig
from cnf.experiment.dataset import Dataset, load_dataset
from cnf.experiment.run import Run
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.base import Objective
from cnf.objectives.likelihood import Likelihood, Rows

_MOST_VALIDATION_ROWS = 2048
_PREVIEW_ROWS = 3000


class TableTask:
    def __init__(self, config: Config, data: DataConfig) -> None:
        self._dataset = dataset = load_dataset(data, config.model.transform.bounds, config.seed)
        self.columns, self.dtype = dataset.columns, _stored_dtype(config, dataset)
        if config.model.dim not in (None, len(self.columns.names)):
            raise InputError(
                f"model.dim is {config.model.dim}, but the data has {len(self.columns.names)} "
                "modelled columns; remove model.dim."
            )
        options = building.transform_options(building.Architecture.of(config.model), self.columns)
        try:
            self.transform = ColumnTransform.fit(
                torch.from_numpy(dataset.points[dataset.training]), **options
            )
        except ValueError as error:
            raise InputError(f"In model.transform: {error}") from None
        validation = dataset.validation if len(dataset.validation) else dataset.training
        self.objective: Objective = Likelihood(
            _in_flow_space(dataset, dataset.training, self.transform, config),
            _in_flow_space(dataset, validation[:_MOST_VALIDATION_ROWS], self.transform, config),
            config.train.batch_size,
            **config.objective.options,
        )
        self.facts = {"training_rows": len(dataset.training), "validation": None, "test": None}
        self.arrays = _data_record(dataset)

    def prepare(self, flow: CNF) -> None:
        """The rows are in the flow's space already."""

    def score(self, run: Run) -> dict[str, Any]:
        dataset, scores = self._dataset, {}
        for split, rows in (("validation", dataset.validation), ("test", dataset.test)):
            if len(rows):
                score = run._density.score(dataset.points[rows], dataset.context_at(rows))
                gaussian = dataset.gaussian_log_prob(rows)
                baseline = None if gaussian is None else float(gaussian.mean())
                scores[split] = score | {"gaussian_mean_log_prob": baseline}
        return scores


def _stored_dtype(config: Config, dataset: Dataset) -> str:
    """Training sees standardised columns, but the saved flow takes them in their own units."""
    if config.dtype == "float32" and (names := dataset.beyond_float32()):
        notify(
            f"float32 cannot hold column {listing(map(quoted, names))} faithfully, "
            "so the saved flow works in float64."
        )
        return "float64"
    return config.dtype


def _in_flow_space(
    dataset: Dataset, rows: np.ndarray, transform: ColumnTransform, config: Config
) -> Rows:
    """Undo the transform once, in float64, so that no column's offset costs it any digits."""

    def place(values: Tensor) -> Tensor:
        return values.to(config.device, getattr(torch, config.dtype))

    x, context = torch.from_numpy(dataset.points[rows]), dataset.context_at(rows)
    z = transform.inv(x)
    return Rows(
        place(z),
        None if context is None else place(torch.from_numpy(context)),
        place(-transform.log_abs_det_jacobian(z, x).expand(len(x))),
    )


def _data_record(dataset: Dataset) -> dict[str, np.ndarray]:
    """The split, and enough rows to draw the figures again wherever the folder is moved."""
    shown = np.concatenate([dataset.test, dataset.validation, dataset.training])[:_PREVIEW_ROWS]
    record = {
        "test_rows": np.sort(dataset.test),
        "validation_rows": np.sort(dataset.validation),
        "points": dataset.points[shown],
        "context": dataset.context_at(shown),
    }
    return {key: np.ascontiguousarray(value) for key, value in record.items() if value is not None}
