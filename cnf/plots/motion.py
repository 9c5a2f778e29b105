"""A flow through time: the paths of its samples, and the densities on the way."""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from torch import Tensor

from cnf.flow.model import CNF
from cnf.plots.axes import MODEL_COLOUR, Panels, axes_or_new, label_axes, panels_or_new
from cnf.plots.grids import Drawn, curve, draw_positive
from cnf.plots.sources import Fitted, flow_of
from cnf.plots.view import View, ViewOptions

_TIMES_ON_A_PATH, _PANELS_IN_A_ROW = 33, 4


def trajectories(
    flow: CNF | Fitted,
    start: int | Tensor = 100,
    *,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> LineCollection:
    """Draw paths from the base to the data, with a dot where each ends.

    `start` is base points, or how many to draw. One column is drawn against time, and two against
    each other. Of the options of `density`, `at` and `resolution` have no effect.
    """
    times = np.linspace(0, flow_of(flow).t1, _TIMES_ON_A_PATH)
    view = View(flow, [None], **options)
    paths, labels = view.paths(start, times.tolist()), view.labels
    if len(view.shown) == 1:
        paths = np.stack(np.broadcast_arrays(times, paths[..., 0]), axis=-1)
        labels = ["t", *labels]
    ax = axes_or_new(ax)
    lines = LineCollection(list(paths), colors="0.4", linewidths=0.7, alpha=0.7)
    ax.add_collection(lines)
    ax.scatter(paths[:, -1, 0], paths[:, -1, 1], s=10, color=MODEL_COLOUR, linewidths=0, zorder=3)
    if options.get("limits") is not None:
        ax.set(**dict(zip(("ylim", "xlim"), view.limits[::-1], strict=False)))
    label_axes(ax, labels)
    return lines


def density_over_time(
    flow: CNF | Fitted,
    times: Sequence[float] | Tensor | None = None,
    *,
    ax: Axes | Panels | None = None,
    **options: Unpack[ViewOptions],
) -> list[Drawn]:
    """Draw p at each time, by default four from 0 to the flow's end, with `density`'s options.

    Over one column the curves share one axes. Over two, `ax` is one axes for each time, and each
    map has its own colour scale.
    """
    chosen = [float(t) for t in (np.linspace(0, flow_of(flow).t1, 4) if times is None else times)]
    if not chosen:
        raise ValueError("times is empty; give at least one.")
    view = View(flow, chosen, **options)
    densities = [np.exp(view.log_prob(t)) for t in chosen]
    captions = [f"t = {t:.3g}" for t in chosen]
    if len(view.shown) == 1:
        shared = panels_or_new(ax, (1, 1), size=(5, 4))[0, 0]
        colours = colormaps["viridis"](np.linspace(0, 0.9, len(chosen)))
        lines: list[Drawn] = [
            curve(view, values, "density p", shared, color=colour, label=caption)
            for values, colour, caption in zip(densities, colours, captions, strict=True)
        ]
        shared.legend(frameon=False)
        return lines
    images = []
    for panel, values, caption in zip(_panels(ax, len(chosen)), densities, captions, strict=True):
        images.append(draw_positive(view, values, "density p", panel))
        panel.set_title(caption)
    return images


def _panels(ax: Axes | Panels | None, count: int) -> list[Axes]:
    rows = math.ceil(count / _PANELS_IN_A_ROW) if ax is None else 1
    columns = math.ceil(count / rows)
    panels = list(panels_or_new(ax, (rows, columns), size=(3.7 * columns, 3 * rows)).flat)
    for spare in panels[count:]:
        spare.remove()
    return panels[:count]
