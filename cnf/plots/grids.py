"""Values at a view's grid, drawn as a curve over one coordinate or as an image over two."""

from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from cnf.plots.axes import MODEL_COLOUR, axes_or_new, label_axes
from cnf.plots.view import View

Drawn = Line2D | AxesImage
Beyond = Literal["neither", "min", "max", "both"]

# Below its peak by so many nats, a density has too little mass to decide a colour scale.
_DEPTH, _BULK_DEPTH = 12.0, 5.0


def draw_positive(view: View, values: np.ndarray, quantity: str, ax: Axes | None) -> Drawn:
    """Draw on a scale that starts at zero."""
    peak = _reach(values, 1)
    spike = 3 * _reach(values[values > 1e-6 * peak], 0.99)
    beyond: Beyond = "max" if peak > spike else "neither"
    return _draw(view, values, quantity, ax, "viridis", (0, min(peak, spike)), beyond)


def draw_logarithm(view: View, values: np.ndarray, quantity: str, ax: Axes | None) -> Drawn:
    """Draw on a scale that ends short of the far tails."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (-1, 0)
    return _draw(view, values, quantity, ax, "viridis", (max(low, high - _DEPTH), high), "min")


def draw_signed(
    view: View, values: np.ndarray, log_prob: np.ndarray, quantity: str, ax: Axes | None
) -> Drawn:
    """Draw on a diverging scale, centred on zero and fitted to where the density has its mass."""
    bulk = log_prob > np.fmax.reduce(log_prob) - _BULK_DEPTH
    reach = _reach(values[bulk], 0.98)
    values = np.where(np.isneginf(log_prob), np.nan, values)
    ax = axes_or_new(ax)
    if len(view.shown) == 1:
        ax.axhline(0, color="0.7", linewidth=0.8)
    return _draw(view, values, quantity, ax, "RdBu_r", (-reach, reach), "both")


def curve(view: View, values: np.ndarray, quantity: str, ax: Axes, **style: Any) -> Line2D:
    label_axes(ax, (*view.labels, view.caption(quantity)))
    return ax.plot(view.grid[:, 0], values, **{"color": MODEL_COLOUR, **style})[0]


def _reach(values: np.ndarray, quantile: float) -> float:
    """End the scale short of the largest values, so that one spike does not bleach the rest."""
    sizes = np.abs(values[np.isfinite(values)])
    return float(np.quantile(sizes, quantile) or sizes.max() or 1) if len(sizes) else 1.0


def _draw(
    view: View,
    values: np.ndarray,
    quantity: str,
    ax: Axes | None,
    colours: str,
    scale: tuple[float, float],
    beyond: Beyond,
) -> Drawn:
    ax = axes_or_new(ax)
    if len(view.shown) == 1:
        return curve(view, values, quantity, ax)
    label_axes(ax, view.labels)
    (left, right), (bottom, top) = view.limits
    image = ax.imshow(
        values.reshape(view.size, view.size),
        origin="lower",
        extent=(left, right, bottom, top),
        aspect="auto",
        interpolation="bilinear",
        interpolation_stage="data",
        cmap=colours,
        clim=scale,
    )
    ax.figure.colorbar(image, ax=ax, label=view.caption(quantity), extend=beyond)
    return image
