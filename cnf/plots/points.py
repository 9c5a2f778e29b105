"""Sets of points: as a cloud in two coordinates, or as a histogram of one."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.patches import StepPatch

from cnf.plots.axes import DATA_COLOUR, axes_or_new, label_axes, view_limits


def cloud(
    points: np.ndarray,
    labels: Sequence[str] = (),
    *,
    colour: str = DATA_COLOUR,
    ax: Axes | None = None,
) -> PathCollection:
    ax = axes_or_new(ax)
    label_axes(ax, labels)
    size = float(np.clip(9000 / len(points), 3, 16))
    return ax.scatter(points[:, 0], points[:, 1], s=size, color=colour, alpha=0.5, linewidths=0)


def histogram(
    values: np.ndarray,
    limits: tuple[float, float] | None = None,
    *,
    colour: str = DATA_COLOUR,
    label: str | None = None,
    ax: Axes | None = None,
) -> StepPatch:
    """Draw values as a density. Those beyond `limits` still count towards its total of one."""
    bins = int(np.clip(np.sqrt(len(values)), 5, 40))
    counts, edges = np.histogram(values, bins, limits or view_limits(values))
    heights = counts / (len(values) * np.diff(edges))
    return axes_or_new(ax).stairs(heights, edges, color=colour, label=label, linewidth=1.3)
