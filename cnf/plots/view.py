"""A flow as a plot sees it: through one or two coordinates, over a grid."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from cnf.checks import whole_number
from cnf.errors import quoted
from cnf.flow.model import CNF
from cnf.flow.results import Derivatives
from cnf.plots.axes import Limits, view_limits
from cnf.plots.columns import Columns, column_names, positions
from cnf.plots.sources import Context, Fitted, flow_of, one_context

_SAMPLES = 1000


class ViewOptions(TypedDict, total=False):
    """The keywords that every plot of a flow takes."""

    columns: Columns | None
    """The one or two coordinates to show, by name or position: by default the first two."""
    names: Sequence[str] | None
    """A name for each coordinate: by default a run's columns, or x1, x2 and so on."""
    limits: Limits | Sequence[Limits] | None
    """(low, high), or one such pair for each shown coordinate: by default around the samples."""
    at: Sequence[float] | Tensor | None
    """The point that a slice passes through: by default the samples' median."""
    context: Context
    """One context; for a run, it may be the values of its context columns by name, or a row."""
    resolution: int | None
    """Grid cells along each axis."""


class View:
    """Evaluates without gradients, by the flow's own solver, and gives float64 on the CPU."""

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
        self._like = self.flow._draw(0, None, None)
        self.dim = math.prod(self.flow.event_shape)
        names = column_names(names, self.dim)
        self.shown = positions(range(min(self.dim, 2)) if columns is None else columns, names)
        if len(self.shown) > 2:
            raise ValueError(f"A plot of a flow shows one or two columns, got {quoted(columns)}.")
        self.labels = [names[index] for index in self.shown]
        self.context = one_context(source, context, self._like)
        self._limits, self._at = limits, at
        usual = 400 if len(self.shown) == 1 else 80
        self.size = whole_number("resolution", usual if resolution is None else resolution, least=2)

    @cached_property
    def limits(self) -> list[Limits]:
        if self._limits is None:
            return [view_limits(values) for values in self._cloud[:, self.shown].T]
        given = np.array(self._limits, dtype=float)
        fits = given.shape in ((2,), (len(self.shown), 2)) and np.isfinite(given).all()
        if not fits or not (given[..., 0] < given[..., 1]).all():
            raise ValueError(
                "limits must be (low, high), or one such pair for each shown column, "
                f"got {quoted(self._limits)}."
            )
        return [(low, high) for low, high in np.broadcast_to(given, (len(self.shown), 2)).tolist()]

    @cached_property
    def grid(self) -> np.ndarray:
        """The cells' centres, `(cells, shown)`, with the first coordinate changing fastest."""
        centres = (np.arange(self.size) + 0.5) / self.size
        mesh = np.meshgrid(*(low + (high - low) * centres for low, high in self.limits))
        return np.column_stack([axis.ravel() for axis in mesh])

    def caption(self, quantity: str) -> str:
        """Say so when the picture is a slice, which is easily taken for a marginal."""
        return quantity if len(self.shown) == self.dim else f"{quantity}, on a slice"

    @torch.no_grad()
    def log_prob(self, t: float | None) -> np.ndarray:
        return _on_host(self.flow.log_prob(self._points, t=t, context=self.context)).numpy()

    @torch.no_grad()
    def score(self, t: float | None) -> np.ndarray:
        """Return the derivatives of log p in the shown coordinates."""
        return self._flat(self.flow.score(self._points, t=t, context=self.context))[:, self.shown]

    @torch.no_grad()
    def derivatives(self, t: float | None) -> Derivatives:
        found = self.flow.derivatives(self._points, t=t, context=self.context)
        return Derivatives(*map(_on_host, found))

    def samples(self, t: float | None, n: int = _SAMPLES) -> np.ndarray:
        """Return `(n, dim)`, from the same base points at every call."""
        return self._flat(self.flow.sample(n, t=t, context=self.context, generator=self._seeded()))

    @torch.no_grad()
    def paths(self, start: int | Tensor, times: Sequence[float]) -> np.ndarray:
        """Follow given base points, or so many drawn ones: `(paths, times, shown)`."""
        event = self.flow.event_shape
        if not isinstance(start, Tensor):
            start = self.flow._draw(whole_number("start", start), None, self._seeded())
        if start.shape[1:] != event:
            raise ValueError(f"start must have shape {('paths', *event)}, got {(*start.shape,)}.")
        z = start.to(self._like)[:, None].expand(-1, len(times), *event)
        t = z.new_tensor(times).expand(len(start), -1)
        x = self.flow.from_base(z, t=t, context=self.context)
        return self._flat(x).reshape(len(start), len(times), self.dim)[..., self.shown]

    @cached_property
    def _cloud(self) -> np.ndarray:
        return np.concatenate([self.samples(t) for t in self._times])

    @cached_property
    def _points(self) -> Tensor:
        through = np.zeros(self.dim)
        if self._at is not None:
            through = _on_host(torch.as_tensor(self._at, dtype=torch.float64)).numpy().ravel()
            if len(through) != self.dim:
                raise ValueError(f"at must be one point of {self.dim} numbers, got {len(through)}.")
        elif len(self.shown) < self.dim:
            through = np.median(self._cloud, axis=0)
        points = np.tile(through, (len(self.grid), 1))
        points[:, self.shown] = self.grid
        return self._like.new_tensor(points).reshape(-1, *self.flow.event_shape)

    def _seeded(self) -> torch.Generator:
        return torch.Generator(self._like.device).manual_seed(0)

    def _flat(self, points: Tensor) -> np.ndarray:
        return _on_host(points).numpy().reshape(-1, self.dim)


def _on_host(values: Tensor) -> Tensor:
    return values.detach().cpu().double()
