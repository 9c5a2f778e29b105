"""A `ColumnTransform`'s series by one launch, where torch would take a hundred or more."""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.calculus.directions import as_jet, axes
from cnf.calculus.jet import Frame, Jet
from cnf.flow.backends.gpu_kernel import launch
from cnf.flow.backends.gpu_kernel.plan import padded
from cnf.flow.backends.gpu_kernel.trial import POINTS, difference_of
from cnf.flow.data_space import DataSpace
from cnf.flow.transforms import ColumnSeries, ColumnTransform

_BLOCK = 512


class ColumnPlan(NamedTuple):
    """The constants of the kernel."""

    dim: int
    width: int
    tile: int
    warped: bool
    mixed: bool
    warps: int = 4


def column_plan(transform: ColumnTransform) -> ColumnPlan:
    dim = len(transform.shift)
    width, mixed = padded(dim), transform.mixing is not None
    return ColumnPlan(dim, width, max(_BLOCK // width, 1), transform.warped, mixed)


def series_of(transform: ColumnTransform, x: Tensor) -> ColumnSeries:
    """Return the series at points `(batch, dim)`."""
    plan = column_plan(transform)
    names = "lower", "upper", "shift", "scale", "knee", "width", "mixing"
    settings = tuple(
        x if (own := getattr(transform, name, None)) is None else own.contiguous() for name in names
    )
    terms, outside = x.new_empty(6, *x.shape), x.new_empty(len(x), dtype=torch.bool)
    arguments = x.contiguous(), terms, outside, settings, len(x)
    launch.launch("columns", -(-len(x) // plan.tile), arguments, plan)
    return ColumnSeries(terms[:3], terms[3:], outside)


def column_fault(transform: ColumnTransform) -> str | None:
    """Say how the kernel differs from the eager code on a tame transform like this, if it does."""
    dim, like = len(transform.shift), transform.shift
    tame = deepcopy(transform).cpu().double()
    with torch.device("cpu"), torch.no_grad():
        generator, kind = torch.Generator().manual_seed(0), torch.arange(dim) % 4
        for buffer in tame.buffers():
            if buffer.ndim == 1:
                buffer.uniform_(0.5, 1.5, generator=generator)
        tame.lower.fill_(-1).masked_fill_(kind < 2, -torch.inf)
        tame.upper.fill_(2).masked_fill_(kind % 2 == 0, torch.inf)
        tame.bounded = True
        x = torch.rand(POINTS, dim, generator=generator).to(like.dtype).double()
    fused = DataSpace(deepcopy(tame).to(like), (dim,), series_of)
    return difference_of(_jets(fused, x.to(like)), _jets(DataSpace(tame, (dim,)), x))


def _jets(space: DataSpace, x: Tensor) -> list[Tensor]:
    frame = Frame("each")
    jets = [as_jet(u, frame, x.shape[1]) for u in space.to_flow(Jet(x, axes(x), None, frame))[:2]]
    return [part for jet in jets for part in (jet.value, *jet.rows())]
