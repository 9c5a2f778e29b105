"""The Feynman-Kac bound on the error of a flow q against a Fokker-Planck equation's solution p.

Let R be the residual of log q, X a path of the equation's own process, and W the exponential of R's
integral along it. Then E[W | X_t] = q / p at X_t, and by Jensen's inequality

    KL(p || q) <= E[W - 1 - log W],    total variation <= E[max(0, 1 - W)].

The integral takes one random time in each of some spans, for each path. It is thus unbiased however
R oscillates, and its noise loosens the bound.
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from cnf.calculus.diagnostics import DerivativeError
from cnf.errors import as_clause, counted
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.equilibrium import Equilibrium, equilibrate
from cnf.objectives.sde import Bounds, PathError, Paths, Process
from solvers import Solver, SolverError

FAILURES = (PathError, SolverError, DerivativeError)

_GROUPS = 12
_TRIAL_POINTS = 48
_MOST_LOST_SHARE = 0.02
_MOST_EXCESS = 0.1


class ErrorBound(NamedTuple):
    """Upper bounds on a flow's error against an equation's true density p, at the worst time.

    Attributes:
        kl: The bound on KL(p || flow), which may be infinite.
        kl_standard_error: Its standard error.
        total_variation: The bound on the largest error in any event's probability, at most 1.
        total_variation_standard_error: Its standard error.
        span: How long the paths ran: to `t1`, or for a stationary density until they decorrelated.
        problem: If a bound is infinite or 1 because it could not be found, a clause that says why.
    """

    kl: float
    kl_standard_error: float
    total_variation: float
    total_variation_standard_error: float
    span: float
    problem: str = ""


class Problem(Process, Protocol):
    """A Fokker-Planck equation."""

    stationary: bool

    def _supported_residual(self, flow: CNF, x: Tensor, t: float | Tensor) -> Tensor: ...


def no_bound(span: float, problem: str) -> ErrorBound:
    """Return the bounds that hold for any density, with the reason that there are no better."""
    return ErrorBound(math.inf, 0.0, 1.0, 0.0, span, problem)


@torch.no_grad()
def error_bound(pde: Problem, flow: CNF, n: int, generator: torch.Generator | None) -> ErrorBound:
    """Return the bound from n paths, with everything else chosen from the flow."""
    try:
        mixing = equilibrium_of(pde, flow, 8192, generator) if pde.stationary else None
        quick = with_fewest_steps(pde, flow, generator)
    except FAILURES as error:
        return no_bound(flow.t1, as_clause(error))
    return bound_from_paths(pde, quick, n, usual_times(pde, flow), generator, mixing)


def usual_times(pde: Problem, flow: CNF) -> int:
    """Return at how many times to take the residual on each path."""
    return 128 if pde.stationary else min(max(64, 2 * len(flow.blocks)), 128)


def bounds_of(flow: CNF) -> Bounds | None:
    """Return the ends of the flow's coordinates, if its transform states them."""
    transform = flow.transform
    return (transform.lower, transform.upper) if isinstance(transform, ColumnTransform) else None


@torch.no_grad()
def equilibrium_of(
    pde: Problem, flow: CNF, n: int, generator: torch.Generator | None
) -> Equilibrium:
    """Equilibrate n of the flow's samples, some spread wider to find modes that it lacks."""
    z = flow.base_samples(n, generator=generator)
    z[: n // 4] += 2 * (z[: n // 4] - z.mean(0))
    watched = min(n // 4, 1600)
    x = flow.from_base(z)
    return equilibrate(pde, x, flow.t1, generator, bounds=bounds_of(flow), watched=watched)


@torch.no_grad()
def with_fewest_steps(pde: Problem, flow: CNF, generator: torch.Generator | None) -> CNF:
    """Return the flow with a few fixed steps if they leave its residual as it is, to 4%."""
    if flow.solver.steps is not None:
        return flow
    x = flow.base_samples(_TRIAL_POINTS, generator=generator)
    shares = torch.linspace(1 / _TRIAL_POINTS, 1, _TRIAL_POINTS, dtype=torch.float64)
    t = flow.t1 if pde.stationary else _times_at(shares, flow).to(x).clamp(max=flow.t1)
    x = flow.from_base(x, t=t)
    exact = pde._supported_residual(flow, x, t)
    quick = copy.copy(flow)
    for steps in (1, 2, 4, 8):
        quick.solver = Solver("rk4", steps=steps)
        try:
            if (pde._supported_residual(quick, x, t) - exact).abs().sum() <= exact.abs().sum() / 25:
                return quick
        except SolverError:
            continue
    return flow


@torch.no_grad()
def bound_from_paths(
    pde: Problem,
    flow: CNF,
    n: int,
    times: int,
    generator: torch.Generator | None,
    mixing: Equilibrium | None = None,
) -> ErrorBound:
    """Return the bound from n paths, seen at so many times. `mixing` is for stationary ones."""
    span = flow.t1 if mixing is None else mixing.span
    if mixing is not None and not mixing.mixed:
        return no_bound(span, mixing.problem)
    shares = torch.linspace(0, 1, times + 1, dtype=torch.float64)
    try:
        x = flow.sample(n, t=0.0 if mixing is None else None, generator=generator)
        edges = (_times_at(shares, flow) if mixing is None else span * shares).to(x.device)
        lengths = edges.diff()[:, None]
        t = edges[:-1, None] + lengths * lengths.new_empty(times, n).uniform_(generator=generator)
        # The paths' own bias changes the bound only in proportion, so long steps serve.
        paths = Paths(
            pde,
            x,
            generator,
            resolution=0.15,
            frozen_at=None if mixing is None else flow.t1,
            bounds=bounds_of(flow),
        )
        points = paths.follow(t)
        residuals = _along(pde._supported_residual, flow, points, t if mixing is None else None)
    except FAILURES as error:
        return no_bound(span, as_clause(error))
    lost = paths.touched | ~residuals.isfinite().all(0)
    log_weights = (residuals.double() * lengths).cumsum(0).masked_fill(lost, -math.inf)
    # What the process has not forgotten in the span is error that it has not shown either.
    return _summary(log_weights, span, 1.0 if mixing is None else 1 / (1 - mixing.correlation))


def _times_at(shares: Tensor, flow: CNF) -> Tensor:
    """Map [0, 1] to times, evenly in blocks, which are short where the density changes fast."""
    edges = (0.0, *flow.knots, flow.t1)
    place = shares.numpy() * len(flow.blocks)
    place = np.where(place < 1, place**1.5, place)  # A start far from equilibrium moves fastest.
    return torch.from_numpy(np.interp(place, np.arange(len(edges)), edges))


def _along(
    residual: Callable[[CNF, Tensor, float | Tensor], Tensor],
    flow: CNF,
    points: Tensor,
    t: Tensor | None,
) -> Tensor:
    """Return the residuals at `(times, paths, *event)`, by groups that skip all later blocks."""
    if t is None:
        return residual(flow, points.flatten(0, 1), flow.t1).reshape(points.shape[:2])
    groups = min(len(flow.blocks), _GROUPS)
    t = t.to(points).clamp(max=flow.t1)
    pairs = zip(points.chunk(groups), t.chunk(groups), strict=True)
    found = [residual(flow, x.flatten(0, 1), when.flatten()) for x, when in pairs]
    return torch.cat(found).reshape(t.shape)


def _summary(log_weights: Tensor, span: float, factor: float) -> ErrorBound:
    """Return the bounds at the worst times, from log W, `(times, paths)`; -inf for a lost path."""
    count, lost = log_weights.shape[1], int(log_weights[-1].isinf().sum())
    problem = f"{lost:,} of {counted(count, 'path')} left the flow's support" if lost else ""
    if lost > _MOST_LOST_SHARE * count:
        return no_bound(span, problem)

    def estimates(values: Tensor) -> tuple[Tensor, Tensor]:
        return values.mean(1), values.std(1) / math.sqrt(count)

    # E[W] = 1, unless R has a singular part that no point shows, as at a jump of the drift or of
    # the base. An excess is then error that the paths missed, and a deficit is a tail of W.
    surplus, noise = estimates(log_weights.clamp(max=3).expm1())
    excess, deficit = (surplus - 3 * noise).clamp(min=0), (-surplus - 3 * noise).clamp(min=0)
    variation, variation_error = estimates(-log_weights.clamp(max=0).expm1())
    if ((excess > _MOST_EXCESS) & (excess > variation)).any():
        return no_bound(
            span,
            f"the paths' weights average {1 + float(surplus.max()):.2f} in place of 1, as when the "
            "drift, the diffusion or the base has a jump",
        )
    kl, kl_error = estimates(log_weights.expm1() - log_weights)
    kl, variation = (kl + excess + deficit).nan_to_num(math.inf, math.inf), variation + excess
    worst_kl, worst_variation = kl.argmax(), variation.argmax()
    return ErrorBound(
        float(kl[worst_kl]) * factor**2,
        float(kl_error[worst_kl].nan_to_num(0, math.inf)) * factor**2,
        min(float(variation[worst_variation]) * factor, 1.0),
        float(variation_error[worst_variation]) * factor,
        span,
        problem,
    )
