"""Plots of samples of particles: where one is found, and how far apart two are."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import StepPatch
from torch import Tensor

from cnf.fields.links import Links
from cnf.flow.model import CNF
from cnf.plots.axes import MODEL_COLOUR, axes_or_new, label_axes, new_figure, view_limits
from cnf.plots.view import View

_POSITIONS = 100_000  # of single particles in a run's figure
_MOST_CURVES = 6


def one_body_density(x: Any, *, ax: Axes | None = None) -> StepPatch | AxesImage:
    """Draw the number of particles in a unit of length or area. Further axes are summed over.

    Args:
        x: Samples `(samples, particles, dim)`, as an array or a tensor.
        ax: The axes to draw on, by default those of a new pyplot figure.

    Returns:
        The outline of a histogram on a line, or else an image.
    """
    x, ax = _checked(x), axes_or_new(ax)
    points = x.reshape(-1, x.shape[2])[:, :2]
    limits = [view_limits(column) for column in points.T]
    bins = _bins(len(points), len(limits))
    counts, edges = np.histogramdd(points, bins, limits)
    density = counts / (len(x) * math.prod(edge[1] - edge[0] for edge in edges))
    if len(limits) == 1:
        label_axes(ax, ["x", "particles in a unit of length"])
        return ax.stairs(density, edges[0], color=MODEL_COLOUR)
    image = ax.imshow(density.T, origin="lower", extent=(*limits[0], *limits[1]), vmin=0)
    ax.figure.colorbar(image, ax=ax, label="particles in a unit of area")
    label_axes(ax, ["x", "y"])
    return image


def pair_distances(x: Any, *, species: Any = None, ax: Axes | None = None) -> list[StepPatch]:
    """Draw the density of the distance between two particles, for each pair of species.

    Args:
        x: Samples `(samples, particles, dim)`, as an array or a tensor.
        species: A label for each particle, such as its spin. With over three kinds of them, pairs
            are only told apart as alike and unlike.
        ax: The axes to draw on, by default those of a new pyplot figure.

    Returns:
        The outline of each histogram.
    """
    x = _checked(x)
    links = Links.of(x.shape[1], x.shape[2], species, None)
    if links.particles < 2:
        raise ValueError("x must hold two particles or more for there to be pairs.")
    labels = species.tolist() if hasattr(species, "tolist") else species
    names = [*map(str, dict.fromkeys(labels or [0]))]
    few, curves = math.comb(len(names) + 1, 2) <= _MOST_CURVES, defaultdict(list)
    for link in filter(lambda link: links.moved_by(link) == 2, links.all):
        pooled = "alike" if links.are_alike(link) else "unlike"
        label = " and ".join(names[kind] for kind in link.kind) if few else pooled
        curves[label].append(np.linalg.norm(x[:, link.particle] - x[:, link.partner], axis=1))
    ax, distances = axes_or_new(ax), {key: np.concatenate(each) for key, each in curves.items()}
    farthest = max(view_limits(each)[1] for each in distances.values())
    outlines = []
    for label, each in distances.items():
        counts, edges = np.histogram(each, _bins(len(each), 1), (0, farthest))
        outlines.append(ax.stairs(counts / (len(each) * edges[1]), edges, label=label))
    label_axes(ax, ["distance", "density"])
    if len(outlines) > 1:
        # Older matplotlib drops a label that it is given with a leading underscore.
        legend = ax.legend(outlines, ["-"] * len(outlines), frameon=False)
        for text, label in zip(legend.get_texts(), distances, strict=True):
            text.set(text=label, parse_math=False, usetex=False)
    return outlines


def overview(flow: CNF, species: Sequence[Hashable]) -> Figure:
    """Return the figure that a run of particles saves."""
    count, dim = flow.event_shape
    x = View(flow, [None]).samples(None, _POSITIONS // max(count, 4)).reshape(-1, count, dim)
    figure = new_figure(11 if count > 1 else 5.5, 4.3)
    left, *others = figure.subplots(1, 1 + (count > 1), squeeze=False)[0]
    one_body_density(x, ax=left)
    left.set_title("One-body density" + ", summed over the other axes" * (dim > 2))
    for right in others:
        pair_distances(x, species=species, ax=right)
        right.set_title("Distances of pairs")
    return figure


def _checked(x: Any) -> np.ndarray:
    x = np.asarray(x.detach().to("cpu", torch.float64) if isinstance(x, Tensor) else x, dtype=float)
    if x.ndim != 3 or not x.size:
        raise ValueError(f"x must have the shape (samples, particles, dim), got {x.shape}.")
    return x


def _bins(n: int, dim: int) -> int:
    """Return a side's bins, which balance a histogram's blur against its noise."""
    return min(math.ceil(2.5 * n ** (1 / (2 + dim))), 120)
