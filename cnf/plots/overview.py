"""Whole figures that set a fitted density beside its data, in any number of dimensions."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from matplotlib.figure import Figure

from cnf.plots.axes import DATA_COLOUR, MODEL_COLOUR, label_axes, view_limits
from cnf.plots.maps import Grid, density_map, signed_map
from cnf.plots.points import cloud, histogram

_MOST_PAIRED_COLUMNS = 6
_DENSITY, _LAPLACIAN = "Density p", "Laplacian of p"


def line(
    data: np.ndarray,
    samples: np.ndarray,
    grid: Grid,
    density: np.ndarray,
    laplacian: np.ndarray,
    names: Sequence[str],
    caption: str = "",
) -> Figure:
    """One dimension: histograms of data and samples, the density, and its second derivative."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True)
    histogram(data[:, 0], grid.limits[0], label="data", ax=panels[0])
    histogram(samples[:, 0], grid.limits[0], colour=MODEL_COLOUR, label="samples", ax=panels[0])
    panels[0].legend(frameon=False)
    panels[0].set_title("Data and samples")
    for ax, values, title in zip(
        panels[1:], (density, laplacian), (_DENSITY, _LAPLACIAN), strict=True
    ):
        ax.axhline(0, color="0.7", linewidth=0.8)
        ax.plot(grid.points[:, 0], values, color=MODEL_COLOUR)
        ax.set_title(f"{title}\n{caption}".strip(), parse_math=False)
    for ax in panels:
        label_axes(ax, names)
    return figure


def plane(
    data: np.ndarray,
    samples: np.ndarray,
    grid: Grid,
    density: np.ndarray,
    laplacian: np.ndarray,
    names: Sequence[str],
    caption: str = "",
) -> Figure:
    """Two dimensions: the data, samples, the density and its Laplacian."""
    figure = Figure(figsize=(10, 8), layout="constrained")
    (first, second), (third, fourth) = figure.subplots(2, 2, sharex=True, sharey=True)
    cloud(data, names, ax=first)
    cloud(samples, names, colour=MODEL_COLOUR, ax=second)
    first.set_title("Data")
    second.set_title("Samples from the flow")
    figure.colorbar(density_map(grid, density, names, ax=third))
    figure.colorbar(signed_map(grid, laplacian, names, ax=fourth), extend="both")
    for ax, title in ((third, _DENSITY), (fourth, _LAPLACIAN)):
        ax.set_title(f"{title}\n{caption}".strip(), parse_math=False)
    first.set(xlim=grid.limits[0], ylim=grid.limits[1])
    return figure


def pairs(data: np.ndarray, samples: np.ndarray, names: Sequence[str]) -> Figure:
    """More dimensions: pairs of columns, the data below the diagonal and samples above it."""
    shown = min(len(names), _MOST_PAIRED_COLUMNS)
    figure = Figure(figsize=(2 + 1.6 * shown, 2 + 1.6 * shown), layout="constrained")
    panels = figure.subplots(shown, shown, squeeze=False)
    limits = [view_limits(values) for values in data.T[:shown]]
    for row, column in product(range(shown), repeat=2):
        ax = panels[row, column]
        if row == column:
            histogram(data[:, row], limits[row], ax=ax)
            histogram(samples[:, row], limits[row], colour=MODEL_COLOUR, ax=ax)
            ax.set_yticks([])
        else:
            points, colour = (data, DATA_COLOUR) if row > column else (samples, MODEL_COLOUR)
            cloud(points[:, [column, row]], colour=colour, ax=ax)
            ax.set_ylim(limits[row])
        ax.set_xlim(limits[column])
        ax.tick_params(labelsize=8)
        label_axes(ax, (names[column], names[row]))
        ax.label_outer()
    part = f": the first {shown} of {len(names)} columns" if shown < len(names) else ""
    figure.suptitle(f"Data (blue) and samples from the flow (orange){part}")
    return figure
