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

from cnf.fields.box import Box
from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.objectives.box_rows import squared_distances
from cnf.objectives.distributed import SINGLE_PROCESS, ProcessGroup
from cnf.objectives.minibatches import Redraw, RowObjective, Rows
from cnf.scopes import trusted_times

_MOST_PAIRED = 256  # An assignment costs the cube of its size, so larger batches go in parts.
_MOST_BATCHES_AHEAD, _MOST_NUMBERS_AHEAD = 64, 2**21


class FlowMatching(RowObjective):
    """The conditional flow matching loss: the mean of |t1 f(s t1, y(s)) - y'(s)|^2.

    Here s is uniform, and y is a path from a base sample z to a row x. Ends that `pairing` matches
    by `"optimal_transport"` are joined by a straight line. `"independent"` ones are joined by
    cos(pi s / 2) z + sin(pi s / 2) x, which keeps their spread, so that the field has only the
    difference in shape to learn. In the closed coordinates of a space, paths are the shorter arcs
    of `BoxedRows`, and the loss measures each coordinate in its own unit.
    """

    warm_up = 0.0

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
        self._ahead: dict[str, Tensor] = {}
        """The paired ends of the next batches, stacked."""

    @property
    def loss_jobs(self) -> tuple[Job, ...]:
        return ()

    def loss(
        self,
        flow: CNF,
        generator: torch.Generator,
        progress: float,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Tensor:
        return self.matching_loss(flow, generator, group)

    def matching_loss(
        self, flow: CNF, generator: torch.Generator, group: ProcessGroup, noise: float = 0.0
    ) -> Tensor:
        """Return this process's part of a batch's mean loss, for a flow without a transform."""
        paired = self.pairing == "optimal_transport"
        ends = (self._paired_ends if paired else self._ends)(flow, generator, noise)
        x, z, context = ends["x"], ends["z"], ends.get("context")
        s = x.new_empty(len(x)).uniform_(generator=generator)
        own, path = group.rows(len(x)), _line if paired else _arc
        point, tangent = path(z[own], x[own], s[own].view(-1, *[1] * (x.ndim - 1)))
        if (boxed := self.boxed(flow.space)) is not None:
            point, tangent = boxed.path(z[own], x[own], s[own], (point, tangent))
        with trusted_times():
            velocity = flow.velocity(
                point, t=s[own] * flow.t1, context=None if context is None else context[own]
            )
        errors = flow.t1 * velocity - tangent
        return (errors if boxed is None else boxed.in_own_units(errors)).square().sum() / len(x)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | self._ahead

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        self._ahead = {k: state[k].to(self.training.x) for k in ("x", "z", "context") if k in state}

    @torch.no_grad()
    def _ends(self, flow: CNF, generator: torch.Generator, noise: float) -> dict[str, Tensor]:
        x, context, *_ = self.batch(generator, noise, flow.space)
        ends = {"x": x, "z": flow.base_samples(len(x), generator=generator)}
        if (boxed := self.boxed(flow.space)) is not None:
            ends = {key: boxed.mirrored(points, generator) for key, points in ends.items()}
        return ends if context is None else ends | {"context": context}

    def _paired_ends(
        self, flow: CNF, generator: torch.Generator, noise: float
    ) -> dict[str, Tensor]:
        """Return a batch's ends. The CPU pairs them, so a GPU sends it many batches at once."""
        if not self._ahead or not len(self._ahead["x"]):
            rows = self.training.x
            fitting = _MOST_NUMBERS_AHEAD // rows[: self.batch_size].numel()
            count = 1 if rows.is_cpu else max(min(_MOST_BATCHES_AHEAD, fitting), 1)
            drawn = [self._ends(flow, generator, noise) for _ in range(count)]
            self._ahead = {key: torch.stack([ends[key] for ends in drawn]) for key in drawn[0]}
            host = {key: ends.flatten(2).cpu() for key, ends in self._ahead.items()}
            batches = zip(host["x"], host["z"], host.get("context", [None] * count), strict=True)
            orders = [nearest_pairing(*batch, flow.space) for batch in batches]
            order = torch.stack(orders).to(rows.device)
            batch = torch.arange(count, device=rows.device)[:, None]
            self._ahead["z"] = self._ahead["z"][batch, order]
        ends = {key: stacked[0] for key, stacked in self._ahead.items()}
        self._ahead = {key: stacked[1:] for key, stacked in self._ahead.items()}
        return ends


def nearest_pairing(
    x: Tensor, z: Tensor, context: Tensor | None, space: Box | None = None
) -> Tensor:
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
        members = np.flatnonzero(labels == label)
        for part in np.array_split(members, -(-len(members) // _MOST_PAIRED)):
            if space is None:
                closeness = rows[part] @ starts[part].T
            else:
                ends = torch.from_numpy(rows[part]), torch.from_numpy(starts[part])
                closeness = -squared_distances(space, *ends).numpy()
            order[part] = part[linear_sum_assignment(closeness, maximize=True)[1]]
    return torch.from_numpy(order).to(x.device)


def _line(z: Tensor, x: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    return z + s * (x - z), x - z


def _arc(z: Tensor, x: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = torch.cos(s * math.pi / 2), torch.sin(s * math.pi / 2)
    return cos * z + sin * x, math.pi / 2 * (cos * x - sin * z)
