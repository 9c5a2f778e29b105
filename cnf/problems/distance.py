"""How far a flow is from a known density."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.flow.model import CNF
from cnf.problems.densities import Known


class Estimate(NamedTuple):
    mean: float
    standard_error: float

    @classmethod
    def of(cls, values: Tensor) -> "Estimate":
        return cls(
            float(values.double().mean()), float(values.double().std()) / math.sqrt(len(values))
        )


@torch.no_grad()
def kl_divergence(known: Known, flow: CNF, n: int, generator: torch.Generator) -> Estimate:
    """Estimate KL(known || flow) from n points, for a float64 flow and a generator on the CPU.

    With r = flow / known, it is the mean under the known density of r - 1 - log r, which is never
    negative and has little variance when they are close. Half of the points come from the flow, so
    that mass which it puts where the known density has none is seen too.
    """
    x = torch.cat([known.sample(n // 2, generator), flow.sample(n // 2, generator=generator)])
    log_ratio = flow.log_prob(x) - known.log_prob(x)
    # (r - 1 - log r) * 2 / (1 + r), in a form that cannot overflow.
    return Estimate.of(2 * (torch.tanh(log_ratio / 2) - log_ratio * torch.sigmoid(-log_ratio)))
