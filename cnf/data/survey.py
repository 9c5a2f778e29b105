"""A first guess at each column's role, for a config that the user will look over."""

from dataclasses import dataclass

import numpy as np

from cnf.data.cells import is_number
from cnf.data.grids import grid_width, is_discrete
from cnf.data.selection import categories, first_dependent, is_identifier
from cnf.data.table import Table
from cnf.errors import InputError, quoted


@dataclass(frozen=True)
class Survey:
    columns: dict[str, dict[str, str]]
    """For `drop`, `context` and `dequantize`, the columns to list there, each with its reason."""
    incomplete_rows: int


def survey(table: Table) -> Survey:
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
        if (axis := first_dependent(points)) is None:
            break
        name, points = names.pop(axis), np.delete(points, axis, 1)
        columns["dequantize"].pop(name, None)
        columns["drop"][name] = "a linear combination of columns before it"
    return Survey(columns, int(incomplete.sum()))


def _role(table: Table, index: int, missing: np.ndarray) -> tuple[str | None, str]:
    if table.is_text(index):
        levels = categories(table, index)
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
    if is_identifier(table.names[index], values):
        return "drop", "an identifier"
    if not is_discrete(values):
        return None, ""
    if distinct == 2 or (width := grid_width(values)) is None:
        return "context", f"only {distinct} different numbers"
    return "dequantize", f"{distinct:,} different numbers, in steps of {width:g}"
