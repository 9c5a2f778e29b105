"""Reverse KL with the help of an annealed population, which has found the target's states."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from cnf.flow.model import CNF
from cnf.objectives.base import Batch, Costs, EquationObjective
from cnf.objectives.distributed import SINGLE_PROCESS, ProcessGroup
from cnf.objectives.reverse_kl import ReverseKL

_MOST_HELD_OUT = 256


@dataclass
class PopulationObjective(EquationObjective):
    """Fits a population during the annealing, and then polishes on the exact target.

    Both even out c = log(flow / target) at the flow's own samples and at as many members of the
    population. So no state is lost, and its share need not have been right. Losses are the sum of
    the two KL divergences, from which log Z drops out.
    """

    equation: ReverseKL
    population: Tensor = field(kw_only=True)
    """Samples of the target in random order. The first are kept for validation."""
    log_z: float = field(kw_only=True)
    """Their estimate of it, which may be rough."""

    def loss(
        self,
        flow: CNF,
        generator: torch.Generator,
        progress: float,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Tensor:
        batch = Batch(self.batch_size, generator, group)
        x, signs = self._points(flow, batch)
        log_prob = flow.log_prob(x)
        found = self._costs(x, signs, log_prob.detach(), progress)
        losses = found.losses + batch.score_function_surrogate(found.costs, log_prob)
        if progress < self.annealing:
            # While the two lie apart, the flow's own samples only add noise to the likelihood.
            apart = group.mean((found.costs / 2).square())
            losses = losses - 2 * apart * (log_prob - log_prob.detach())
        return losses.sum() / batch.size

    @torch.no_grad()
    def costs(
        self, flow: CNF, generator: torch.Generator, progress: float, group: ProcessGroup
    ) -> Costs:
        x, signs = self._points(flow, Batch(self.batch_size, generator, group))
        return self._costs(x, signs, flow.log_prob(x), progress)

    def validation_losses(self, flow: CNF) -> Tensor:
        x = self.population[: self._held_out]
        forward = self.equation._log_target(x) - flow.log_prob(x)
        reverse = super().validation_losses(flow)
        return reverse + forward[torch.arange(len(reverse), device=x.device) % len(forward)]

    @property
    def _held_out(self) -> int:
        return min(_MOST_HELD_OUT, len(self.population) // 4)

    @torch.no_grad()
    def _points(self, flow: CNF, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return this process's points, with 1 for the flow's and -1 for the population's."""
        members, group = self.population[self._held_out :], batch.group
        chosen = members.new_empty(batch.size, dtype=torch.long)
        x = members[group.share(chosen.random_(len(members), generator=batch.generator))]
        start = group.rows(batch.size).start % 2
        x[start::2] = flow.from_base(batch.base_points(flow)[start::2])
        signs = x.new_full(x.shape[:1], -1.0)
        signs[start::2] = 1.0
        return x, signs

    @torch.no_grad()
    def _costs(self, x: Tensor, signs: Tensor, log_prob: Tensor, progress: float) -> Costs:
        """Return the costs c with the large ones softened, which leaves the solution where it is.

        With tanh(c / 2), the gradient is that of the population's likelihood. But unlike that
        likelihood, it gains nothing if the solver's error raises log p everywhere.
        """
        c = log_prob - self.equation._log_target(x, zeros=1) + self.log_z
        softened = torch.tanh if progress < self.annealing else torch.asinh
        return Costs(x, 2 * softened(c / 2), 2 * signs * c)
