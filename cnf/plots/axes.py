"""What every plot shares: its axes, its colours and its labels."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

DATA_COLOUR, MODEL_COLOUR = "#0072b2", "#d55e00"  # told apart with any colour vision


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # chooses a backend, which a caller with axes must be spared

    return pyplot.subplots()[1]


def label_axes(ax: Axes, labels: Sequence[str]) -> None:
    """Label with column names, in which a dollar sign is only a dollar sign."""
    for axis, text in zip((ax.xaxis, ax.yaxis), labels, strict=False):
        axis.set_label_text(text, parse_math=False)


def view_limits(values: np.ndarray) -> tuple[float, float]:
    """Return a range with a margin around the values, which a few outliers do not stretch."""
    low, high = np.quantile(values, [0.002, 0.998])
    margin = 0.08 * (high - low) or 0.5
    return float(low - margin), float(high + margin)
