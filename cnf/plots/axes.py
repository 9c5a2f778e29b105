"""What every plot shares: its axes, its colours and its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

DATA_COLOUR, MODEL_COLOUR = "#0072b2", "#d55e00"  # told apart with any colour vision

Limits = tuple[float, float]
Panels = Sequence[Axes] | Sequence[Sequence[Axes]] | np.ndarray


def axes_or_new(ax: Axes | None) -> Axes:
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
    """Label with column names, in which a dollar sign is only a dollar sign."""
    for axis, text in zip((ax.xaxis, ax.yaxis), labels, strict=False):
        axis.set_label_text(text, parse_math=False, usetex=False)


def view_limits(values: np.ndarray) -> Limits:
    """Return a range with a margin around the values, which a few outliers do not stretch."""
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, [0.002, 0.998]) if len(finite) else (0, 0)
    margin = 0.08 * (high - low) or 0.5
    return float(low - margin), float(high + margin)
