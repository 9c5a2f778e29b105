"""Choosing a training table's columns, and refusing those that have no density."""

from collections.abc import Mapping, Sequence

import numpy as np

from cnf.data.cells import label
from cnf.data.columns import CategoricalContext, Columns, ModelledColumn, NumericContext
from cnf.data.table import Table
from cnf.errors import InputError, listing, notify, quoted

Bounds = tuple[float | None, float | None]

MAX_CATEGORIES = 256
_FEW_VALUES = 10
_LARGEST_MAGNITUDE = 1e150  # squares must stay within float64


def select_columns(
    table: Table,
    *,
    drop: Sequence[str] = (),
    context: Sequence[str] = (),
    bounds: Mapping[str, Bounds] | None = None,
) -> tuple[Columns, np.ndarray]:
    """Return the columns' roles, and the modelled ones as (rows, dim) in float64."""
    dropped = {table.index(name, "data.drop names") for name in drop}
    given = list(dict.fromkeys(table.index(name, "data.context names") for name in context))
    if both := dropped.intersection(given):
        raise InputError(
            f"Column {quoted(table.names[min(both)])} is in both data.drop and data.context; "
            "take it out of one."
        )
    if 0 not in (*dropped, *given) and _is_saved_index(table):
        notify(
            f"{table.source}: left out the first column, which has no name and numbers the rows."
        )
        dropped.add(0)
    modelled = [i for i in range(len(table.names)) if i not in dropped and i not in given]
    if not modelled:
        raise InputError(
            f"No column of {table.source} is left to model; shorten data.drop or data.context."
        )
    limits = {table.index(name, "model.transform names"): b for name, b in (bounds or {}).items()}
    if stray := set(limits).difference(modelled):
        raise InputError(
            f"Column {quoted(table.names[min(stray)])} has bounds in model.transform but is not "
            "modelled; remove its bounds."
        )

    chosen = [_modelled_column(table, index, limits.get(index, (None, None))) for index in modelled]
    columns = Columns(
        source=table.names,
        modelled=[column for column, _ in chosen],
        context=[_context_column(table, index) for index in given],
    )
    points = np.column_stack([values for _, values in chosen])
    _check_together(table, columns, points)
    return columns, points


def _is_saved_index(table: Table) -> bool:
    if not table.has_header or table.headings[0].strip() not in ("", "Unnamed: 0"):
        return False
    cells = table.text(0)
    return len(set(cells)) == len(cells) and all(cell.strip().isdecimal() for cell in cells)


def _modelled_column(table: Table, index: int, bounds: Bounds) -> tuple[ModelledColumn, np.ndarray]:
    name = table.names[index]
    table.index(name, "is modelled")  # later tables could not tell two of a name apart
    values = _varying_numbers(table, index, ", or list the column in data.drop or data.context")
    column = ModelledColumn(name=name, lower=bounds[0], upper=bounds[1])
    if len(outside := column.outside(values)):
        row = int(outside[0])
        raise InputError(
            f"{table.place(row, index)}: {float(values[row])!r} is not strictly inside "
            f"{column.bounds}; widen its bounds in model.transform, or correct the value."
        )
    distinct = len(np.unique(values))
    if distinct <= _FEW_VALUES and len(values) >= 5 * distinct:
        notify(
            f"{table.source}: column {quoted(name)} has only {distinct} distinct values, so its "
            "density can grow without limit; consider data.drop or data.context."
        )
    elif len(values) > _FEW_VALUES and (np.diff(np.sort(values)) == 1).all():
        notify(f"{table.source}: column {quoted(name)} numbers the rows; consider data.drop.")
    return column, values


def _varying_numbers(table: Table, index: int, alternative: str) -> np.ndarray:
    values = table.numbers(index, alternative)
    place = f"{table.source}: column {quoted(table.names[index])}"
    if (values == values[0]).all():
        raise InputError(f"{place} is {values[0]:g} in every row; list it in data.drop.")
    if np.abs(values).max() > _LARGEST_MAGNITUDE or np.ptp(values) < 1 / _LARGEST_MAGNITUDE:
        raise InputError(f"{place} is too large or too small to standardise; change its unit.")
    return values


def _context_column(table: Table, index: int) -> NumericContext | CategoricalContext:
    name = table.names[index]
    if not table.is_text(index):
        values = _varying_numbers(table, index, "")
        return NumericContext(name=name, mean=values.mean(), scale=values.std())
    cells = [label(cell) for cell in table.text(index)]
    if "" in cells:
        raise InputError(
            f"{table.place(cells.index(''), index)}: the value is missing; "
            "correct or delete that row."
        )
    levels = sorted(set(cells))
    if len(levels) > min(MAX_CATEGORIES, max(_FEW_VALUES, len(cells) / 2)):
        raise InputError(
            f"{table.source}: context column {quoted(name)} has {len(levels):,} different texts, "
            f"such as {quoted(cells[0])}, too many for categories; write it as plain numbers, or "
            "move it to data.drop."
        )
    folded = [level.casefold().rstrip(".") for level in levels]
    if alike := [lv for lv, key in zip(levels, folded, strict=True) if folded.count(key) > 1]:
        notify(
            f"{table.source}: column {quoted(name)} has {listing(map(quoted, alike))} as separate "
            "categories; if they are the same, spell them alike."
        )
    return CategoricalContext(name=name, levels=levels)


def _check_together(table: Table, columns: Columns, points: np.ndarray) -> None:
    rows, dim = points.shape
    if rows > _FEW_VALUES and np.allclose(points[-1], points[:-1].sum(0), rtol=1e-4, atol=0):
        notify(
            f"{table.source}, {table.row_name(rows - 1)} is the sum of the rows above it; "
            "if it holds totals, delete it."
        )
    if rows <= dim + 1:
        return
    # R's diagonal is what is left of each column once those before it have been fitted to it.
    standard = (points - points.mean(0)) / points.std(0)
    remainder = np.abs(np.diagonal(np.linalg.qr(standard, mode="r"))) / np.sqrt(rows)
    if len(dependent := np.flatnonzero(remainder < 1e-9)):
        raise InputError(
            f"{table.source}: column {quoted(columns.names[dependent[0]])} is a copy or a linear "
            "combination of columns before it, so they have no joint density; list it in data.drop."
        )
