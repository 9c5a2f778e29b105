"""Selecting a training table's columns and rows, and suggesting a role for each column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cnf.data.cells import find_label, is_accounting_negative, is_number, label
from cnf.data.columns import CategoricalContext, Columns, ModelledColumn, NumericContext
from cnf.data.dequantize import grid_width, is_discrete
from cnf.data.table import Table
from cnf.errors import InputError, counted, listing, notify, quoted

Bounds = tuple[float | None, float | None]

_MOST_CATEGORIES = 256
_FEW_VALUES = 10
_LARGEST_MAGNITUDE = 1e150  # squares must stay within float64
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|index|key|no|nr)\.?)|.*#|.*[a-z]I[dD]")
_ROWS_AT_ONCE = 2**14


def find_roles(
    table: Table, drop: Sequence[str] = (), context: Sequence[str] = ()
) -> tuple[list[int], list[int]]:
    """Return the positions of the modelled columns, and of the context columns."""
    drop = [n for n in drop if find_label(n, table.names) or not find_label(n, table.margin)]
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
    return modelled, given


def select_columns(
    table: Table, modelled: list[int], given: list[int], bounds: Mapping[str, Bounds] | None = None
) -> tuple[Columns, np.ndarray]:
    """Return the run's `Columns`, and the modelled ones as (rows, dim) in float64.

    A column without a density is refused: text, a constant, or a combination of others.
    """
    limits = {table.index(name, "model.transform names"): b for name, b in (bounds or {}).items()}
    if stray := set(limits).difference(modelled):
        raise InputError(
            f"Column {quoted(table.names[min(stray)])} has bounds in model.transform but is not "
            "modelled; remove its bounds."
        )

    chosen, points = [], np.empty((len(table), len(modelled)))
    faults: dict[str, InputError] = {}
    for axis, index in enumerate(modelled):
        try:
            column, points[:, axis] = _modelled_column(
                table, index, limits.get(index, (None, None))
            )
            chosen.append(column)
        except InputError as error:
            faults.setdefault(table.names[index], error)
    if faults:
        (_, first), *others = faults.items()
        names = listing(quoted(name) for name, _ in others)
        raise InputError(f"{first} Nor can {names} be modelled as they are.") if others else first
    columns = Columns(
        source=table.names,
        modelled=chosen,
        context=[_context_column(table, index) for index in given],
    )
    _check_together(table, columns, points)
    return columns, points


def _is_identifier(name: str, values: np.ndarray) -> bool:
    """Whether whole numbers all differ, and are consecutive or have an identifier's name."""
    if len(values) <= _FEW_VALUES or (values != values.round()).any():
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and ((gaps == 1).all() or _IDENTIFIER.fullmatch(name)))


def _categories(table: Table, index: int) -> list[str] | None:
    """Return a column's different texts, or None if they are too many to be categories."""
    levels: set[str] = set()
    for part in table.parts():
        levels.update(map(label, set(part.text(index))))
        if len(levels) > min(_MOST_CATEGORIES, max(_FEW_VALUES, len(table) / 2)):
            return None
    return sorted(levels)


def _first_dependent(points: np.ndarray) -> int | None:
    """Return the first column that is a linear combination of those before it, if one is."""
    rows, dim = points.shape
    if rows <= dim + 1:
        return None
    centre, scale = points.mean(0), np.array([values.std() for values in points.T])
    # R's diagonal is what is left of each column once those before it have been fitted to it.
    r: Any = np.empty((0, dim))
    for start in range(0, rows, _ROWS_AT_ONCE):
        standard = (points[start : start + _ROWS_AT_ONCE] - centre) / scale
        r = np.linalg.qr(np.vstack([r, standard]), mode="r")
    dependent = np.flatnonzero(np.abs(r.diagonal()) < 1e-9 * np.sqrt(rows))
    return int(dependent[0]) if len(dependent) else None


def _is_saved_index(table: Table) -> bool:
    """Whether the first column is the unnamed row index that pandas and R write."""
    if not table.has_header or table.headings[0].strip() not in ("", "Unnamed: 0"):
        return False
    if not all(cell.strip().isdecimal() for part in table.parts() for cell in part.text(0)):
        return False
    return len(np.unique(table.parsed(0))) == len(table)


def _modelled_column(table: Table, index: int, bounds: Bounds) -> tuple[ModelledColumn, np.ndarray]:
    name = table.names[index]
    table.index(name, "is modelled")  # later tables could not tell two of a name apart
    if table.is_text(index) and np.isnan(table.take(slice(_ROWS_AT_ONCE)).parsed(index)).all():
        row = int(np.argmin(table.take(slice(_ROWS_AT_ONCE)).missing(index)))
        if is_accounting_negative(table.cell(row, index)):
            raise InputError(table.bad_cell(row, index) + ".")
        remedy = (
            "list the column in data.drop or data.context"
            if _categories(table, index)
            else "write it as plain numbers or, if it identifies the rows, list it in data.drop"
        )
        raise InputError(
            f"{table.place(row, index)}: {quoted(table.cell(row, index))} is text, which has no "
            f"density; {remedy}."
        )
    values = _varying_numbers(table, index, ", or list the column in data.drop")
    column = ModelledColumn(name=name, lower=bounds[0], upper=bounds[1])
    if len(outside := column.outside(values)):
        row = int(outside[0])
        raise InputError(
            f"{table.place(row, index)}: {float(values[row])!r} is not strictly inside "
            f"{column.bounds}; widen its bounds in model.transform, or correct the value."
        )
    if _is_identifier(name, values):
        notify(
            f"{table.source}: column {quoted(name)} numbers the rows, as an identifier does; "
            "consider data.drop."
        )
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
    levels = _categories(table, index)
    if levels is None:
        raise InputError(
            f"{table.source}: context column {quoted(name)} has too many different texts for "
            f"categories, such as {quoted(table.cell(0, index))}; write it as plain numbers, or "
            "move it to data.drop."
        )
    if "" in levels:
        raise InputError(table.bad_cell(list(map(label, table.text(index))).index(""), index) + ".")
    folded = [level.casefold().rstrip(".") for level in levels]
    if alike := [lv for lv, key in zip(levels, folded, strict=True) if folded.count(key) > 1]:
        notify(
            f"{table.source}: column {quoted(name)} has {listing(map(quoted, alike))} as separate "
            "categories; if they are the same, spell them alike."
        )
    return CategoricalContext(name=name, levels=levels)


def _check_together(table: Table, columns: Columns, points: np.ndarray) -> None:
    """Point out a last row of sums, and refuse linearly dependent columns."""
    rows = len(points)
    if rows > _FEW_VALUES and np.allclose(points[-1], points[:-1].sum(0), rtol=1e-4, atol=0):
        notify(
            f"{table.source}, {table.row_name(rows - 1)} is the sum of the rows above it; "
            "if it holds totals, delete it."
        )
    if (dependent := _first_dependent(points)) is not None:
        raise InputError(
            f"{table.source}: column {quoted(columns.names[dependent])} is a copy or a linear "
            "combination of columns before it, so they have no joint density; list it in data.drop."
        )


def without_missing(
    table: Table, columns: Sequence[int], numeric: Sequence[int] | None = None
) -> tuple[Table, np.ndarray]:
    """Return the rows that have a value in each of `columns`, with their positions.

    A run says which of them are `numeric`, since a few rows may suggest otherwise.
    """
    incomplete, counts = np.zeros(len(table), bool), []
    for column in columns:
        missing = table.missing(column, None if numeric is None else column not in numeric)
        if missing.all():
            raise InputError(
                f"{table.source}: column {quoted(table.names[column])} has no value in any row; "
                + ("fill it in, or list it in data.drop." if numeric is None else "fill it in.")
            )
        if missing.any():
            counts.append(f"{missing.sum():,} in {quoted(table.names[column])}")
            incomplete |= missing
    if incomplete.all():
        raise InputError(
            f"Every row of {table.source} has a missing value ({listing(counts)}); "
            + ("list the emptiest columns in data.drop." if numeric is None else "fill them in.")
        )
    if counts:
        left_out = np.flatnonzero(incomplete)
        notify(
            f"{table.source}: left out {counted(len(left_out), 'row')} of {len(table):,} with "
            f"missing values ({listing(counts)}): {table.row_names(left_out)}."
        )
    kept = np.flatnonzero(~incomplete)
    return table.take(kept) if counts else table, kept


def repeated_rows(
    table: Table, points: np.ndarray, context: np.ndarray | None, *, drop: bool
) -> np.ndarray:
    """Mark and report the rows that equal an earlier one in every column that the run uses."""
    # Only rows whose hashes collide are compared, which spares a copy of the table.
    arrays = [points] if context is None else [points, context]
    hashes = np.zeros(len(points), np.uint64)
    for values in (column for array in arrays for column in array.T):
        hashes = pd.util.hash_array(hashes) ^ pd.util.hash_array(values + 0.0)  # -0 is 0
    suspects, repeated = pd.Index(hashes).duplicated(keep=False), np.zeros(len(points), bool)
    repeated[suspects] = pd.DataFrame(np.hstack([a[suspects] for a in arrays])).duplicated()
    if len(rows := np.flatnonzero(repeated)):
        which = f"{counted(len(rows), 'duplicate row')} of {len(table):,} ({table.row_names(rows)})"
        notify(
            f"{table.source}: left out {which}."
            if drop
            else f"{table.source}: kept {which}; a held-out row that is also trained on flatters "
            "the figures, so consider data.duplicates: drop."
        )
    return repeated


@dataclass(frozen=True)
class Survey:
    """The suggested roles of a table's columns, and how many rows lack a needed value."""

    columns: dict[str, dict[str, str]]
    """For `drop`, `context` and `dequantize`, the columns to list there, each with its reason."""
    incomplete_rows: int


def survey(table: Table) -> Survey:
    """Suggest each column's role, for the config that `cnf init` drafts."""
    columns: dict[str, dict[str, str]] = {"drop": {}, "context": {}, "dequantize": {}}
    modelled, incomplete = {}, np.zeros(len(table), bool)
    for index, name in enumerate(table.names):
        table.index(name, "is surveyed")  # a config could not tell two of a name apart
        missing = table.missing(index)
        key, reason = _role(table, index, missing)
        if key:
            columns[key][name] = reason
        if key != "drop":
            incomplete |= missing
        if key not in ("drop", "context"):
            modelled[name] = index
    if not modelled:
        raise InputError(f"{table.source} has no column of varying numbers; check the file.")
    points = np.column_stack([table.parsed(index) for index in modelled.values()])
    points, names = points[np.isfinite(points).all(1)], list(modelled)
    while len(points) and np.ptp(points, axis=0).all():
        if (axis := _first_dependent(points)) is None:
            break
        name, points = names.pop(axis), np.delete(points, axis, 1)
        columns["dequantize"].pop(name, None)
        columns["drop"][name] = "a linear combination of columns before it"
    return Survey(columns, int(incomplete.sum()))


def _role(table: Table, index: int, missing: np.ndarray) -> tuple[str | None, str]:
    """Return the key of `data` under which to list a column, or None, and the reason."""
    if table.is_text(index):
        levels = _categories(table, index)
        if levels is None:
            cells = (cell for part in table.parts() for cell in part.text(index))
            texts = (cell for cell in cells if cell and not is_number(cell))
            example = quoted(next(texts, table.cell(0, index)), 30)
            return "drop", f"too many different texts for categories, such as {example}"
        count = len(set(levels) - {""})
        return ("context", f"{count} categories") if count > 1 else ("drop", "constant")
    if 2 * missing.sum() > len(table):
        return "drop", f"missing in {missing.sum():,} of {len(table):,} rows"
    values = table.take(np.flatnonzero(~missing)).numbers(index)
    distinct = len(np.unique(values))
    if distinct == 1:
        return "drop", "constant"
    if _is_identifier(table.names[index], values):
        return "drop", "an identifier"
    if not is_discrete(values):
        return None, ""
    if distinct == 2 or (width := grid_width(values)) is None:
        return "context", f"only {distinct} different numbers"
    return "dequantize", f"{distinct:,} different numbers, in steps of {width:g}"
