"""A flow's density and its derivatives at one time: curves over one column, maps over two."""

from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.quiver import Quiver

from cnf.flow.model import CNF
from cnf.plots.axes import axes_or_new, label_axes
from cnf.plots.grids import Drawn, curve, draw_logarithm, draw_positive, draw_signed
from cnf.plots.sources import Fitted
from cnf.plots.view import View, ViewOptions

_ARROWS = 21


def density(
    flow: CNF | Fitted,
    *,
    log: bool = False,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Drawn:
    """Draw p, or with `log` its logarithm, for a flow or a run.

    The options are `columns`, `names`, `limits`, `at`, `context` and `resolution`. Coordinates that
    are not shown are held fixed, so that the picture is a slice; `pairs` shows marginals.
    """
    view = View(flow, [t], **options)
    if log:
        return draw_logarithm(view, view.log_prob(t), "log p", ax)
    return draw_positive(view, np.exp(view.log_prob(t)), "density p", ax)


def prob_laplacian(
    flow: CNF | Fitted,
    *,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Drawn:
    """Draw the Laplacian of p, over all coordinates, with the options of `density`."""
    view = View(flow, [t], **options)
    found = view.derivatives(t)
    values = found.prob_laplacian.numpy()
    return draw_signed(view, values, found.log_prob.numpy(), "Laplacian of p", ax)


def log_prob_laplacian(
    flow: CNF | Fitted,
    *,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Drawn:
    """Draw the Laplacian of log p, over all coordinates, with the options of `density`."""
    view = View(flow, [t], **options)
    found = view.derivatives(t)
    values = found.log_prob_laplacian.numpy()
    return draw_signed(view, values, found.log_prob.numpy(), "Laplacian of log p", ax)


def score(
    flow: CNF | Fitted,
    *,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Line2D | Quiver:
    """Draw the gradient of log p, with the options of `density`.

    Over two columns, arrows of one length point uphill in the picture, whatever the columns'
    units, and their colour is the size of the gradient in those columns.
    """
    view = View(flow, [t], **options)
    if len(view.shown) == 1:
        slope = view.score(t)[:, 0]
        return curve(view, slope, "gradient of log p", axes_or_new(ax))
    view.size = options.get("resolution") or _ARROWS
    gradient = view.score(t)
    uphill = gradient * np.ptp(view.limits, axis=1)
    with np.errstate(invalid="ignore"):  # a zero gradient gets no arrow
        uphill /= np.linalg.norm(uphill, axis=1, keepdims=True)
    sizes = np.linalg.norm(gradient, axis=1)
    ax = axes_or_new(ax)
    arrows = ax.quiver(
        *view.grid.T, *uphill.T, sizes, pivot="middle", scale=1.25 * view.size, cmap="copper"
    )
    arrows.set_clim(0, np.nanquantile(sizes, 0.95) or 1)
    ax.figure.colorbar(
        arrows, ax=ax, label=view.caption("size of the gradient of log p"), extend="max"
    )
    label_axes(ax, view.labels)
    ax.set(xlim=view.limits[0], ylim=view.limits[1])
    return arrows
