"""Selecting a training table's columns and rows."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cnf.data.cells import find_label, is_accounting_negative, label
from cnf.data.columns import CategoricalContext, Columns, ModelledColumn, NumericContext
from cnf.data.dependence import dependent_columns, nearly_dependent_columns
from cnf.data.ends import Ends
from cnf.data.outliers import NumericColumn, rows_with_outliers
from cnf.data.table import Table
from cnf.errors import InputError, counted, listing, notify, quoted

Interval = tuple[float | None, float | None]

_MOST_CATEGORIES = 256
_FEW_CATEGORIES = 10  # So many are allowed however short the table is.
_FEW_ROWS = 10  # So few may look like identifiers or totals by chance.
_LARGEST_MAGNITUDE = 1e150  # squares must stay within float64
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|index|key|no|nr)\.?)|.*#|.*[a-z]I[dD]")
_ROWS_SEARCHED = 2**14  # for a number, in a column that is mostly text
_REFUSED_RESIDUAL, _COARSEST_STEP = 1e-4, 1e-2  # in standard deviations


def find_roles(
    table: Table, drop: Sequence[str] = (), context: Sequence[str] = (), aside: Sequence[int] = ()
) -> tuple[list[int], list[int]]:
    """Return the positions of the modelled columns, and of the context columns.

    The columns that are set `aside` have another use, such as weights.
    """
    drop = [n for n in drop if find_label(n, table.names) or not find_label(n, table.margin)]
    dropped = {table.index(name, "data.drop names") for name in drop}
    given = list(dict.fromkeys(table.index(name, "data.context names") for name in context))
    if both := dropped.intersection(given):
        raise InputError(
            f"Column {quoted(table.names[min(both)])} is in both data.drop and data.context; "
            "take it out of one."
        )
    dropped.update(aside)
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


def matched_to_base(
    table: Table, modelled: list[int], bounds: Mapping[str, Interval], base: Columns, key: str
) -> tuple[list[int], dict[str, Interval]]:
    """Return the modelled columns in the order of an earlier run's, with that run's bounds.

    Columns are matched by name, and those that are left by position. `key` names that run.
    """
    names = [table.names[index] for index in modelled]
    if len(names) != len(base.names):
        raise InputError(
            f"{key} names a run of {listing(map(quoted, base.names))}, which cannot be "
            f"the base of {listing(map(quoted, names))}; choose a run of {len(names)} coordinates, "
            "or change data.drop."
        )
    places: dict[int, int] = {}
    for axis, name in enumerate(base.names):
        if len(found := find_label(name, names)) == 1 and found[0] not in places.values():
            places[axis] = found[0]
    left = [place for place in range(len(names)) if place not in places.values()]
    guessed = dict(zip((a for a in range(len(names)) if a not in places), left, strict=True))
    if guessed:
        pairs = (f"{quoted(names[p])} for {quoted(base.names[a])}" for a, p in guessed.items())
        notify(f"{table.source} and its base run name columns differently; took {listing(pairs)}.")
    order = [modelled[place] for _, place in sorted((places | guessed).items())]
    taken = {i: (c.lower, c.upper) for i, c in zip(order, base.modelled, strict=True)}
    for name, asked in bounds.items():
        if taken.get(table.index(name, "model.transform names"), asked) != asked:
            raise InputError(
                f"model.transform gives column {quoted(name)} other bounds than it has in the base "
                "run, whose density is to be the start; remove them, or train that run with them."
            )
    return order, {**bounds, **{table.names[index]: limits for index, limits in taken.items()}}


class Selection(NamedTuple):
    """A run's columns, the modelled ones as (rows, dim) in float64, and the rows to leave out."""

    columns: Columns
    points: np.ndarray
    outlying: np.ndarray


def select_columns(
    table: Table,
    modelled: list[int],
    given: list[int],
    bounds: Mapping[str, Interval] | None = None,
    *,
    drop_outliers: bool = True,
    pixels: bool = False,
    ends: Sequence[Ends | None] | None = None,
) -> Selection:
    """Read the columns that a run uses. Rows that are left out for an outlier decide nothing.

    A column without a density is refused: text, a constant, or a combination of others.
    `pixels` are judged together, as the rim of an image may be constant until it is dequantised.
    `ends` are those of each modelled column in the flow's space. Angles stay as they are written.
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
            lower, upper = limits.get(index, (None, None))
            own = ends[axis] if ends else None
            column = ModelledColumn(name=table.names[index], lower=lower, upper=upper, ends=own)
            points[:, axis] = _modelled_values(table, index, column, pixels)
            chosen.append(column)
        except InputError as error:
            faults.setdefault(table.names[index], error)
    if faults:
        (_, first), *others = faults.items()
        names = listing(quoted(name) for name, _ in others)
        raise InputError(f"{first} Nor can {names} be modelled as they are.") if others else first
    numbers = {i: _varying_numbers(table, i, "") for i in given if not table.is_text(i)}
    numeric = [
        NumericColumn(index, values, column.bounds, column.ends)
        for index, values, column in zip(modelled, points.T, chosen, strict=True)
    ]
    numeric += [NumericColumn(index, values) for index, values in numbers.items()]
    _report_totals(table, points)
    _report_other_units(table.source, chosen, points)
    pooled = len(modelled) * pixels
    outlying = rows_with_outliers(table, numeric, drop=drop_outliers, pixels=pooled)
    sound = ~outlying if outlying.any() else slice(None)
    for axis, (index, values, *_) in enumerate(numeric):
        if axis >= pooled or np.ptp(values[sound]):
            _check_spread(table, index, values[sound])
    context = [
        _numeric_context(table.names[i], numbers[i][sound])
        if i in numbers
        else _categorical_context(table, i)
        for i in given
    ]
    columns = Columns(source=table.names, modelled=chosen, context=context)
    if not pixels:
        _refuse_dependence(table.source, columns.names, points[sound])
    return Selection(columns, points, outlying)


def is_identifier(name: str, values: np.ndarray) -> bool:
    """Whether whole numbers all differ, and are consecutive or have an identifier's name."""
    if len(values) <= _FEW_ROWS or (values != values.round()).any():
        return False
    gaps = np.diff(np.sort(values))
    return bool(gaps.all() and ((gaps == 1).all() or _IDENTIFIER.fullmatch(name)))


def categories_of(table: Table, index: int) -> list[str] | None:
    """Return a column's different texts, or None if they are too many to be categories."""
    levels: set[str] = set()
    for part in table.parts():
        levels.update(map(label, set(part.text(index))))
        if len(levels) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, len(table) / 2)):
            return None
    return sorted(levels)


def _is_saved_index(table: Table) -> bool:
    """Whether the first column is the unnamed row index that pandas and R write."""
    if not table.has_header or table.headings[0].strip() not in ("", "Unnamed: 0"):
        return False
    if not all(cell.strip().isdecimal() for part in table.parts() for cell in part.text(0)):
        return False
    return len(np.unique(table.parsed(0))) == len(table)


def _modelled_values(table: Table, index: int, column: ModelledColumn, pixel: bool) -> np.ndarray:
    name = column.name
    if column.ends is not None and np.isfinite(column.bounds).any():
        raise InputError(
            f"Column {quoted(name)} has ends in both model.space and model.transform; keep one."
        )
    table.index(name, "is modelled")  # later tables could not tell two of a name apart
    head = table.take(slice(_ROWS_SEARCHED))
    if table.is_text(index) and np.isnan(head.parsed(index)).all():
        row = int(np.argmin(head.missing(index)))
        if is_accounting_negative(table.cell(row, index)):
            raise InputError(table.bad_cell(row, index) + ".")
        remedy = (
            "list the column in data.drop or data.context"
            if categories_of(table, index)
            else "write it as plain numbers or, if it identifies the rows, list it in data.drop"
        )
        raise InputError(
            f"{table.place(row, index)}: {quoted(table.cell(row, index))} is text, which has no "
            f"density; {remedy}."
        )
    remedy = ", or list the column in data.drop"
    values = table.numbers(index) if pixel else _varying_numbers(table, index, remedy)
    if len(outside := column.outside(values)):
        row, (lower, upper) = int(outside[0]), column.support
        fault = (
            f"is not strictly inside {column.bounds}; widen its bounds in model.transform"
            if column.ends is None
            else f"lies beyond the walls at {lower!r} and {upper!r}; move them in model.space"
        )
        raise InputError(
            f"{table.place(row, index)}: {float(values[row])!r} {fault}, or correct the value."
        )
    if is_identifier(name, values):
        notify(
            f"{table.source}: column {quoted(name)} numbers the rows, as an identifier does; "
            "consider data.drop."
        )
    return values


def _varying_numbers(table: Table, index: int, alternative: str) -> np.ndarray:
    values = table.numbers(index, alternative)
    if (values == values[0]).all():
        raise InputError(
            f"{table.source}: column {quoted(table.names[index])} is {values[0]:g} in every row; "
            "list it in data.drop."
        )
    return values


def can_be_standardised(values: np.ndarray) -> bool:
    """Whether the squares of the values, and of their differences, lie within float64."""
    return np.abs(values).max() <= _LARGEST_MAGNITUDE and np.ptp(values) >= 1 / _LARGEST_MAGNITUDE


def _check_spread(table: Table, index: int, values: np.ndarray) -> None:
    if not can_be_standardised(values):
        raise InputError(
            f"{table.source}: column {quoted(table.names[index])}, from {values.min():g} to "
            f"{values.max():g}, is too large or too small to standardise; change its unit."
        )
    if (step := np.spacing(np.abs(values).max())) > _COARSEST_STEP * values.std():
        notify(
            f"{table.source}: column {quoted(table.names[index])} varies so little for its size "
            f"that float64 rounds it to steps of {step:.3g}; subtract a typical value from it."
        )


def _numeric_context(name: str, values: np.ndarray) -> NumericContext:
    return NumericContext(name=name, mean=values.mean(), scale=values.std())


def _categorical_context(table: Table, index: int) -> CategoricalContext:
    name, levels = table.names[index], categories_of(table, index)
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
    counts = Counter(label(cell) for part in table.parts() for cell in part.text(index))
    if lone := [level for level in levels if counts[level] == 1]:
        rows = [row for row, cell in enumerate(table.text(index)) if label(cell) in lone]
        cells = (f"{quoted(table.cell(row, index))} in {table.row_name(row)}" for row in rows)
        notify(
            f"{table.source}: column {quoted(name)} has a category that only one row shows "
            f"({listing(cells, 5)}), too few to learn it from; if it is mistyped, correct it."
        )
    return CategoricalContext(name=name, levels=levels)


def _report_totals(table: Table, points: np.ndarray) -> None:
    """Point out a last row of sums."""
    rows = len(points)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = points[:-1].sum(0)
    if rows > _FEW_ROWS and np.allclose(points[-1], sums, rtol=1e-4, atol=0):
        notify(
            f"{table.source}, {table.row_name(rows - 1)} is the sum of the rows above it; "
            "if it holds totals, delete it."
        )


def _report_other_units(source: str, columns: list[ModelledColumn], points: np.ndarray) -> None:
    """Point out angles in radians between ends in degrees, or the reverse."""
    units = [c.ends and c.ends.other_unit(u) for c, u in zip(columns, points.T, strict=True)]
    for unit in dict.fromkeys(filter(None, units)):
        names = (quoted(c.name) for c, own in zip(columns, units, strict=True) if own == unit)
        notify(
            f"{source}: the angles of {listing(names)} look like {unit}, and their ends do not; "
            "give model.space.periodic in the table's own units."
        )


def _refuse_dependence(source: str, names: list[str], points: np.ndarray) -> None:
    """Refuse a column that others determine to four digits or more."""
    for column, on, residual, _ in dependent_columns(points):
        if residual < _REFUSED_RESIDUAL:
            raise InputError(
                f"{source}: column {quoted(names[column])} is a copy or a linear combination of "
                f"{listing(quoted(names[i]) for i in on)}, to the precision that they have, so "
                "these dependent columns have no joint density; list it in data.drop."
            )


def report_dependence(table: Table, columns: Columns, points: np.ndarray) -> None:
    """Give a notice of each column that others, or the context, determine in nearly all rows."""
    given = [column.name for column in columns.context for _ in range(column.width)]
    names = given + columns.names
    for found in nearly_dependent_columns(columns.context_as_written(table), points):
        if found.column >= len(given):
            others = listing(dict.fromkeys(quoted(names[i]) for i in found.on))
            notify(
                f"{table.source}: column {quoted(names[found.column])} is dependent: in all rows "
                f"or nearly, it is {found.relation} of {others} but for rounding, which the "
                "figures will mostly measure; list it in data.drop."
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
            alternative = ", or list it in data.drop" if numeric is None else ""
            raise InputError(table.empty_column(column) + alternative + ".")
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
    table: Table, points: np.ndarray, *others: np.ndarray | None, drop: bool
) -> np.ndarray:
    """Mark and report the rows that equal an earlier one in every column that the run uses."""
    # Only rows whose hashes collide are compared, which spares a copy of the table.
    arrays = [part.reshape(len(points), -1) for part in (points, *others) if part is not None]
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
