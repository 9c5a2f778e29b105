"""A config's data as numbers, split into training, validation and test rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cnf.config.data import DEFAULT_TOY_ROWS, DataConfig, is_table
from cnf.config.model import ModelConfig
from cnf.data.cells import find_label
from cnf.data.columns import Columns, ContextColumn, ModelledColumn, is_image
from cnf.data.dequantize import (
    cells_around,
    chosen_widths,
    report_discrete,
    with_grids,
    with_saturation,
)
from cnf.data.ends import ends_in
from cnf.data.memory import require_memory
from cnf.data.options import format_set_by
from cnf.data.reading import read_table
from cnf.data.selection import (
    Interval,
    find_roles,
    matched_to_base,
    repeated_rows,
    report_dependence,
    select_columns,
    without_missing,
)
from cnf.data.table import Table
from cnf.data.toys import TOYS
from cnf.data.weights import WeightColumn, effective_rows, resampled
from cnf.errors import InputError, counted, listing, notify, quoted
from cnf.fields.box import Box

_FEWEST_TRAINING_ROWS, _FEWEST_EFFECTIVE_ROWS = 8, 3
_MOST_NAMED = 12
_BYTES_PER_CELL = 32  # training holds the rows as recorded, and copies on their way into the flow
# The coarsest spacing of float32 numbers that a column can bear, in standard deviations.
_COARSEST_ROUNDING = 1e-3


class EarlierRun(NamedTuple):
    """An earlier run whose columns' order and bounds are kept, and the key that names it."""

    columns: Columns
    key: str
    space: Box | None = None

    def context_for(self, table: Table, given: list[int], own: bool) -> list[ContextColumn] | None:
        """Return that run's context columns, if its weights are to be trained further.

        Beside the user's `own` field that takes none, a context is for the loss alone.
        """
        names = self.columns.context_names
        if self.key != "train.init" or (own and not names):
            return None
        found = {index for name in names for index in find_label(name, table.names)}
        if set(given) != found or len(found) != len(names):
            raise InputError(
                f"The weights of train.init do not fit, as that run's context is {names}; "
                "make data.context the same."
            )
        return self.columns.context


class _Rows(NamedTuple):
    recorded: np.ndarray
    context: np.ndarray | None
    weights: np.ndarray | None
    times: np.ndarray | None
    table_rows: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """A table's rows in float64, with the indices of each split in a random order.

    In a dequantised column `points` holds one seeded draw around each `recorded` value, and
    `widths` the width of that noise; elsewhere the width is 0. Only `points` has angles wrapped.
    `table_rows` gives each row's position in the `table`, from which some may have been left out,
    or in the `validation_table`.
    """

    columns: Columns
    points: np.ndarray
    widths: np.ndarray
    facts: dict[str, Any]
    recorded: np.ndarray
    context: np.ndarray | None
    weights: np.ndarray | None
    times: np.ndarray | None
    table_rows: np.ndarray
    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    table: Table
    validation_table: Table | None
    space: Box | None

    def cells(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return `corner` and `extent`, so that corner + extent * uniform dequantises afresh."""
        if not self.widths.any():
            return None
        return cells_around(self.recorded[rows], self.widths, self.columns)

    def context_at(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.context is None else self.context[rows]

    def weights_at(self, rows: np.ndarray) -> np.ndarray | None:
        """Return these rows' weights, scaled to a mean of 1."""
        return None if self.weights is None else self.weights[rows] / self.weights[rows].mean()

    def times_at(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.times is None else self.times[rows]

    def representatives(self, rows: np.ndarray, most: int) -> np.ndarray:
        """Return up to `most` of these rows, in proportion to any weights, to count alike."""
        if self.weights is None:
            return rows[:most]
        return rows[resampled(self.weights[rows], min(most, len(rows)))]

    def beyond_float32(self) -> list[ModelledColumn]:
        """Return the columns that float32 would blur, push onto a bound or overflow."""
        found = []
        for column, values in zip(self.columns.modelled, self.points.T, strict=True):
            spread, largest = values.std(), np.abs(values).max()
            if (
                not 1e-12 < spread <= largest < 1e12  # derivatives hold squares of these
                or largest * np.finfo(np.float32).eps > _COARSEST_ROUNDING * spread
                or (column.ends is None and len(column.outside(values.astype(np.float32))))
            ):
                found.append(column)
        return found


@format_set_by("keys")
def load_dataset(
    data: DataConfig,
    bounds: dict[str, Interval],
    seed: int,
    like: EarlierRun | None = None,
    model: ModelConfig = ModelConfig(),  # noqa: B008 (frozen)
) -> Dataset:
    """Read a config's table, or draw its toy, then check, split and dequantise the rows."""
    rng, pixels = np.random.default_rng(seed), is_image(model.shape)
    whole = _source_table(data, rng, model.shape)
    aside = _columns_aside(whole, data)
    modelled, given = find_roles(whole, data.drop, data.context, list(aside.values()))
    if like is not None:
        modelled, bounds = matched_to_base(whole, modelled, bounds, like.columns, like.key)
    _require_size(model, len(modelled))
    names = [whole.names[index] for index in modelled]
    space = model.space.kept(like.space, names, like.key) if like else model.space.box(names)
    table, table_rows = whole, np.arange(len(whole))
    if data.missing == "drop":
        table, table_rows = without_missing(whole, [*modelled, *given, *aside.values()])
    weighting = weights = None
    for key in aside.keys() - {"time"}:
        weighting = WeightColumn(name=whole.names[aside[key]], log=key == "log_weights")
        table, counting, weights = _without_weightless(table, weighting.read(table, aside[key]))
        table_rows = table_rows[counting]
    _held_out_counts(len(table), table.source, data)  # too few rows would explain any other fault
    inherited = None if like is None else like.context_for(whole, given, model.field.kind == "own")
    columns, recorded, outlying = select_columns(
        table,
        modelled,
        given if inherited is None else [],
        bounds,
        drop_outliers=data.outliers == "drop",
        pixels=pixels,
        ends=ends_in(space, len(names)),
    )
    columns.weights = weighting
    columns.time = whole.names[aside["time"]] if "time" in aside else None
    if inherited is not None:
        columns.context = inherited
    elif model.transform.kind == "identity":
        columns.context = [column.as_written() for column in columns.context]
    require_memory(
        len(table) * (len(modelled) + columns.context_dim) * _BYTES_PER_CELL,
        f"Training on {table.source}",
        "use fewer of its rows, columns or categories",
    )
    rows = _Rows(
        recorded,
        columns.encode_context(table),
        weights,
        columns.times_in(table, model.t1),
        table_rows,
    )
    repeated = repeated_rows(
        table, columns.wrapped(recorded), *rows[1:-1], drop=data.duplicates == "drop"
    )
    # Outliers leave after the split, so that they move no other row to another part.
    entered = np.flatnonzero(~repeated) if data.duplicates == "drop" else np.arange(len(table))
    held_out = np.cumsum(_held_out_counts(len(entered), table.source, data))
    sound = ~outlying[entered]
    places = np.cumsum(sound) - 1
    test, validation, training = (
        places[part[sound[part]]] for part in np.split(rng.permutation(len(entered)), held_out)
    )
    if len(kept := entered[sound]) < len(table):
        rows = _Rows._make(None if part is None else part[kept] for part in rows)
    if rows.context is not None:
        unseen = _of_unseen_categories(columns, rows.context, training)
        training = np.concatenate([training, np.flatnonzero(unseen)])
        validation, test = validation[~unseen[validation]], test[~unseen[test]]
    if not pixels:
        report_dependence(table.take(kept), columns, rows.recorded)
    widths = chosen_widths(data.dequantize, columns, rows.recorded, pixels=pixels)
    columns = with_grids(columns, rows.recorded, widths, pixels=pixels)
    if pixels and like is None and model.transform.kind == "warp":
        columns = with_saturation(columns, rows.recorded)
    _require_spread(table.source, columns, rows.recorded[training], pixels)
    report_discrete(table.source, columns.names, rows.recorded, widths)
    facts = {
        "duplicate_rows": int(repeated.sum()),
        "outlier_rows": int(outlying.sum()),
        "dropped_rows": len(whole) - len(kept),
        "dequantized": _announced_widths(table.source, columns, data),
    }
    if rows.weights is not None:
        facts["effective_rows"] = _effective_rows(table.source, columns, rows.weights[training])
    other = None
    if is_table(data.validation):
        other, more = _validation_table(data, columns, model)
        validation = len(kept) + rng.permutation(len(more.recorded))
        sound = np.append(sound, np.ones(len(validation), bool))
        pairs = zip(rows, more, strict=True)
        rows = _Rows._make(
            None if own is None else np.concatenate([own, new]) for own, new in pairs
        )
    points = rows.recorded
    if widths.any():
        corner, extent = cells_around(points, widths, columns)
        points = corner + extent * rng.random((len(sound), len(widths)))[sound]
    split, points = (training, validation, test), columns.wrapped(points)
    return Dataset(columns, points, widths, facts, *rows, *split, whole, other, space)


def _columns_aside(table: Table, data: DataConfig) -> dict[str, int]:
    """Return the position of the column that each of these keys names."""
    names = {key: getattr(data, key) for key in ("weights", "log_weights", "time")}
    return {
        k: table.index(name, f"data.{k} names") for k, name in names.items() if name is not None
    }


def _require_size(model: ModelConfig, dim: int) -> None:
    if model.dim not in (None, dim):
        key = "model.shape" if model.shape else "model.dim"
        said = f"{model.shape}, which has {model.dim} entries" if model.shape else model.dim
        remedy = "correct it, or list the others in data.drop or data.context"
        raise InputError(
            f"{key} is {said}, but the data has {dim} modelled columns; "
            f"{remedy if model.shape else 'remove model.dim'}."
        )


def _without_weightless(table: Table, weights: np.ndarray) -> tuple[Table, np.ndarray, np.ndarray]:
    """Return the rows that count, with their positions and their weights."""
    counting = np.flatnonzero(weights)
    if len(idle := np.flatnonzero(weights == 0)):
        notify(
            f"{table.source}: left out {counted(len(idle), 'row')} with a weight of zero "
            f"({table.row_names(idle)})."
        )
        table = table.take(counting)
    return table, counting, weights[counting]


def _effective_rows(source: str, columns: Columns, weights: np.ndarray) -> float:
    assert columns.weights is not None
    effective = effective_rows(weights)
    if effective < _FEWEST_EFFECTIVE_ROWS:
        raise InputError(
            f"{source}: {columns.weights.key} is so uneven that {len(weights):,} training rows are "
            f"worth {effective:.2g}, which is too few to fit; check that column, or add rows."
        )
    return round(effective, 1)


def _require_spread(source: str, columns: Columns, training: np.ndarray, pixels: bool) -> None:
    for column, values in zip(columns.modelled, training.T, strict=True):
        if np.ptp(column.wrapped(values)) == 0 and not (pixels and column.grid):
            raise InputError(
                f"{source}: column {quoted(column.name)} has one value in all the training rows; "
                + ("set data.dequantize to true." if pixels else "list it in data.drop.")
            )


def _announced_widths(source: str, columns: Columns, data: DataConfig) -> dict[str, float]:
    noisy = {column.name: column.grid.width for column in columns.modelled if column.grid}
    if noisy:
        described = listing(f"{quoted(name)} by {width:g}" for name, width in noisy.items())
        if len(noisy) == len(columns.names) > _MOST_NAMED and len(widths := {*noisy.values()}) == 1:
            described = f"all {len(noisy):,} columns by {widths.pop():g}"
        notify(f"{source}: dequantised {described}; the figures are of rows with that noise.")
    elif data.dequantize:
        notify(f"{source} has no rounded column, so data.dequantize changed nothing.")
    return noisy


def _validation_table(
    data: DataConfig, columns: Columns, model: ModelConfig
) -> tuple[Table, _Rows]:
    """Read the table that `data.validation` names, by the training table's columns."""
    try:
        table = whole = read_table(data.validation, data.table_format, shape=model.shape)
        places = np.arange(len(table))
        aside = [columns.time, None if columns.weights is None else columns.weights.name]
        numeric = columns.positions(table, [*columns.numeric_names, *filter(None, aside)])
        if data.missing == "drop":
            needed = {*numeric, *columns.positions(table, columns.context_names)}
            table, places = without_missing(table, sorted(needed), numeric)
        if (weights := columns.weights_in(table)) is not None:
            table, counting, weights = _without_weightless(table, weights)
            places = places[counting]
        columns.check(table)
        columns.check_bounds(table)
        context, times = columns.encode_context(table), columns.times_in(table, model.t1)
        return whole, _Rows(columns.points(table), context, weights, times, places)
    except InputError as error:
        raise InputError(f"In data.validation: {error}") from None


def _of_unseen_categories(columns: Columns, context: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Mark the rows of the categories that no `seen` row has, of which a run would know nothing."""
    one_hot = [column.kind == "category" for column in columns.context for _ in range(column.width)]
    present = context.astype(bool)
    return present @ (one_hot & ~present[seen].any(0))


def _source_table(data: DataConfig, rng: np.random.Generator, shape: list[int] | None) -> Table:
    if data.toy is None:
        return read_table(data.path, data.table_format, bytes_per_cell=_BYTES_PER_CELL, shape=shape)
    rows = data.rows or DEFAULT_TOY_ROWS
    require_memory(2 * rows * _BYTES_PER_CELL, f"A toy of {rows:,} rows", "lower data.rows")
    x1, x2 = TOYS[data.toy](rows, rng).T
    return read_table({"x1": x1, "x2": x2})


def _held_out_counts(rows: int, source: str, data: DataConfig) -> tuple[int, int]:
    test, validation = (
        max(2, round(fraction * rows)) if fraction else 0
        for fraction in (data.test, data.validation_fraction)
    )
    if rows - test - validation < _FEWEST_TRAINING_ROWS:
        raise InputError(
            f"{source} has {counted(rows, 'row')}, which leaves fewer than "
            f"{_FEWEST_TRAINING_ROWS} to train on; add rows, or hold fewer out."
        )
    return test, validation
