"""The course of a training."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from cnf.plots.axes import DATA_COLOUR, MODEL_COLOUR, axes_or_new, label_axes


def training_curves(history: pd.DataFrame, *, ax: Axes | None = None) -> list[Line2D]:
    """Draw the training and validation losses by step, and ring the best validation."""
    ax = axes_or_new(ax)
    step, validation = history["step"].to_numpy(), history["validation_loss"].to_numpy(float)
    lines = [
        *ax.plot(step, history["training_loss"], ".-", color=DATA_COLOUR, label="training"),
        *ax.plot(step, validation, ".-", color=MODEL_COLOUR, label="validation"),
    ]
    if np.isfinite(validation).any():
        best = np.nanargmin(validation)
        lines += ax.plot(step[best], validation[best], "ko", fillstyle="none", ms=10, label="kept")
    label_axes(ax, ("step", "loss"))
    ax.legend(frameon=False)
    return lines
