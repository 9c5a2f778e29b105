"""Sequential Monte Carlo with adaptive tempering, which samples a density without a flow's help."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cnf.fields.box import Bounds, Box

_MOST_STAGES, _MOVES = 60, 8
_LAST_MOVES = 64  # which part the copies that resampling has made, and reach into narrow parts
_KEPT_FRACTION = 0.7  # of the effective sample size, in each stage


def tempered_samples(
    log_density: Callable[[Tensor], Tensor],
    mean: Tensor,
    spread: Tensor,
    n: int,
    generator: torch.Generator,
    space: Box | None = None,
) -> tuple[Tensor, float]:
    """Return n particles `(n, dim)` of an unnormalised density, and their estimate of its log Z.

    They start from a normal with this mean and spread, and a NaN counts as zero density. Z times
    their share in a region estimates its mass almost without bias, however poorly they mix, so a
    large overestimate is rare. In the closed coordinates of a `space` they start uniformly.
    """
    ends = Bounds(space or Box([None] * len(mean), None), mean)

    def terms(x: Tensor) -> Tensor:
        """Return the start's log-density, and the logarithm of the aim's ratio to it."""
        normal = ((x - mean) / spread).square() / 2 + spread.log() + math.log(2 * math.pi) / 2
        start = -torch.where(ends.closed, ends.length.log(), normal).sum(1).double()
        aim = log_density(ends.confined(x)).double().nan_to_num(-math.inf, -math.inf, -math.inf)
        aim = aim.masked_fill((ends.walled & ends.beyond(x)).any(1), -math.inf)
        return torch.stack([start, aim - start], 1)

    z = mean.new_empty(n, len(mean)).normal_(generator=generator)
    x = ends.confined(ends.at_fractions(torch.special.ndtr(z), mean + spread * z))
    known, beta, log_z, reach = terms(x), 0.0, 0.0, len(mean) ** -0.5
    if not known[:, 1].isfinite().any():
        return x, -math.inf
    for stage in range(1, _MOST_STAGES + 1):
        rise = 1 - beta if stage == _MOST_STAGES else _rise(known[:, 1], 1 - beta)
        last, beta = rise == 1 - beta, beta + rise
        log_z += float((rise * known[:, 1]).logsumexp(0)) - math.log(n)
        weights = (rise * known[:, 1]).softmax(0)
        chosen = torch.multinomial(weights, n, replacement=True, generator=generator)
        x, known = x[chosen], known[chosen]
        for _ in range(_MOVES + last * _LAST_MOVES):
            # Differential evolution: steps between other particles have the cloud's own shape.
            one, other = torch.randint(n, (2, n), generator=generator, device=x.device)
            sizes = reach * x.new_empty(n, 1).log_normal_(0, 1, generator=generator)
            proposed = ends.wrapped(x + sizes * ends.shortest(x[one] - x[other]))
            found = terms(proposed)
            gain = (found - known) @ known.new_tensor([1, beta])
            taken = gain > -torch.empty_like(gain).exponential_(generator=generator)
            x, known = proposed.where(taken[:, None], x), found.where(taken[:, None], known)
            reach *= math.exp(2 * (float(taken.float().mean()) - 0.25))
        if last:
            break
    return x, log_z


def _rise(log_ratios: Tensor, most: float) -> float:
    """Return the largest rise in beta, of `most` and ever smaller ones, that keeps weights even."""
    log_ratios = log_ratios[log_ratios.isfinite()]
    rises = most * 0.75 ** torch.arange(160).to(log_ratios)
    effective = 1 / (rises[:, None] * log_ratios).softmax(1).square().sum(1)
    return float(rises[(effective < _KEPT_FRACTION * len(log_ratios)).sum().clamp(max=159)])
