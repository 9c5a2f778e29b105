"""A config's data as numbers, split into training, validation and test rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from cnf.config.data import DEFAULT_TOY_ROWS, DataConfig
from cnf.data.columns import Columns
from cnf.data.dequantize import cells_around, chosen_widths, report_discrete
from cnf.data.memory import require_memory
from cnf.data.reading import read_table
from cnf.data.selection import (
    Bounds,
    find_roles,
    matched_to_base,
    repeated_rows,
    report_dependence,
    select_columns,
    without_missing,
)
from cnf.data.table import Table, format_set_by
from cnf.data.toys import TOYS
from cnf.errors import InputError, counted, listing, notify, quoted

_FEWEST_TRAINING_ROWS = 8
_BYTES_PER_CELL = 32  # training holds the rows as recorded, and copies on their way into the flow
# The coarsest spacing of float32 numbers that a column can bear, in standard deviations.
_COARSEST_ROUNDING = 1e-3


@dataclass(frozen=True)
class Dataset:
    """A table's rows in float64, with the indices of each split in a random order.

    In a dequantised column `points` holds one seeded draw around each `recorded` value, and
    `widths` the width of that noise; elsewhere the width is 0. `table_rows` gives each row's
    position in the `table`, from which some may have been left out.
    """

    columns: Columns
    points: np.ndarray
    context: np.ndarray | None
    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    recorded: np.ndarray
    widths: np.ndarray
    table: Table
    table_rows: np.ndarray
    facts: dict[str, Any]

    def cells(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return `corner` and `extent`, so that corner + extent * uniform dequantises afresh."""
        if not self.widths.any():
            return None
        return cells_around(self.recorded[rows], self.widths, self.columns)

    def context_at(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.context is None else self.context[rows]

    def row_name(self, row: int) -> str:
        return self.table.row_name(self.table_rows[row])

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
        """Return the log-density of `rows` under a Gaussian fitted to the training rows.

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
        with np.errstate(over="ignore"):
            return -(white**2).sum(0) / 2 - log_volume


@format_set_by("keys")
def load_dataset(
    data: DataConfig, bounds: dict[str, Bounds], seed: int, like: Columns | None = None
) -> Dataset:
    """Read a config's table, or draw its toy, then check, split and dequantise the rows.

    The modelled columns take the order and the bounds of those that they are `like`, a base run's.
    """
    rng = np.random.default_rng(seed)
    whole = _source_table(data, rng)
    modelled, given = find_roles(whole, data.drop, data.context)
    if like is not None:
        modelled, bounds = matched_to_base(whole, modelled, bounds, like)
    table, table_rows = whole, np.arange(len(whole))
    if data.missing == "drop":
        table, table_rows = without_missing(whole, modelled + given)
    _held_out_counts(len(table), table.source, data)  # too few rows would explain any other fault
    columns, recorded, outlying = select_columns(
        table, modelled, given, bounds, drop_outliers=data.outliers == "drop"
    )
    require_memory(
        len(table) * (len(modelled) + columns.context_dim) * _BYTES_PER_CELL,
        f"Training on {table.source}",
        "use fewer of its rows, columns or categories",
    )
    context = columns.encode_context(table)
    repeated = repeated_rows(table, recorded, context, drop=data.duplicates == "drop")
    # Outliers leave after the split, so that they move no other row to another part.
    entered = np.flatnonzero(~repeated) if data.duplicates == "drop" else np.arange(len(table))
    held_out = np.cumsum(_held_out_counts(len(entered), table.source, data))
    sound = ~outlying[entered]
    places = np.cumsum(sound) - 1
    test, validation, training = (
        places[part[sound[part]]] for part in np.split(rng.permutation(len(entered)), held_out)
    )
    if len(kept := entered[sound]) < len(table):
        recorded, table_rows = recorded[kept], table_rows[kept]
        context = None if context is None else context[kept]
    if context is not None:
        unseen = _of_unseen_categories(columns, context, training)
        training = np.concatenate([training, np.flatnonzero(unseen)])
        validation, test = validation[~unseen[validation]], test[~unseen[test]]
    report_dependence(table.take(kept), columns, recorded)
    for name, values in zip(columns.names, recorded.T, strict=True):
        if np.ptp(values[training]) == 0:
            raise InputError(
                f"{table.source}: column {quoted(name)} has one value in all the training rows; "
                "list it in data.drop."
            )

    points, widths = recorded, chosen_widths(data.dequantize, columns, recorded)
    report_discrete(table.source, columns.names, recorded, widths)
    noisy = {name: float(w) for name, w in zip(columns.names, widths, strict=True) if w}
    if noisy:
        corner, extent = cells_around(recorded, widths, columns)
        points = corner + extent * rng.random((len(entered), len(widths)))[sound]
        described = listing(f"{quoted(name)} by {width:g}" for name, width in noisy.items())
        notify(f"{table.source}: dequantised {described}; the figures are of rows with that noise.")
    elif data.dequantize:
        notify(f"{table.source} has no rounded column, so data.dequantize changed nothing.")
    facts = {
        "duplicate_rows": int(repeated.sum()),
        "outlier_rows": int(outlying.sum()),
        "dropped_rows": len(whole) - len(recorded),
        "dequantized": noisy,
    }
    split = training, validation, test
    return Dataset(columns, points, context, *split, recorded, widths, whole, table_rows, facts)


def _of_unseen_categories(columns: Columns, context: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Mark the rows of the categories that no `seen` row has, of which a run would know nothing."""
    one_hot = [column.kind == "category" for column in columns.context for _ in range(column.width)]
    present = context.astype(bool)
    return present @ (one_hot & ~present[seen].any(0))


def _source_table(data: DataConfig, rng: np.random.Generator) -> Table:
    if data.toy is None:
        return read_table(data.path, data.table_format, bytes_per_cell=_BYTES_PER_CELL)
    rows = data.rows or DEFAULT_TOY_ROWS
    require_memory(2 * rows * _BYTES_PER_CELL, f"A toy of {rows:,} rows", "lower data.rows")
    x1, x2 = TOYS[data.toy](rows, rng).T
    return read_table({"x1": x1, "x2": x2})


def _held_out_counts(rows: int, source: str, data: DataConfig) -> tuple[int, int]:
    test, validation = (
        max(2, round(fraction * rows)) if fraction else 0
        for fraction in (data.test, data.validation)
    )
    if rows - test - validation < _FEWEST_TRAINING_ROWS:
        raise InputError(
            f"{source} has {counted(rows, 'row')}, which leaves fewer than "
            f"{_FEWEST_TRAINING_ROWS} to train on; add rows, or hold fewer out."
        )
    return test, validation
