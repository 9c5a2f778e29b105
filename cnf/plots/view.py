"""Evaluating a flow or a run on a grid over one or two of its coordinates."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypedDict, runtime_checkable

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from torch import Tensor

from cnf.data.ends import Ends, ends_in
from cnf.errors import listing, quoted
from cnf.fields.box import Box
from cnf.flow.model import CNF
from cnf.flow.results import Derivatives
from cnf.plots.axes import Columns, Limits, checked_limits, column_names, limits_in, positions
from solvers.checks import whole_number

Context: TypeAlias = Tensor | Sequence[float] | Mapping[str, Any] | pd.Series | pd.DataFrame | None
Quantity: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""What is drawn, as a function of the shown coordinates: from `(cells, shown)` to `(cells,)`."""

_SAMPLES = 1000
# Second differences, as fractions of the scale: one that a grid does not resolve, and for each
# halving of the cells, one that may be interpolated.
_ROUGH, _SMOOTH = 0.2, (0.01, 0.1)


@runtime_checkable
class Fitted(Protocol):
    """A flow with named columns, such as a `cnf.Run`, which this package cannot import."""

    flow: CNF

    @property
    def columns(self) -> list[str]: ...

    @property
    def context_columns(self) -> list[str]: ...

    def encode(self, table: Any) -> tuple[Tensor, Tensor | None]: ...


class ViewOptions(TypedDict, total=False):
    """The keywords that every plot of a flow takes. `cnf.plots.density` describes them."""

    columns: Columns | None
    names: Sequence[str] | None
    limits: Limits | Sequence[Limits] | None
    at: Sequence[float] | Tensor | None
    context: Context
    resolution: int | None


class View:
    """A grid over the shown coordinates, and the flow's values on it, in float64 on the CPU.

    The default limits cover the samples at all of `times`. The keywords are `ViewOptions`.
    """

    def __init__(
        self,
        source: CNF | Fitted,
        times: Sequence[float | None],
        *,
        columns: Columns | None = None,
        names: Sequence[str] | None = None,
        limits: Limits | Sequence[Limits] | None = None,
        at: Sequence[float] | Tensor | None = None,
        context: Context = None,
        resolution: int | None = None,
    ) -> None:
        self.flow, self._times = flow_of(source), times
        if names is None and not isinstance(source, CNF):
            names = source.columns
        self._like = self.flow.base_samples(0)
        self.dim = math.prod(self.flow.event_shape)
        names = column_names(names, self.dim)
        self.shown = positions(range(min(self.dim, 2)) if columns is None else columns, names)
        if len(self.shown) > 2:
            raise ValueError(f"A plot of a flow shows one or two columns, got {quoted(columns)}.")
        self.labels = [names[index] for index in self.shown]
        self.context = _one_context(source, context, self._like)
        self._limits, self._at = limits, at
        usual = 400 if len(self.shown) == 1 else 80
        self.size = whole_number("resolution", usual if resolution is None else resolution, least=2)
        self._refines = resolution is None

    @cached_property
    def limits(self) -> list[Limits]:
        if self._limits is None:
            return [limits_in(self.flow.space, i, self._all_samples[:, i]) for i in self.shown]
        return checked_limits(self._limits, len(self.shown))

    @property
    def ends(self) -> list[Ends | None]:
        """Each shown coordinate's ends in the flow's space, or `None` for an open one."""
        ends = ends_in(self.flow.space, self.dim)
        return [ends[axis] for axis in self.shown]

    @property
    def grid(self) -> np.ndarray:
        return self.centres(self.size)

    def centres(self, size: int) -> np.ndarray:
        """Return a grid's cell centres, `(cells, shown)`. The first coordinate changes fastest."""
        fractions = (np.arange(size) + 0.5) / size
        mesh = np.meshgrid(*(low + (high - low) * fractions for low, high in self.limits))
        return np.column_stack([axis.ravel() for axis in mesh])

    def refined(self, values: np.ndarray, quantity: Quantity, scale: Limits) -> np.ndarray:
        """Return the grid's values with an axis for each coordinate, by adaptive mesh refinement.

        A ridge that is thinner than a cell would be drawn as a row of beads. So unless a resolution
        was given, cells are halved: `quantity` is evaluated where the values are rough within the
        `scale` that is shown, and interpolated elsewhere.
        """
        values = values.reshape([self.size] * len(self.shown))
        for smooth in _SMOOTH if self._refines else ():
            seen = values.clip(*scale)
            bends = [ndimage.correlate1d(seen, [1, -2, 1], axis) for axis in range(seen.ndim)]
            bend, span = np.abs(bends).max(0), scale[1] - scale[0]
            if not (bend > _ROUGH * span).any():
                break
            values = ndimage.zoom(values, 2, order=1, mode="nearest", grid_mode=True)
            cells = ndimage.binary_dilation(ndimage.zoom(bend > smooth * span, 2, order=0))
            values[cells] = quantity(self.centres(len(values))[cells.ravel()])
        return values

    def caption(self, quantity: str) -> str:
        """Return a quantity's label, which marks a slice so that it is not taken for a marginal."""
        return quantity if len(self.shown) == self.dim else f"{quantity}, on a slice"

    @torch.no_grad()
    def log_prob(self, cells: np.ndarray, t: float | None) -> np.ndarray:
        return _on_host(self.flow.log_prob(self._points(cells), t=t, context=self.context)).numpy()

    @torch.no_grad()
    def score(self, t: float | None) -> np.ndarray:
        """Return the derivatives of log p in the shown coordinates, on the grid."""
        score = self.flow.score(self._points(self.grid), t=t, context=self.context)
        return self._flat(score)[:, self.shown]

    @torch.no_grad()
    def derivatives(self, cells: np.ndarray, t: float | None) -> Derivatives:
        found = self.flow.derivatives(self._points(cells), t=t, context=self.context)
        return Derivatives(*map(_on_host, found))

    def samples(self, t: float | None, n: int = _SAMPLES) -> np.ndarray:
        """Return `(n, dim)`, from the same base points at every call."""
        return self._flat(self.flow.sample(n, t=t, context=self.context, generator=self._seeded()))

    @torch.no_grad()
    def paths(self, start: int | Tensor, times: Sequence[float]) -> np.ndarray:
        """Return the paths of the given base points, or of so many: `(paths, times, shown)`."""
        event = self.flow.event_shape
        if not isinstance(start, Tensor):
            start = self.flow.base_samples(whole_number("start", start), generator=self._seeded())
        if start.shape[1:] != event:
            raise ValueError(f"start must have shape {('paths', *event)}, got {(*start.shape,)}.")
        z = start.to(self._like)[:, None].expand(-1, len(times), *event)
        t = z.new_tensor(times).expand(len(start), -1)
        x = self.flow.from_base(z, t=t, context=self.context)
        return self._flat(x).reshape(len(start), len(times), self.dim)[..., self.shown]

    @cached_property
    def _all_samples(self) -> np.ndarray:
        return np.concatenate([self.samples(t) for t in self._times])

    def _points(self, cells: np.ndarray) -> Tensor:
        through = np.zeros(self.dim)
        if self._at is not None:
            through = _on_host(torch.as_tensor(self._at, dtype=torch.float64)).numpy().ravel()
            if len(through) != self.dim:
                raise ValueError(f"at must be one point of {self.dim} numbers, got {len(through)}.")
        elif len(self.shown) < self.dim:
            through = _median(self._all_samples, self.flow.space)
        points = np.tile(through, (len(cells), 1))
        points[:, self.shown] = cells
        return self._like.new_tensor(points).reshape(-1, *self.flow.event_shape)

    def _seeded(self) -> torch.Generator:
        return torch.Generator(self._like.device).manual_seed(0)

    def _flat(self, points: Tensor) -> np.ndarray:
        return _on_host(points).numpy().reshape(-1, self.dim)


def _median(points: np.ndarray, space: Box | None) -> np.ndarray:
    """Return each coordinate's median, with any circle cut where the points are sparsest."""
    median = np.median(points, axis=0)
    for axis, ends in enumerate(ends_in(space, len(median))):
        if ends is not None:
            median[axis] = np.median(ends.cut_for(points[:, axis]).wrapped(points[:, axis]))
    return median


def _on_host(values: Tensor) -> Tensor:
    return values.detach().cpu().double()


def flow_of(source: CNF | Fitted) -> CNF:
    """Return a flow itself, or a run's flow."""
    if isinstance(source, CNF):
        return source
    if not isinstance(source, Fitted):
        raise TypeError(
            f"Plot a cnf.CNF or a cnf.Run, not a {type(source).__name__}; "
            "cnf.Run.open reads a run folder."
        )
    return source.flow


def _one_context(source: CNF | Fitted, context: Context, like: Tensor) -> Tensor | None:
    """Return the context as the flow takes it, `(features,)`."""
    by_name = isinstance(context, Mapping | pd.Series | pd.DataFrame)
    if not isinstance(source, CNF) and (by_name or context is None):
        context = _encoded(source, context)
    elif by_name:
        raise TypeError("Only a run takes its context by name; give a flow's as a tensor.")
    if context is None:
        return None
    one = torch.atleast_1d(torch.as_tensor(context, dtype=like.dtype, device=like.device))
    if one.numel() != one.shape[-1]:
        raise ValueError(f"A plot is of one context, got {one.shape[:-1].numel()}; choose one.")
    return one.flatten()


def _encoded(run: Fitted, context: Any) -> Tensor | None:
    """Encode a run's context from the values of its context columns."""
    if not run.context_columns:
        if context is not None:
            raise ValueError("The run was trained without context columns; leave context out.")
        return None
    given = {} if context is None else context
    if missing := [name for name in run.context_columns if name not in given]:
        raise ValueError(
            f"The run is conditional on {listing(map(quoted, missing))}; "
            f"pass context={{{quoted(missing[0])}: ...}}, or a row of the table."
        )
    rows = given if isinstance(given, pd.DataFrame) else pd.DataFrame([dict(given)])
    placeholders = dict.fromkeys(run.columns, 0.0)  # `encode` takes whole rows
    return run.encode(pd.DataFrame(dict(rows[run.context_columns]) | placeholders))[1]
