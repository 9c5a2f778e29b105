"""The figures that a run saves: a fit beside its data, or an equation's solution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from cnf.flow.model import CNF
from cnf.plots.axes import DATA_COLOUR, MODEL_COLOUR, label_axes, limits_in, new_figure, wrap
from cnf.plots.flows import density, draw_positive, prob_laplacian
from cnf.plots.tables import MOST_PAIRED_COLUMNS, histogram, pairs, scatter
from cnf.plots.view import View, ViewOptions

Shown = Sequence[int] | None
"""The positions of the columns that a figure is to show, or None for the first few."""

_MANY_BLOCKS = 16
_IMAGES_A_SIDE = 8
IMAGES = _IMAGES_A_SIDE**2
_PAIRED_AT_A_CONTEXT = 3
_LEGEND = "Data (blue) and samples from the flow (orange)"
_MAPS = {"Density p": density, "Laplacian of p": prob_laplacian}


class Condition(NamedTuple):
    """A context and a time at which to show a flow, with the rows of data that are near them."""

    caption: str
    rows: np.ndarray
    context: Tensor | None
    t: float | None


def fit(
    flow: CNF, data: np.ndarray, samples: np.ndarray, names: Sequence[str], shown: Shown = None
) -> Figure:
    """Return a figure of data and samples, and up to two dimensions also of p and its Laplacian."""
    shown, part = _shown(shown, names, MOST_PAIRED_COLUMNS)
    if not len(shown) == len(names) <= 2:
        side = max(2 + 1.6 * len(shown), 6)
        figure = new_figure(side, side)
        figure.suptitle(_LEGEND + part)
        panels = figure.subplots(len(shown), len(shown))
        pairs(data, samples, columns=shown, names=names, space=flow.space, ax=panels)
        return figure
    limits = [limits_in(flow.space, axis, data[:, axis]) for axis in shown]
    if len(names) == 1:
        figure = new_figure(12, 3.8)
        first, *maps = figure.subplots(1, 3, sharex=True)
        pairs(data, samples, names=names, space=flow.space, ax=first)
        first.set_title("Data and samples")
    else:
        figure = new_figure(10, 8)
        clouds, maps = figure.subplots(2, 2, sharex=True, sharey=True)
        styles = ((data, DATA_COLOUR, "Data"), (samples, MODEL_COLOUR, "Samples from the flow"))
        for ax, (points, colour, title) in zip(clouds, styles, strict=True):
            scatter(points[:, shown], ax, colour)
            label_axes(ax, [names[axis] for axis in shown])
            ax.set(title=title, xlim=limits[0], ylim=limits[1])
    for ax, (title, draw) in zip(maps, _MAPS.items(), strict=True):
        draw(flow, ax=ax, columns=shown, names=names, limits=limits)
        ax.set_title(title)
    return figure


def conditional_fit(
    flow: CNF,
    data: np.ndarray,
    samples: np.ndarray,
    conditions: Sequence[Condition],
    names: Sequence[str],
    shown: Shown = None,
) -> Figure:
    """Return what `fit` shows for each of a few conditions, side by side and on the same axes.

    Each of the `samples` is drawn at the context and the time of its row of `data`.
    """
    shown, part = _shown(shown, names, _PAIRED_AT_A_CONTEXT)
    count, mapped = len(shown), len(shown) == len(names) <= 2
    width = 4.2 if mapped else max(1 + 1.35 * count, 4.2)
    figure = new_figure(max(width * len(conditions), 7), 9.5 if mapped else width + 1)
    figure.suptitle(f"{_LEGEND}, in the rows nearest to each condition{part}")
    near = np.concatenate([condition.rows for condition in conditions])
    limits = [limits_in(flow.space, axis, data[near, axis]) for axis in shown]
    parts = figure.subfigures(1, len(conditions), squeeze=False)[0]
    for own, (caption, rows, context, t) in zip(parts, conditions, strict=True):
        wrap(own.suptitle(caption, parse_math=False, usetex=False), 0.85 * own.bbox.width)
        if mapped:
            panels, *maps = own.subplots(3, 1)
            options = ViewOptions(columns=shown, names=names, limits=limits, context=context)
            for ax, draw in zip(maps, _MAPS.values(), strict=True):
                draw(flow, t=t, ax=ax, **options)
        else:
            panels = own.subplots(count, count)
        if mapped and count == 2:
            scatter(data[rows][:, shown], panels, DATA_COLOUR)
            scatter(samples[rows][:, shown], panels, MODEL_COLOUR)
            label_axes(panels, [names[axis] for axis in shown])
            panels.set(xlim=limits[0], ylim=limits[1])
        else:
            both = data[rows], samples[rows]
            pairs(*both, columns=shown, names=names, space=flow.space, limits=limits, ax=panels)
            own.axes[0].legend().remove()  # The title has the key.
    return figure


def _shown(shown: Shown, names: Sequence[str], most: int) -> tuple[list[int], str]:
    """Return the columns to show, and the end of a title, which says if some are left out."""
    chosen = list(range(min(len(names), most)) if shown is None else shown)
    part = f":\n{'the first ' * (shown is None)}{len(chosen)} of {len(names)} columns"
    return chosen, part if len(chosen) < len(names) else ""


def images(data: np.ndarray, samples: np.ndarray) -> Figure:
    """Return a grid of images beside one of samples, on the data's scale of brightness."""
    figure = new_figure(10, 5.3)
    low, high = np.quantile(data, [0.005, 0.995])
    titles = ("Data", "Samples from the flow")
    for ax, shown, title in zip(figure.subplots(1, 2), (data, samples), titles, strict=True):
        tiles = _as_pictures(((shown[:IMAGES] - low) / (high - low)).clip(0, 1))
        spare = -len(tiles) % _IMAGES_A_SIDE
        tiles = np.pad(tiles, [(0, spare), (0, 1), (0, 1), (0, 0)], constant_values=1)
        rows = tiles.reshape(-1, _IMAGES_A_SIDE, *tiles.shape[1:])
        ax.imshow(np.vstack([np.hstack(row) for row in rows])[:-1, :-1], interpolation="nearest")
        ax.set_title(title)
        ax.set_axis_off()
    return figure


def _as_pictures(images: np.ndarray) -> np.ndarray:
    """Return `(images, height, width, 3)`. Channels that are no colours go side by side."""
    if images.ndim == 3:
        images = images[:, None]
    if images.shape[3] < images.shape[1]:  # channels last
        images = np.moveaxis(images, 3, 1)
    if images.shape[1] != 3:
        images = np.concatenate(images.swapaxes(0, 1), 2)[:, None].repeat(3, 1)
    return np.moveaxis(images, 1, 3)


def evolution(
    flow: CNF,
    times: Sequence[float],
    names: Sequence[str],
    particles: np.ndarray | None = None,
    shown: Shown = None,
) -> Figure:
    """Return a figure of p at one time or at six; of samples, if not all coordinates are shown.

    Any simulated `particles`, `(times, particles, coordinates)`, are drawn over it. Panels share
    their limits unless the density would fill little of one.
    """
    shown, part = _shown(shown, names, 2)
    rows, columns = (1, 1) if len(times) == 1 else (2, 3)
    figure = new_figure(2.5 + 3.5 * columns, 1.5 + 2.8 * rows)
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    view = View(flow, times, columns=shown, names=names)
    samples = [view.samples(t, 2000 if part else 500)[:, shown] for t in times]
    if particles is not None:  # Older runs kept only the first two coordinates.
        particles = particles[..., shown] if max(shown) < particles.shape[-1] else None
    clouds = samples if particles is None else np.concatenate([samples, particles], 1)
    own = np.array(
        [[limits_in(flow.space, *each) for each in zip(shown, c.T, strict=True)] for c in clouds]
    )
    shared = np.stack([own[..., 0].min(0), own[..., 1].max(0)], -1)
    fills = (np.ptp(own, axis=-1) > np.ptp(shared, axis=-1) / 4).all(0)
    limits = np.where(fills[:, None], shared, own)
    coarser = 48 if len(names) == 2 and len(flow.blocks) > _MANY_BLOCKS else None
    options = ViewOptions(columns=shown, names=names, resolution=coarser)
    for index, (ax, t) in enumerate(zip(panels, times, strict=True)):
        if part:
            _draw_points(samples[index], limits[index], ax, MODEL_COLOUR)
            label_axes(ax, view.labels)
        else:
            density(flow, t=t, ax=ax, **options | {"limits": limits[index]})
        if particles is not None and not part and len(shown) == 2:
            few = particles[index, :300]  # which leave the density visible
            ax.scatter(few[:, 0], few[:, 1], s=2, color="white", alpha=0.8, linewidths=0)
        elif particles is not None:
            _draw_points(particles[index], limits[index], ax, DATA_COLOUR)
        ax.set(**dict(zip(("xlim", "ylim"), limits[index], strict=False)))
        ax.set_title(f"t = {t:.3g}" if len(times) > 1 else "")
    if part:
        beside = "" if particles is None else " (orange) and simulated particles (blue)"
        figure.suptitle(f"Samples{beside}{part}")
    elif particles is not None:
        colour = "blue" if len(names) == 1 else "white"
        figure.suptitle(f"The flow's density, and simulated particles ({colour})")
    return figure


def _draw_points(points: np.ndarray, limits: np.ndarray, ax: Axes, colour: str) -> None:
    if points.shape[1] == 1:
        histogram(points[:, 0], tuple(limits[0]), ax, colour, "")
    else:
        scatter(points[:2000], ax, colour)


def wave_function(flow: CNF, names: Sequence[str]) -> Figure:
    """Return a figure of the square root of p; beyond two dimensions, on a slice."""
    view, label, peak = View(flow, [None], names=names), "wave function", 0.0
    if len(names) > 2:
        # A slice of a wave function in many dimensions can be too small for floating point.
        label = "wave function over its peak"
        peak = np.nanmax(view.log_prob(view.centres(21), None))
    figure = new_figure(6, 4.3)
    ax = figure.subplots()
    draw_positive(view, lambda cells: np.exp((view.log_prob(cells, None) - peak) / 2), label, ax)
    return figure
