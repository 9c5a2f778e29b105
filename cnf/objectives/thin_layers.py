"""The thin layers that a flow leaves in a box where it has squeezed a gap shut.

They hold little mass, but the derivatives of log p in them are noise, of which one sample would
swamp an error bound. So the bound is taken outside them, and what they may hide is measured apart.
"""

import math

import torch
from torch import Tensor

from cnf.fields.box import Bounds
from cnf.flow.model import CNF
from cnf.objectives.equilibrium import cells_of

_WINDOWS, _CELLS, _DRAWS = 4, 32, 3


def without_layers(increments: Tensor, masses: Tensor, most: float) -> tuple[Tensor, float]:
    """Return an integral's increments `(times, paths)` up to a size, and the mass of the others.

    That is their largest share over any quarter of the times. Where the flow is simply wrong, much
    is left out, and so the mass is large.
    """
    rough = (increments.abs() > most) & increments.isfinite()
    shares = rough.to(masses) @ masses
    return increments.masked_fill(rough, 0), max(float(w.mean()) for w in shares.chunk(_WINDOWS))


def observed_variation(
    flow: CNF, x: Tensor, t: Tensor, generator: torch.Generator | None
) -> tuple[float, float]:
    """Return the total variation between the flow and paths at x, and its standard error.

    It is taken over a few cells, less their noise.
    A jump of log p across a layer shows in no derivative, but it moves mass, and it stays.
    """
    assert flow.space is not None
    t = t.to(x).clamp(max=flow.t1).repeat(_DRAWS)
    both = torch.cat([x, flow.sample(len(t), t=t, generator=generator)]).flatten(1)
    ends = Bounds(flow.space, both)
    angles = (both * 2 * math.pi / ends.length)[:, ends.periodic]
    points = torch.cat([(both / both.std(0))[:, ~ends.periodic], angles.sin(), angles.cos()], 1)
    cells = cells_of(points, _CELLS)
    paths, own = (
        part.bincount(minlength=_CELLS) / len(part) for part in cells.split([len(x), len(t)])
    )
    variances = own * (1 - own) * (1 + 1 / _DRAWS) / len(x)
    differences = ((paths - own).square() - 2 * variances).clamp(min=0).sqrt()
    return float(differences.sum()) / 2, float(variances.sum().sqrt()) / 2
