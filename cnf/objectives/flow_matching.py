"""Flow matching: regressing the field on paths from base samples to rows, with no solve.

After Lipman et al., "Flow Matching for Generative Modeling" (2023), and for the pairing Tong et
al., "Improving and Generalizing Flow-Based Generative Models with Minibatch Optimal Transport"
(2024).
"""

import math

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cnf.flow.bases import base_sample
from cnf.flow.model import CNF
from cnf.objectives.rows import Redraw, RowObjective, Rows
from cnf.objectives.team import ALONE, Team

_MOST_PAIRED = 256  # An assignment costs the cube of its size, so larger batches go in parts.


class FlowMatching(RowObjective):
    """The mean of |t1 f(s t1, y(s)) - y'(s)|^2, for uniform s and paths y from z to a row x.

    Its minimiser carries the base, whence z comes, to the density of the rows. Paired ends are
    joined by a straight line. Independent ones are joined by cos(pi s / 2) z + sin(pi s / 2) x,
    which keeps their spread, so that the field has only the difference in shape to learn.
    """

    warm_up = 0.0
    solves = False

    def __init__(
        self,
        training: Rows,
        validation: Rows,
        batch_size: int,
        redraw: Redraw | None = None,
        *,
        pairing: str = "independent",
    ) -> None:
        super().__init__(training, validation, batch_size, redraw)
        self.pairing = pairing

    def loss(
        self, flow: CNF, generator: torch.Generator, spent: float, team: Team = ALONE
    ) -> Tensor:
        return matching_loss(flow, self.batch(generator), self.pairing, generator, team)


def matching_loss(
    flow: CNF, batch: Rows, pairing: str, generator: torch.Generator, team: Team
) -> Tensor:
    """Return this process's part of a whole batch's mean loss, for a flow without a transform."""
    x, context, _ = batch
    with torch.no_grad():
        z = base_sample(flow.base, (len(x),), flow.event_shape, x, generator)
    if pairing == "optimal_transport":
        z = z[nearest_pairing(x, z, context)]
    progress = x.new_empty(len(x)).uniform_(generator=generator)
    own = team.rows(len(x))
    path = _line if pairing == "optimal_transport" else _arc
    point, tangent = path(z[own], x[own], progress[own, None])
    velocity = flow.velocity(
        point, t=progress[own] * flow.t1, context=None if context is None else context[own]
    )
    return (flow.t1 * velocity - tangent).square().sum() / len(x)


def nearest_pairing(x: Tensor, z: Tensor, context: Tensor | None) -> Tensor:
    """Return the order of z that brings it closest to x, in summed squared distance.

    Only rows of equal context trade places. Otherwise the context would tell where a path starts,
    and the flow would be right for some other base than the one that it is given.
    """
    rows, starts, order = x.cpu().numpy(), z.cpu().numpy(), np.arange(len(x))
    if context is None:
        labels = np.zeros(len(x), dtype=int)
    else:
        labels = np.unique(context.cpu().numpy(), axis=0, return_inverse=True)[1].ravel()
    for label in np.flatnonzero(np.bincount(labels) > 1):
        group = np.flatnonzero(labels == label)
        for part in np.array_split(group, -(-len(group) // _MOST_PAIRED)):
            order[part] = part[linear_sum_assignment(rows[part] @ starts[part].T, maximize=True)[1]]
    return torch.from_numpy(order).to(x.device)


def _line(z: Tensor, x: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    return z + s * (x - z), x - z


def _arc(z: Tensor, x: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = torch.cos(s * math.pi / 2), torch.sin(s * math.pi / 2)
    return cos * z + sin * x, math.pi / 2 * (cos * x - sin * z)
