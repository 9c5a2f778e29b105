"""Tables of any width, as a grid of pairs of columns."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from cnf.errors import quoted
from cnf.plots.axes import (
    DATA_COLOUR,
    MODEL_COLOUR,
    Panels,
    label_axes,
    panels_or_new,
    view_limits,
)
from cnf.plots.columns import Columns, column_names, positions
from cnf.plots.points import cloud, histogram

MOST_PAIRED_COLUMNS = 6


def pairs(
    data: Any,
    samples: Any = None,
    *,
    columns: Columns | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | Panels | None = None,
) -> np.ndarray:
    """Draw each pair of columns, with `data` below the diagonal and `samples` above it.

    Each is a data frame, an array or a tensor; arrays take `names`, or those of the other table.
    `columns` defaults to the first six columns of numbers that both have. For k columns, `ax` is
    k by k axes. The result is as large: the points of each panel, and on the diagonal the
    histogram of the data.
    """
    given = {"data": data} if samples is None else {"data": data, "samples": samples}
    tables = _frames(given, names)
    shared = [name for name in tables[0] if name in tables[-1]]
    if not shared:
        raise ValueError("There is no column of numbers to draw that every table has.")
    chosen = range(min(len(shared), MOST_PAIRED_COLUMNS)) if columns is None else columns
    shown = [shared[index] for index in positions(chosen, shared)]
    points = [table[shown].to_numpy(float, na_value=np.nan) for table in tables]
    limits = [view_limits(values) for values in points[0].T]
    styles = list(zip(points, (DATA_COLOUR, MODEL_COLOUR), given, strict=False))

    count = len(shown)
    panels = panels_or_new(ax, (count, count), size=(2 + 1.6 * count, 2 + 1.6 * count))
    drawn = np.empty((count, count), dtype=object)
    for row, column in product(range(count), repeat=2):
        panel = panels[row, column]
        if row == column:
            outlines = [
                histogram(values[:, row], limits[row], panel, colour, label)
                for values, colour, label in styles
            ]
            drawn[row, row] = outlines[0]
            panel.set_yticks([])
        else:
            values, colour, _ = styles[0 if row > column else -1]
            drawn[row, column] = cloud(values[:, [column, row]], panel, colour)
            panel.set_ylim(limits[row])
        panel.set_xlim(limits[column])
        panel.tick_params(labelsize=8, labelbottom=row == count - 1, labelleft=column == 0)
        label_axes(panel, (shown[column] if row == count - 1 else "", "" if column else shown[row]))
    if samples is not None:
        panels[0, 0].legend(frameon=False, fontsize=8, handlelength=1)
    return drawn


def _frames(given: dict[str, Any], names: Sequence[str] | None) -> list[pd.DataFrame]:
    """Return each table's columns of numbers, with text for names."""
    frames = {
        role: table.select_dtypes("number").rename(columns=str)
        for role, table in given.items()
        if isinstance(table, pd.DataFrame)
    }
    if names is None and frames:
        names = list(next(iter(frames.values())))
    for role, table in given.items():
        if role not in frames:
            values = np.asarray(table.detach().cpu() if isinstance(table, Tensor) else table)
            if values.ndim not in (1, 2) or values.dtype.kind not in "fiu":
                raise ValueError(
                    f"{role} must be a data frame, or numbers of shape (rows, columns), "
                    f"got {quoted(table)}."
                )
            frames[role] = pd.DataFrame(values)
            frames[role].columns = column_names(names, frames[role].shape[1])
        if not len(frames[role]) or frames[role].columns.has_duplicates:
            raise ValueError(f"{role} must have some rows, and a different name for each column.")
    return [frames[role] for role in given]
