"""Whole figures of an equation's solution, at one time or at several."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cnf.plots.axes import MODEL_COLOUR, label_axes
from cnf.plots.maps import Grid, density_map
from cnf.plots.points import cloud


def on_grid(
    grid: Grid, values: list[np.ndarray], captions: list[str], names: Sequence[str], title: str
) -> Figure:
    """Functions given at `grid.points`: as curves in one dimension, and as maps in two."""
    if len(grid.limits) == 2:
        figure, panels = _panels(captions, title)
        for ax, each in zip(panels, values, strict=True):
            figure.colorbar(density_map(grid, each, names, ax=ax))
        return figure
    figure, (ax,) = _panels([""], title)
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(values)))
    for each, caption, colour in zip(values, captions, colours, strict=True):
        ax.plot(grid.points[:, 0], each, color=colour, label=caption)
    label_axes(ax, names)
    if len(values) > 1:
        ax.legend(frameon=False)
    return figure


def clouds(
    grid: Grid, samples: list[np.ndarray], captions: list[str], names: Sequence[str]
) -> Figure:
    """Sets of samples, in their first two coordinates."""
    figure, panels = _panels(captions, f"Samples: the first 2 of {len(names)} coordinates")
    for ax, each in zip(panels, samples, strict=True):
        cloud(each, names, colour=MODEL_COLOUR, ax=ax)
        ax.set(xlim=grid.limits[0], ylim=grid.limits[1])
    return figure


def _panels(captions: list[str], title: str) -> tuple[Figure, list[Axes]]:
    columns = min(len(captions), 3)
    rows = math.ceil(len(captions) / columns)
    figure = Figure(figsize=(2.5 + 3.5 * columns, 1.5 + 2.8 * rows), layout="constrained")
    figure.suptitle(title)
    return figure, [
        figure.add_subplot(rows, columns, index, title=caption)
        for index, caption in enumerate(captions, 1)
    ]
