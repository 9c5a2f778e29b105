"""Axes for a plot: making them, and choosing their columns, labels and limits."""

import textwrap
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from cnf.data.cells import numbered_names
from cnf.errors import quoted, suggestion
from cnf.fields.box import Box

DATA_COLOUR, MODEL_COLOUR = "#0072b2", "#d55e00"  # told apart with any colour vision
_LEAST_FILLED = 0.1
_SPANNED = 0.9  # of an axis by its label, which leaves room for a colour bar
_SHORTEST_LINE, _MOST_LINES = 6, 4

Columns = str | int | Sequence[str | int]
Limits = tuple[float, float]
Panels = Sequence[Axes] | Sequence[Sequence[Axes]] | np.ndarray


def new_figure(width: float, height: float) -> Figure:
    """Return a figure of this size in inches, without involving pyplot."""
    return Figure(figsize=(width, height), layout="constrained")


def axes_or_new(ax: Axes | Panels | None) -> Axes:
    """Return the caller's axes, or those of a new figure."""
    return panels_or_new(ax, (1, 1), size=(5, 4))[0, 0]


def panels_or_new(
    ax: Axes | Panels | None, shape: tuple[int, int], *, size: tuple[float, float]
) -> np.ndarray:
    """Return the caller's axes as an array of that shape, or those of a new figure of that size."""
    if ax is None:
        from matplotlib import pyplot  # chooses a backend, which a caller with axes must be spared

        return pyplot.subplots(*shape, squeeze=False, figsize=size, layout="constrained")[1]
    panels: Any = np.array(ax, dtype=object)
    needed = shape[0] * shape[1]
    if panels.size != needed or not all(isinstance(panel, Axes) for panel in panels.flat):
        raise ValueError(
            f"ax must be {needed} matplotlib axes, as from pyplot.subplots{shape}, "
            f"got {panels.size} of type {type(next(panels.flat, None)).__name__}."
        )
    return panels.reshape(shape)


def label_axes(ax: Axes, labels: Sequence[str]) -> None:
    """Label the axes in plain text, wrapped to their length. A dollar sign is no mathematics."""
    for axis, text, pixels in zip((ax.xaxis, ax.yaxis), labels, ax.bbox.size, strict=False):
        axis.set_label_text(text, parse_math=False, usetex=False)
        wrap(axis.label, _SPANNED * pixels)


def wrap(text: Text, pixels: float) -> None:
    """Break plain text into a few lines of that length, leaving out its middle if they are many."""
    whole = text.get_text()
    length = text_to_path.get_text_width_height_descent(
        " ".join(whole.split()), text.get_fontproperties(), ismath=False
    )[0]
    assert text.figure is not None
    room = pixels * 72 / text.figure.dpi
    if length <= room:
        return
    width = max(int(len(whole) * room / length), _SHORTEST_LINE)
    # textwrap breaks after hyphens, so snake_case is given to it with those.
    swap = str.maketrans("_-", "-_") if "_" in whole else {}
    lines = [line.translate(swap) for line in textwrap.wrap(whole.translate(swap), width)]
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 2], lines[_MOST_LINES - 2][: width - 1] + "…"]
        lines.append(textwrap.wrap(whole[::-1], width)[0][::-1])
    text.set_text("\n".join(lines))


def view_limits(values: np.ndarray) -> Limits:
    """Return a range with a margin around the values, which a few outliers do not stretch."""
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.002, 0.998]) if len(finite) else (0, 0)
    margin = 0.08 * (high - low) or 0.5
    margin = max(margin, 64 * np.spacing(max(abs(low), abs(high))))  # room for a histogram's bins
    return float(low - margin), float(high + margin)


def limits_in(space: Box | None, axis: int, values: np.ndarray) -> Limits:
    """Return a coordinate's ends in a space, unless it is open or the values fill little of it."""
    low, high = view_limits(values)
    lower, upper = (None, None) if space is None else (space.lower[axis], space.upper[axis])
    if lower is None or upper is None:
        return low, high
    low, high = max(low, lower), min(high, upper)
    return (low, high) if 0 < high - low < _LEAST_FILLED * (upper - lower) else (lower, upper)


def checked_limits(limits: Limits | Sequence[Limits], count: int) -> list[Limits]:
    """Return a caller's limits as one pair for each of so many columns."""
    given = np.array(limits, dtype=float)
    fits = given.shape in ((2,), (count, 2)) and np.isfinite(given).all()
    if not fits or not (given[..., 0] < given[..., 1]).all():
        raise ValueError(
            "limits must be (low, high), or one such pair for each shown column, "
            f"got {quoted(limits)}."
        )
    return [(low, high) for low, high in np.broadcast_to(given, (count, 2)).tolist()]


def column_names(names: Sequence[str] | None, count: int) -> list[str]:
    """Return the given names, checked against the count, or else x1, x2 and so on."""
    if names is None:
        return numbered_names(count)
    listed = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(listed) != count:
        raise ValueError(f"names must have {count} entries, one a coordinate, got {len(listed)}.")
    return listed


def positions(columns: Columns, names: list[str]) -> list[int]:
    """Find columns that are given by name, or by position from 0."""
    chosen = [columns] if isinstance(columns, str | int) else list(columns)
    found = [_position(column, names) for column in chosen]
    if not found or len(set(found)) < len(found):
        raise ValueError(f"columns must be one or more different columns, got {quoted(columns)}.")
    return found


def _position(column: str | int, names: list[str]) -> int:
    if isinstance(column, Integral):
        if not 0 <= column < len(names):
            raise ValueError(f"There is no column {column}; they run from 0 to {len(names) - 1}.")
        return int(column)
    if column not in names:
        raise ValueError(f"There is no column {quoted(column)}; {suggestion(str(column), names)}")
    return names.index(str(column))
