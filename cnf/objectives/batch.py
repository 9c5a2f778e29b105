"""Fresh samples of a flow, of which each process of a team follows its share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cnf.checks import whole_number
from cnf.flow import local
from cnf.flow.call import Call
from cnf.flow.estimators import Hutchinson
from cnf.flow.model import CNF
from cnf.objectives.team import ALONE, Team


@dataclass(frozen=True)
class Batch:
    size: int
    generator: torch.Generator | None
    team: Team = ALONE

    def __post_init__(self) -> None:
        whole_number("n", self.size)

    def points(self, flow: CNF) -> Tensor:
        """Return samples at the flow's end, without gradients."""
        with torch.no_grad():
            return flow.from_base(self._base_points(flow))

    def paths(self, flow: CNF, times: Tensor | None, *, hessian: bool) -> local.Samples:
        """Follow samples through rising `times`, `(blocks, times)`, or else to the end.

        Rows run through one sample's times, then the next's. Fixed steps land on the times, so
        times that are drawn afresh leave no grid whose error a flow could learn.
        """
        query = local.query_of(flow, self._base_points(flow))
        saved: list[float] | Tensor = [flow.t1]
        if times is not None:
            saved = times.flatten() if flow.solver.steps is None else times
        x, _, *derivatives = Call(flow, query, divergence=True).transport(saved, hessian)
        t = x.new_full((len(x),), flow.t1) if times is None else times.flatten().repeat(len(x))
        return local.Samples(t[:, None], *(part.flatten(0, 1) for part in (x, *derivatives)))

    def signs(self, count: int, x: Tensor) -> Tensor:
        """Return `(count, *x.shape)` random signs for the rows of `paths`."""
        own = self.team.rows(self.size)
        whole = x.new_empty(self.size, len(x) // (own.stop - own.start), x.shape[1])
        return self.team.share(Hutchinson(count).draw(whole, self.generator), 1).flatten(1, 2)

    def pulls(self, costs: Tensor, log_prob: Tensor) -> Tensor:
        """Return zeros whose mean gradient is the covariance of the costs with log p's gradient.

        The samples must be detached. Where the costs are all equal, that gradient has no variance.
        """
        n, costs = whole_number("n", self.size, least=2), costs.detach()
        return (costs - self.team.mean(costs)) * (n / (n - 1)) * (log_prob - log_prob.detach())

    def _base_points(self, flow: CNF) -> Tensor:
        return self.team.share(flow._draw(self.size, None, self.generator))
