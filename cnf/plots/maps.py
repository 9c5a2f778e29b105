"""Functions of one or two coordinates, drawn over a grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from cnf.plots.axes import axes_or_new, label_axes, view_limits


@dataclass(frozen=True)
class Grid:
    """The centres of `size` equal cells along each axis."""

    limits: tuple[tuple[float, float], ...]
    size: int

    @classmethod
    def around(cls, data: np.ndarray) -> Self:
        return cls(tuple(map(view_limits, data.T)), 400 if data.shape[1] == 1 else 96)

    @property
    def points(self) -> np.ndarray:
        """Return (size ** dim, dim), with the first coordinate changing fastest."""
        centres = (np.arange(self.size) + 0.5) / self.size
        mesh = np.meshgrid(*(low + (high - low) * centres for low, high in self.limits))
        return np.column_stack([axis.ravel() for axis in mesh])


def density_map(
    grid: Grid, values: np.ndarray, labels: Sequence[str] = (), *, ax: Axes | None = None
) -> AxesImage:
    """Draw a density given at `grid.points`, on a scale that starts at zero."""
    return _image(grid, values, labels, ax, cmap="viridis", vmin=0, vmax=_reach(values, 0.999))


def signed_map(
    grid: Grid, values: np.ndarray, labels: Sequence[str] = (), *, ax: Axes | None = None
) -> AxesImage:
    """Draw a signed quantity, such as a Laplacian, on a diverging scale centred on zero."""
    reach = _reach(values, 0.99)
    return _image(grid, values, labels, ax, cmap="RdBu_r", vmin=-reach, vmax=reach)


def _reach(values: np.ndarray, quantile: float) -> float:
    """End the scale short of the largest values, so that one spike does not bleach the rest."""
    sizes = np.abs(values[np.isfinite(values)])
    return float(np.quantile(sizes, quantile) or sizes.max() or 1) if len(sizes) else 1.0


def _image(
    grid: Grid, values: np.ndarray, labels: Sequence[str], ax: Axes | None, **colours: Any
) -> AxesImage:
    ax = axes_or_new(ax)
    label_axes(ax, labels)
    (left, right), (bottom, top) = grid.limits
    return ax.imshow(
        values.reshape(grid.size, grid.size),
        origin="lower",
        extent=(left, right, bottom, top),
        aspect="auto",
        interpolation="bicubic",
        interpolation_stage="data",
        **colours,
    )
