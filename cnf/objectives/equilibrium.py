"""Running particles of a stochastic differential equation until they forget their start."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cnf.errors import as_clause
from cnf.fields.box import Box
from cnf.objectives.coefficients import Process
from cnf.objectives.sde import PathError, Paths, Support

_CELLS = 32
_MOST_DOUBLINGS = 80
_STEP_BUDGET = 4000  # about the most steps that a run takes


class Equilibrium(NamedTuple):
    """Particles at the end of a long run.

    Attributes:
        particles: The points, shaped like those at the start.
        span: A time over which they decorrelate or, if they have not mixed, the longest tried.
        mixed: Whether they forgot their start, and their distribution stopped changing.
        correlation: The largest correlation that was left over `span`.
        problem: If they have not mixed, a clause that says why.
    """

    particles: Tensor
    span: float
    mixed: bool
    correlation: float
    problem: str = ""


@torch.no_grad()
def equilibrate(
    process: Process,
    x: Tensor,
    t: float,
    generator: torch.Generator | None = None,
    *,
    bounds: Support | None = None,
    space: Box | None = None,
    watched: int = 1600,
) -> Equilibrium:
    """Run particles over spans that double until one's end is independent of its start.

    A mode that no particle reaches stays unseen, so start them widely.

    Args:
        process: The drift and the diffusion.
        x: Some thousands of particles, `(particles, *event)`.
        t: The time whose coefficients hold throughout.
        generator: The source of the noise.
        bounds: Ends that turn the particles back, which must start inside them.
        space: A box, in which the particles wrap round and its walls reflect them.
        watched: How many steps are taken in any case, for rare crossings to show.

    Raises:
        PathError: If the paths cannot even be started, or collapse in a coordinate.
    """
    paths = Paths(
        process,
        x,
        generator,
        resolution=0.25,
        frozen_at=t,
        bounds=bounds,
        space=space,
        most_steps=1.5 * _STEP_BUDGET,
    )
    span, now, passes, doublings = paths.time_scale() / 16, 0.0, 0, 0
    reaches: list[float] = []
    while True:
        before, taken = paths.x, paths.steps
        try:
            after = paths.advance(now + span, span / 4)
        except PathError as error:
            if not now:
                raise
            if paths.steps <= paths.most_steps:
                return Equilibrium(before, span, False, 1.0, as_clause(error))
            _require_spread(before)
            return Equilibrium(before, span, False, 1.0, _why_unmixed(reaches))
        now += span
        correlation, settled = _correlation_test(before.flatten(1), after.flatten(1))
        passes = passes + 1 if settled else 0
        spent = paths.steps + (paths.steps - taken) * (1 if settled else 2) > _STEP_BUDGET
        if passes and (spent or (passes >= 3 and paths.steps >= watched)):
            return Equilibrium(after, span, True, correlation)
        if not settled:
            reaches.append(float((after - x).flatten(1).abs().amax(1).median()))
            if spent or doublings == _MOST_DOUBLINGS:
                _require_spread(after)
                return Equilibrium(after, span, False, correlation, _why_unmixed(reaches))
            span, doublings = 2 * span, doublings + 1


def _require_spread(particles: Tensor) -> None:
    x, limits = particles.flatten(1).double(), torch.finfo(particles.dtype)
    collapsed = x.std(0) <= 8 * limits.eps * x.mean(0).abs() + math.sqrt(limits.tiny)
    if collapsed.any():
        raise PathError(
            f"The particles collapse to one value in coordinate {int(collapsed.nonzero()[0])} "
            "(counting from 0), so there is no stationary density; check that the noise reaches "
            "every coordinate."
        )


def _why_unmixed(reaches: list[float]) -> str:
    """Explain a failure to mix, from how far the particles had come after each doubling."""
    if len(reaches) > 3 and reaches[-1] > 1.25 * reaches[-2] > 1.25**2 * reaches[-3]:
        return "the particles keep spreading, so there may be no stationary density"
    return "the particles still remember their start, as when they seldom cross between modes"


def _correlation_test(before: Tensor, after: Tensor) -> tuple[float, bool]:
    """Return two clouds' canonical correlation, and if they pass as independent and alike.

    The features are the coordinates, and the cells of a partition that gives outliers their own.
    """
    count, dim = before.shape
    both = torch.cat([before, after]).double()
    both = ((both - both.mean(0)) / both.std(0)).nan_to_num(0, 0, 0).float()
    one, other = (cloud - cloud.mean(0) for cloud in both.chunk(2))
    plain = ((one * other).mean(0) / (one.std(0) * other.std(0))).nan_to_num(1, 1, 1).abs().max()
    if plain > 0.6:
        return min(float(plain), 1.0), False
    cells = min(_CELLS, max(count // 250, 2))
    features = torch.cat([functional.one_hot(cells_of(both, cells), cells), both], 1).double()
    one, other = features.chunk(2)
    shift = (other - one).sum(0).abs() / ((other - one).square().sum(0) + 1).sqrt()
    one, other = one - one.mean(0), other - other.mean(0)
    # Three imagined particles in each cell keep one's return by chance from counting as memory.
    ridge = 3 * torch.eye(cells + dim, dtype=one.dtype, device=one.device)
    left, right = (torch.linalg.cholesky(part.T @ part + ridge) for part in (one, other))
    cross = torch.linalg.solve(right, torch.linalg.solve(left, one.T @ other).T)
    correlation = float(torch.linalg.matrix_norm(cross, 2))
    chance = 2 * math.sqrt((cells + dim) / count)
    return correlation, correlation < min(max(0.3, 0.1 + chance), 0.7) and bool(shift.max() < 4.5)


def cells_of(points: Tensor, count: int) -> Tensor:
    """Label points by their nearest centre. Half the centres are outliers."""
    columns = points.T.contiguous()
    nearest = points.new_full((len(points),), math.inf)
    labels = torch.zeros_like(nearest, dtype=torch.long)
    for index in range(count):
        centre = points[-1 - index] if index < count // 2 else points[nearest.argmax()]
        distance = (columns - centre[:, None]).square_().sum(0)
        labels.masked_fill_(distance < nearest, index)
        nearest = torch.minimum(nearest, distance)
    return labels
