"""Plots of a flow: its density, score and Laplacians, and its paths through time."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.quiver import Quiver
from torch import Tensor

from cnf.data.ends import Ends
from cnf.flow.model import CNF
from cnf.plots.axes import MODEL_COLOUR, Limits, Panels, axes_or_new, label_axes, panels_or_new
from cnf.plots.view import Fitted, Quantity, View, ViewOptions, flow_of

Drawn = Line2D | AxesImage
Extend = Literal["neither", "min", "max", "both"]

_ARROWS, _TIMES_ON_A_PATH, _PANELS_IN_A_ROW = 21, 33, 4
# Below its peak by so many nats, a density has too little mass to decide a colour scale.
_DEPTH, _BULK_DEPTH = 12.0, 5.0


class _Layer(NamedTuple):
    """A quantity's values on a grid, with its colour scale."""

    values: np.ndarray
    scale: Limits
    extend: Extend
    colours: str = "viridis"


def density(
    flow: CNF | Fitted,
    *,
    log: bool = False,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Drawn:
    """Draw the density p, or its logarithm, over one or two columns.

    Coordinates that are not shown are held fixed, so the picture is a slice. `pairs` shows
    marginals.

    Args:
        flow: A `cnf.CNF`, or a `cnf.Run`, whose column names then label the axes.
        log: Whether to draw log p, down to 12 nats below its peak.
        t: The time, by default the flow's end.
        ax: The axes to draw on, by default those of a new pyplot figure.
        **options: Any of the keywords below.

    Keyword Args:
        columns: The one or two coordinates to show, by name or position; by default the first two.
        names: A name for each coordinate; by default a run's columns, or x1, x2 and so on.
        limits: `(low, high)`, or one such pair for each shown column; by default around the
            samples, or the ends in the flow's space.
        at: The point that a slice passes through; by default the samples' median.
        context: One context. For a run, it may be a dict of its context columns, or a table's row.
        resolution: The number of grid cells along each axis. By default there are 80, or 400
            for a line, which are halved up to twice where they miss a thin feature.

    Returns:
        A line over one column, or an image over two.
    """
    view = View(flow, [t], **options)
    if log:
        return _draw_logarithm(view, t, ax)
    return draw_positive(view, _density_at(view, t), "density p", ax)


def prob_laplacian(
    flow: CNF | Fitted,
    *,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Drawn:
    """Draw the Laplacian of p, which sums over all coordinates, whether shown or not.

    Args:
        flow: A `cnf.CNF`, or a `cnf.Run`, whose column names then label the axes.
        t: The time, by default the flow's end.
        ax: The axes to draw on, by default those of a new pyplot figure.
        **options: As for `density`.

    Returns:
        A line over one column, or an image over two.
    """
    return _draw_signed(View(flow, [t], **options), t, "prob_laplacian", "Laplacian of p", ax)


def log_prob_laplacian(
    flow: CNF | Fitted,
    *,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Drawn:
    """Draw the Laplacian of log p, which sums over all coordinates, whether shown or not.

    Args:
        flow: A `cnf.CNF`, or a `cnf.Run`, whose column names then label the axes.
        t: The time, by default the flow's end.
        ax: The axes to draw on, by default those of a new pyplot figure.
        **options: As for `density`.

    Returns:
        A line over one column, or an image over two.
    """
    view = View(flow, [t], **options)
    return _draw_signed(view, t, "log_prob_laplacian", "Laplacian of log p", ax)


def score(
    flow: CNF | Fitted,
    *,
    t: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> Line2D | Quiver:
    """Draw the score, the gradient of log p.

    Over two columns, arrows of one length point uphill in the picture, whatever the columns'
    units, and their colour is the size of the gradient in those columns.

    Args:
        flow: A `cnf.CNF`, or a `cnf.Run`, whose column names then label the axes.
        t: The time, by default the flow's end.
        ax: The axes to draw on, by default those of a new pyplot figure.
        **options: As for `density`.

    Returns:
        A line over one column, or the arrows over two.
    """
    view = View(flow, [t], **options)
    if len(view.shown) == 1:
        slope = view.score(t)[:, 0]
        return _curve(view, slope, "gradient of log p", axes_or_new(ax))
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


def trajectories(
    flow: CNF | Fitted,
    start: int | Tensor = 100,
    *,
    ax: Axes | None = None,
    **options: Unpack[ViewOptions],
) -> LineCollection:
    """Draw the paths of points from the base to the data, with a dot where each ends.

    One column is drawn against time, and two against each other. A path that crosses a seam leaves
    at one edge and returns at the other.

    Args:
        flow: A `cnf.CNF`, or a `cnf.Run`, whose column names then label the axes.
        start: The base points, `(paths, *event_shape)`, or how many to draw.
        ax: The axes to draw on, by default those of a new pyplot figure.
        **options: As for `density`. `at` and `resolution` have no effect.

    Returns:
        The paths.
    """
    times = np.linspace(0, flow_of(flow).t1, _TIMES_ON_A_PATH)
    view = View(flow, [None], **options)
    paths, labels, ends = view.paths(start, times.tolist()), view.labels, view.ends
    if len(view.shown) == 1:
        paths = np.stack(np.broadcast_arrays(times, paths[..., 0]), axis=-1)
        labels, ends = ["t", *labels], [None, *ends]
    ax = axes_or_new(ax)
    lines = LineCollection(_across_seams(paths, ends), colors="0.4", linewidths=0.7, alpha=0.7)
    ax.add_collection(lines)
    ax.scatter(paths[:, -1, 0], paths[:, -1, 1], s=10, color=MODEL_COLOUR, linewidths=0, zorder=3)
    for key, own in zip(("xlim", "ylim"), ends, strict=True):
        if own is not None:
            ax.set(**{key: own[:2]})
    if options.get("limits") is not None:
        ax.set(**dict(zip(("ylim", "xlim"), view.limits[::-1], strict=False)))
    label_axes(ax, labels)
    return lines


def _across_seams(paths: np.ndarray, ends: Sequence[Ends | None]) -> list[np.ndarray]:
    """Return paths, of which one that crosses a seam goes on once for each turn that it visits."""
    lines = list(paths)
    for axis, own in enumerate(ends):
        if own is not None and own.periodic:
            step, whole, lines = own.length * np.eye(2)[axis], lines, []
            for line in map(np.copy, whole):
                line[:, axis] = np.unwrap(line[:, axis], period=own.length)
                turns = np.unique((line[:, axis] - own.lower) // own.length)
                lines += [line - turn * step for turn in turns]
    return lines


def density_over_time(
    flow: CNF | Fitted,
    times: Sequence[float] | Tensor | None = None,
    *,
    ax: Axes | Panels | None = None,
    **options: Unpack[ViewOptions],
) -> list[Drawn]:
    """Draw the density p at several times.

    Args:
        flow: A `cnf.CNF`, or a `cnf.Run`, whose column names then label the axes.
        times: By default four, from 0 to the flow's end.
        ax: One axes over one column, or one for each time over two. By default a new figure's.
        **options: As for `density`.

    Returns:
        For each time, a line or an image. Each image has its own colour scale.
    """
    chosen = [float(t) for t in (np.linspace(0, flow_of(flow).t1, 4) if times is None else times)]
    if not chosen:
        raise ValueError("times is empty; give at least one.")
    view = View(flow, chosen, **options)
    densities = [_positive(view, _density_at(view, t)) for t in chosen]
    captions = [f"t = {t:.3g}" for t in chosen]
    if len(view.shown) == 1:
        shared = axes_or_new(ax)
        colours = colormaps["viridis"](np.linspace(0, 0.9, len(chosen)))
        lines: list[Drawn] = [
            _curve(view, values, "density p", shared, color=colour, label=caption)
            for (values, *_), colour, caption in zip(densities, colours, captions, strict=True)
        ]
        shared.legend(frameon=False)
        return lines
    images = []
    for panel, layer, caption in zip(_panels(ax, len(chosen)), densities, captions, strict=True):
        images.append(_draw(view, layer, "density p", panel))
        panel.set_title(caption)
    return images


def _panels(ax: Axes | Panels | None, count: int) -> list[Axes]:
    rows = math.ceil(count / _PANELS_IN_A_ROW) if ax is None else 1
    columns = math.ceil(count / rows)
    panels = list(panels_or_new(ax, (rows, columns), size=(3.7 * columns, 3 * rows)).flat)
    for spare in panels[count:]:
        spare.remove()
    return panels[:count]


def draw_positive(view: View, quantity: Quantity, label: str, ax: Axes | None) -> Drawn:
    """Draw a quantity over a view, with a colour scale that starts at zero."""
    return _draw(view, _positive(view, quantity), label, ax)


def _density_at(view: View, t: float | None) -> Quantity:
    return lambda cells: np.exp(view.log_prob(cells, t))


def _positive(view: View, quantity: Quantity) -> _Layer:
    values = quantity(view.grid)
    spike = 3 * _scale_limit(values[values > 1e-6 * _scale_limit(values, 1)], 0.99)
    values = view.refined(values, quantity, (0, min(_scale_limit(values, 1), spike)))
    peak = _scale_limit(values, 1)
    return _Layer(values, (0, min(peak, spike)), "max" if peak > spike else "neither")


def _draw_logarithm(view: View, t: float | None, ax: Axes | None) -> Drawn:
    """Draw log p, with a colour scale that ends short of the far tails."""
    values = view.log_prob(view.grid, t)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (-1, 0)
    scale = max(low, high - _DEPTH), high
    values = view.refined(values, lambda cells: view.log_prob(cells, t), scale)
    return _draw(view, _Layer(values, scale, "min"), "log p", ax)


def _draw_signed(view: View, t: float | None, name: str, label: str, ax: Axes | None) -> Drawn:
    """Draw one of the `Derivatives`, on a scale centred on zero and fitted to where the mass is."""

    def with_log_prob(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = view.derivatives(cells, t)
        log_prob = found.log_prob.numpy()
        return np.where(np.isneginf(log_prob), np.nan, getattr(found, name).numpy()), log_prob

    values, log_prob = with_log_prob(view.grid)
    reach = _scale_limit(values[log_prob > np.fmax.reduce(log_prob) - _BULK_DEPTH], 0.98)
    values = view.refined(values, lambda cells: with_log_prob(cells)[0], (-reach, reach))
    ax = axes_or_new(ax)
    if len(view.shown) == 1:
        ax.axhline(0, color="0.7", linewidth=0.8)
    return _draw(view, _Layer(values, (-reach, reach), "both", "RdBu_r"), label, ax)


def _curve(view: View, values: np.ndarray, quantity: str, ax: Axes, **style: Any) -> Line2D:
    label_axes(ax, (*view.labels, view.caption(quantity)))
    if view.ends[0] is not None:
        ax.set_xlim(view.limits[0])
    return ax.plot(view.centres(len(values))[:, 0], values, **{"color": MODEL_COLOUR, **style})[0]


def _scale_limit(values: np.ndarray, quantile: float) -> float:
    """Return a quantile of the sizes, so that one spike does not bleach a colour scale."""
    sizes = np.abs(values[np.isfinite(values)])
    return float(np.quantile(sizes, quantile) or sizes.max() or 1) if len(sizes) else 1.0


def _draw(view: View, layer: _Layer, quantity: str, ax: Axes | None) -> Drawn:
    """Draw values as a curve over one coordinate, or as an image with a colour bar over two."""
    ax = axes_or_new(ax)
    if len(view.shown) == 1:
        return _curve(view, layer.values, quantity, ax)
    (left, right), (bottom, top) = view.limits
    image = ax.imshow(
        layer.values,
        origin="lower",
        extent=(left, right, bottom, top),
        aspect="auto",
        interpolation="bilinear",
        interpolation_stage="data",
        cmap=layer.colours,
        clim=layer.scale,
    )
    ax.figure.colorbar(image, ax=ax, label=view.caption(quantity), extend=layer.extend)
    label_axes(ax, view.labels)
    return image
