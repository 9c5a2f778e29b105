"""A config's data as numbers, split into training, validation and test rows."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from cnf.data.columns import Columns
from cnf.data.reading import read_table
from cnf.data.selection import Bounds, select_columns
from cnf.data.table import Table
from cnf.data.toys import TOYS
from cnf.errors import InputError, counted
from cnf.experiment.data_config import DEFAULT_TOY_ROWS, DataConfig

_FEWEST_TRAINING_ROWS = 8
# The coarsest spacing of float32 numbers that a column can bear, in standard deviations.
_COARSEST_ROUNDING = 1e-3


@dataclass(frozen=True)
class Dataset:
    """All rows in float64, and which of them serve what, each list in a random order."""

    columns: Columns
    points: np.ndarray
    context: np.ndarray | None
    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    def context_at(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.context is None else self.context[rows]

    def beyond_float32(self) -> list[str]:
        """Name the columns that float32 would blur, push onto a bound or overflow."""
        names = []
        for column, values in zip(self.columns.modelled, self.points.T, strict=True):
            spread, largest = values.std(), np.abs(values).max()
            if (
                not 1e-12 < spread <= largest < 1e12  # derivatives hold squares of these
                or largest * np.finfo(np.float32).eps > _COARSEST_ROUNDING * spread
                or len(column.outside(values.astype(np.float32)))
            ):
                names.append(column.name)
        return names

    def gaussian_log_prob(self, rows: np.ndarray) -> np.ndarray | None:
        """Score `rows` under a full-covariance Gaussian fitted to the training rows.

        Its mean is linear in the context. Returns None if the rows are too few to fit one.
        """
        centre, scale = self.points[self.training].mean(0), self.points[self.training].std(0)
        x, inputs = (self.points - centre) / scale, np.ones((len(self.points), 1))
        if self.context is not None:
            inputs = np.hstack([inputs, self.context])
        slopes, _, rank, _ = np.linalg.lstsq(inputs[self.training], x[self.training], rcond=None)
        residuals, dim = x - inputs @ slopes, x.shape[1]
        covariance = residuals[self.training].T @ residuals[self.training] / len(self.training)
        if len(self.training) < rank + dim or np.linalg.eigvalsh(covariance)[0] < 1e-12:
            return None
        root = np.linalg.cholesky(covariance)
        white = solve_triangular(root, residuals[rows].T, lower=True)
        log_volume = np.log(root.diagonal() * scale).sum() + dim * np.log(2 * np.pi) / 2
        return -(white**2).sum(0) / 2 - log_volume


def load_dataset(data: DataConfig, bounds: dict[str, Bounds], seed: int) -> Dataset:
    rng = np.random.default_rng(seed)
    if data.toy is None:
        table = read_table(data.path, data.table_format)
    else:
        x1, x2 = TOYS[data.toy](data.rows or DEFAULT_TOY_ROWS, rng).T
        table = read_table({"x1": x1, "x2": x2})
    training, validation, test = _split(table, data, rng)
    columns, points = select_columns(table, drop=data.drop, context=data.context, bounds=bounds)
    if len(constant := np.flatnonzero(np.ptp(points[training], axis=0) == 0)):
        raise InputError(
            f"{table.source}: column {columns.names[constant[0]]!r} has one value in all the "
            "training rows; list it in data.drop."
        )
    return Dataset(columns, points, columns.encode_context(table), training, validation, test)


def _split(table: Table, data: DataConfig, rng: np.random.Generator) -> list[np.ndarray]:
    test, validation = (
        max(2, round(share * len(table))) if share else 0 for share in (data.test, data.validation)
    )
    if len(table) - test - validation < _FEWEST_TRAINING_ROWS:
        raise InputError(
            f"{table.source} has {counted(len(table), 'row')}, which leaves fewer than "
            f"{_FEWEST_TRAINING_ROWS} to train on; add rows, or hold fewer out."
        )
    return np.split(rng.permutation(len(table)), [test, test + validation])[::-1]
