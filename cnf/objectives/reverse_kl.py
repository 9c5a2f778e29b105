"""Fitting a flow to a density that is known only up to its normalising constant."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.calculus.user_functions import guarded, shaped
from cnf.flow.backends import Job
from cnf.flow.model import CNF
from cnf.objectives.base import Batch, Costs, Equation
from cnf.objectives.tempering import tempered_samples
from solvers.checks import whole_number

FEWEST_EFFECTIVE = 100
"""Fewer uneven samples say too little of their own spread."""

_HEAVY_TAIL = 0.5
_MOST_FOR_SPREAD = 2048


class Evidence(NamedTuple):
    """An importance-sampling estimate of a target's normalising constant Z.

    Attributes:
        log_z: The estimate of log Z.
        standard_error: Its standard error, or infinity if a few samples weigh too much to tell.
        effective_sample_size: How many samples of the target itself would be worth as much.
        samples: How many samples of the flow were drawn.
    """

    log_z: float
    standard_error: float
    effective_sample_size: float
    samples: int


def evidence_of(log_weights: Tensor) -> Evidence:
    """Return the estimate of log Z that these importance weights give."""
    log_weights, n = log_weights.cpu().double(), len(log_weights)
    log_z = float(log_weights.logsumexp(0)) - math.log(n)
    weights = n * log_weights.softmax(0)  # A huge log Z is too coarse to subtract.
    effective = n / float(weights.square().mean())
    trusted = tail_index(log_weights) < _HEAVY_TAIL and effective >= min(FEWEST_EFFECTIVE, 0.9 * n)
    return Evidence(log_z, float(weights.std()) / n**0.5 if trusted else math.inf, effective, n)


def tail_index(log_weights: Tensor) -> float:
    """Return Hill's estimate of k, where a weight exceeds w with a probability like w^(-1/k).

    From k = 1/2 on, the weights have no variance, and their mean has no standard error.
    """
    n = len(log_weights)
    largest = log_weights.topk(1 + math.ceil(min(n / 5, 3 * math.sqrt(n)))).values
    return float((largest[:-1] - largest[-1]).mean())


class ReverseKL(Equation):
    """The reverse Kullback-Leibler divergence KL(flow || target), less the unknown log Z.

    This loss does not notice a mode that the flow never visits. Annealing, by the `beta` of
    `loss`, guards against that.

    Args:
        target: An unnormalised log-density, from points `(batch, *event)` to one number a sample.
            It is never differentiated, in x or in parameters of its own. In a flow's space it is
            only called inside the box, and Z is its integral over that.

    Examples:
        >>> import cnf
        >>> fit = cnf.ReverseKL(lambda x: -x.square().sum(-1) / 2)
        >>> round(fit.evidence(cnf.CNF(lambda t, z: 0 * z, 1), 100).log_z, 4)
        0.9189
    """

    def __init__(self, target: Callable[[Tensor], Tensor]) -> None:
        if not callable(target):
            raise TypeError(f"target must be a function of x, got {target!r}.")
        self.target = target

    def loss(
        self, flow: CNF, n: int, *, beta: float = 1.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return the loss at fresh samples, with a score-function gradient.

        That gradient has no variance at the solution. Unlike one through the samples' paths, it
        sees how mass is shared between separate modes.

        Args:
            flow: The flow to fit.
            n: The number of samples, at least 2.
            beta: The inverse temperature, in [0, 1]. The aim is initial^(1 - beta) target^beta,
                where the initial density is the flow's at t = 0.
            generator: The source of the samples' randomness.
        """
        if not 0 <= beta <= 1:
            raise ValueError(f"beta must lie in [0, 1], got {beta!r}.")
        return self._losses(flow, Batch(whole_number("n", n, least=2), generator, beta=beta)).mean()

    def log_weights(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return the importance weights' logarithms, log(target / flow), without gradients.

        Args:
            flow: The proposal.
            n: The number of fresh samples, and so of weights.
            generator: The source of the samples' randomness.
        """
        return self._log_weights(flow, n, generator, zeros=math.inf)

    def evidence(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Evidence:
        """Estimate log Z by importance sampling. A mode that the flow misses is left out.

        Args:
            flow: The proposal.
            n: The number of samples, at least 2.
            generator: The source of the samples' randomness.
        """
        n = whole_number("n", n, least=2)
        return evidence_of(self.log_weights(flow, n, generator=generator))

    @torch.no_grad()
    def _log_weights(
        self, flow: CNF, n: int, generator: torch.Generator | None, zeros: float
    ) -> Tensor:
        x, log_prob = flow.rsample_and_log_prob(n, generator=generator)
        return self._log_target(x, zeros) - log_prob

    @torch.no_grad()
    def _unseen_mass(
        self, flow: CNF, log_weights: Tensor, n: int, generator: torch.Generator
    ) -> float:
        """Estimate the target's mass where weights exceed all of these, over their estimate of Z.

        That is the mass that they leave out. It is sought by n tempered particles.
        """
        x, log_z = self._tempered(flow, n, generator)
        unseen = self._log_target(x) - flow.log_prob(x) > log_weights.max()
        return float((unseen.double().mean().log() + log_z - evidence_of(log_weights).log_z).exp())

    @torch.no_grad()
    def _tempered(self, flow: CNF, n: int, generator: torch.Generator) -> tuple[Tensor, float]:
        """Return n tempered particles, and their log Z.

        They move in the flow's space, and start three times as wide as the base and the flow
        together, or fill a box.
        """
        transform = flow.transform or torch.distributions.transforms.identity_transform

        def log_density(flat: Tensor) -> Tensor:
            x = transform(y := flat.unflatten(1, flow.event_shape))
            volume = transform.log_abs_det_jacobian(y, x).reshape(len(y), -1).sum(1)
            return self._log_target(x) + volume

        z = flow.base_samples(min(n, _MOST_FOR_SPREAD), generator=generator)
        cloud = torch.cat([z, transform.inv(flow.from_base(z))]).flatten(1)
        low, high = cloud.nanquantile(cloud.new_tensor([0.16, 0.84]), 0)
        start = (low + high) / 2, 1.5 * (high - low)
        y, log_z = tempered_samples(log_density, *start, n, generator, flow.space)
        return transform(y.unflatten(1, flow.event_shape)), log_z

    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        x = batch.points(flow)
        aim, log_prob = self._aim(flow, x, batch.beta), flow.log_prob(x)
        costs = log_prob.detach() - aim
        return costs + batch.score_function_surrogate(costs, log_prob)

    def _costs(self, flow: CNF, batch: Batch) -> Costs:
        x = batch.points(flow)
        costs = flow.log_prob(x) - self._aim(flow, x, batch.beta)
        return Costs(x, costs, costs)

    @torch.no_grad()
    def _aim(self, flow: CNF, x: Tensor, beta: float) -> Tensor:
        aim = self._log_target(x, zeros=1)  # A stray sample beyond a wall costs one step.
        return flow.log_prob(x, t=0.0).lerp(aim, beta) if beta < 1 else aim

    def _validation_losses(self, flow: CNF, n: int, generator: torch.Generator) -> Tensor:
        return -self._log_weights(flow, n, generator, zeros=0)

    def _jobs(self, *, training: bool) -> tuple[Job, ...]:
        own = (Job("map"), Job("log_prob", gradients=True)) if training else ()
        return Job("log_prob"), *own

    def _log_target(self, x: Tensor, zeros: float = math.inf) -> Tensor:
        values = guarded("objective.target", self.target, x, zeros=zeros)
        return shaped("The target", values, (len(x),), (len(x), 1)).reshape(len(x))
