"""The course of a training."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from cnf.plots.axes import DATA_COLOUR, MODEL_COLOUR, axes_or_new, label_axes

# Positive losses that fall by more than this factor, as an equation's do, need a logarithmic axis.
_WIDEST_LINEAR_RANGE = 30


def training_curves(run: Any, *, by: str = "step", ax: Axes | None = None) -> list[Line2D]:
    """Draw the training and validation losses against `by`, which may also be "seconds".

    `run` is a `cnf.Run`, whose kept weights get a ring, or a data frame like its `history`.
    """
    history = getattr(run, "history", run)
    if not isinstance(history, pd.DataFrame):
        raise TypeError(f"Plot a cnf.Run or a data frame, not a {type(run).__name__}.")
    needed = [by, "training_loss", "validation_loss"]
    if missing := [name for name in needed if name not in history]:
        raise ValueError(f"The history has no column {missing[0]!r}; it needs {needed}.")
    x, training, validation = history[needed].to_numpy(float).T
    ax = axes_or_new(ax)
    lines = [
        *ax.plot(x, training, ".-", color=DATA_COLOUR, label="training"),
        *ax.plot(x, validation, ".-", color=MODEL_COLOUR, label="validation"),
    ]
    if (best_step := getattr(run, "metrics", {}).get("best_step")) is not None:
        kept = history["step"].to_numpy() == best_step
        lines += ax.plot(x[kept], validation[kept], "ko", fillstyle="none", ms=10, label="kept")
    losses = np.concatenate([training, validation])
    losses = losses[np.isfinite(losses)]
    if len(losses) and 0 < _WIDEST_LINEAR_RANGE * losses.min() < losses.max():
        ax.set_yscale("log")
    label_axes(ax, (by, "loss"))
    ax.legend(frameon=False)
    return lines
