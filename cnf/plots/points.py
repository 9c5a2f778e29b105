"""Sets of points: as a cloud in two coordinates, or as a histogram of one."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.patches import StepPatch

from cnf.plots.axes import Limits

_MOST_POINTS = 5000


def cloud(points: np.ndarray, ax: Axes, colour: str) -> PathCollection:
    """Draw the points, or as many of them as the eye can tell apart, chosen at random."""
    if len(points) > _MOST_POINTS:
        points = np.random.default_rng(0).choice(points, _MOST_POINTS, replace=False)
    size = float(np.clip(9000 / len(points), 3, 16))
    return ax.scatter(points[:, 0], points[:, 1], s=size, color=colour, alpha=0.5, linewidths=0)


def histogram(values: np.ndarray, limits: Limits, ax: Axes, colour: str, label: str) -> StepPatch:
    """Draw values as a density. Those beyond `limits` still count towards its total of one."""
    values = values[~np.isnan(values)]
    bins = int(np.clip(np.sqrt(len(values)), 5, 40))
    counts, edges = np.histogram(values, bins, limits)
    heights = counts / (max(len(values), 1) * np.diff(edges))
    return ax.stairs(heights, edges, color=colour, label=label, linewidth=1.3)
