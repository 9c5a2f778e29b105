"""Rows that a table repeats or leaves incomplete. None is left out without a notice."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cnf.data.table import Table
from cnf.errors import InputError, counted, listing, notify, quoted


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
