"""Bounds on the error of a flow q against a Fokker-Planck equation's solution p.

Let R be the residual of log q, X a path of the equation's own process, and W the exponential of R's
integral along it. By Feynman and Kac, E[W | X_t] = q / p at X_t, and by Jensen's inequality

    KL(p || q) <= E[W - 1 - log W],    total variation <= E[max(0, 1 - W)].

If the flow's velocity misses the equation's by e, then q solves the equation with the drift b + e.
By Girsanov's theorem and Pinsker's inequality

    KL(p || q) <= E[integral of e' D^-1 e / 4],    total variation <= sqrt(KL / 2).

The first pair serves any D. The second needs no Hessian, so a rough q hardly loosens it. Each
integral takes one random time in each of some spans, and is thus unbiased however q oscillates.
Most of a bound on the KL comes from the few paths that end where q is low, which are oversampled.
At a reflecting wall, R has a part of its own: the flux that the equation would send through it.
"""

import copy
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Independent, MixtureSameFamily, MultivariateNormal, Normal

from cnf.calculus.diagnostics import DerivativeError
from cnf.errors import as_clause, counted
from cnf.fields.mlp import MLP
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.coefficients import Process
from cnf.objectives.equilibrium import Equilibrium, equilibrate
from cnf.objectives.sde import PathError, Paths, Support
from cnf.objectives.thin_layers import observed_variation, without_layers
from solvers import Solver, SolverError

FAILURES = (PathError, SolverError, DerivativeError)

_GROUPS = 12
_TRIAL_POINTS = 48
_MOST_LOST_FRACTION = 0.02
_MOST_EXCESS = 0.1
_LARGEST_INCREMENTS = (math.inf, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3)
_HOPELESS = 0.99  # of the total variation
# Simulating a path costs far less than its residuals, so they are taken on a few of many.
_SIMULATED_FOR_EACH, _MOST_SIMULATED_NUMBERS = 16, 2**25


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

    def _local_errors(self, flow: CNF, x: Tensor, t: float | Tensor) -> Tensor: ...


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


def bounds_of(flow: CNF) -> Support | None:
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
    return equilibrate(
        pde, x, flow.t1, generator, bounds=bounds_of(flow), space=flow.space, watched=watched
    )


@torch.no_grad()
def with_fewest_steps(pde: Problem, flow: CNF, generator: torch.Generator | None) -> CNF:
    """Return the flow with a few fixed steps if they leave its residual as it is, to 4%."""
    if flow.solver.steps is not None:
        return flow
    x = flow.base_samples(_TRIAL_POINTS, generator=generator)
    shares = torch.linspace(1 / _TRIAL_POINTS, 1, _TRIAL_POINTS, dtype=torch.float64)
    t = flow.t1 if pde.stationary else _times_at(shares, flow).to(x).clamp(max=flow.t1)
    x = flow.from_base(x, t=t)
    exact = pde._local_errors(flow, x, t)[:, 0]
    quick = copy.copy(flow)
    for steps in (1, 2, 4, 8):
        quick.solver = Solver("rk4", steps=steps)
        try:
            change = pde._local_errors(quick, x, t)[:, 0] - exact
            if change.abs().sum() <= exact.abs().sum() / 25:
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
    room = _MOST_SIMULATED_NUMBERS // (times * math.prod(flow.event_shape))
    # A stationary path passes through the tails by itself, and forgets where it has been.
    simulated = max(min(_SIMULATED_FOR_EACH * n, room), n) if mixing is None else n
    try:
        x = flow.sample(simulated, t=0.0 if mixing is None else None, generator=generator)
        # The paths' own bias changes the bound only in proportion, so long steps serve.
        paths = Paths(
            pde,
            x,
            generator,
            resolution=0.15,
            frozen_at=None if mixing is None else flow.t1,
            bounds=bounds_of(flow),
            space=flow.space,
        )
        edges = (_times_at(shares, flow) if mixing is None else span * shares).to(x.device)
        switches = paths.switches(span)  # A pulse gets its own spans, or few paths would see it.
        edges = torch.cat([edges, switches[:: len(switches) // (4 * times) + 1]]).unique()
        lengths = edges.diff()[:, None]
        places = lengths.new_empty(len(lengths), simulated).uniform_(generator=generator)
        t = edges[:-1, None] + lengths * places
        points = paths.follow(t)
        kept, masses = _stratified(n, flow, points[-1], t[-1], generator)
        t, ending = t[:, kept], t[-1]
        layered = flow.space is not None and mixing is None
        observed = (
            observed_variation(flow, points[-1], ending, generator) if layered else (0.0, 0.0)
        )
        errors = _along(pde._local_errors, flow, points[:, kept], t if mixing is None else None)
    except FAILURES as error:
        return no_bound(span, as_clause(error))
    lost = paths.touched[kept] | ~errors[..., 0].isfinite().all(0)
    changes, costs = (errors.double() * lengths[..., None]).unbind(-1)
    lost_share = float(masses[lost].sum())
    gone = round(lost_share * simulated)
    problem = f"about {gone:,} of {counted(simulated, 'path')} left the flow's support"
    if _has_normal_base(flow) and flow.transform is None:
        problem = f"the flow's density is rough, and vanishes on about {counted(gone, 'path')}"
    if lost_share > _MOST_LOST_FRACTION:
        return no_bound(span, problem)
    # What the process has not forgotten in the span is error that it has not shown either.
    factor = 1.0 if mixing is None else 1 / (1 - mixing.correlation)

    def by_weights(changes: Tensor) -> ErrorBound:
        return _feynman_kac(changes.cumsum(0).masked_fill(lost, -math.inf), masses, span, factor)

    def by_costs(costs: Tensor) -> ErrorBound:
        return _girsanov(costs.sum(0), masses, span)

    def least(by: Callable[[Tensor], ErrorBound], increments: Tensor) -> ErrorBound:
        return _outside_layers(by, increments, masses, observed) if layered else by(increments)

    bound = least(by_weights, changes)
    if lost.any():
        return bound._replace(problem=bound.problem or problem)
    if mixing is not None or (bound.problem and not _is_continuous(pde, flow)):
        return bound
    bound = _tighter(bound, least(by_costs, costs))
    # A flow that is wrong on nearly every path is far worse in tails that none of them reaches.
    hopeless = bound.total_variation > _HOPELESS
    return bound._replace(kl=math.inf, kl_standard_error=0.0) if hopeless else bound


def _outside_layers(
    by: Callable[[Tensor], ErrorBound],
    increments: Tensor,
    masses: Tensor,
    observed: tuple[float, float],
) -> ErrorBound:
    """Return the best bound outside a box's thin layers plus their mass, or what was observed."""
    bounds = []
    for most in _LARGEST_INCREMENTS:
        kept, mass = without_layers(increments, masses, most)
        bound = by(kept)
        variation = min(bound.total_variation + mass, 1.0)
        bounds.append(bound._replace(kl=bound.kl + mass, total_variation=variation))
    best, (seen, error) = reduce(_tighter, bounds), observed
    if seen - 3 * error > best.total_variation:  # What was left out was no mere noise.
        best = bounds[0]
    if seen > best.total_variation:
        best = best._replace(total_variation=seen, total_variation_standard_error=error)
    return best._replace(kl=max(best.kl, 2 * seen**2))  # Pinsker's inequality


def _stratified(
    n: int, flow: CNF, ends: Tensor, t: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Choose n paths, and return their numbers and the share of all paths that each stands for.

    The paths are ranked by the density at their ends, and cut into n strata that grow from a
    single path. One is drawn from each, so weighted means are unbiased.
    """
    count, ranks = len(ends), torch.arange(n + 1, dtype=torch.float64, device=ends.device)
    edges = ranks + ((count - n) * (ranks / n) ** 2).round()
    sizes = edges.diff()
    if count == n:
        return ranks[:-1].long(), sizes / count
    order = flow.log_prob(ends, t=t.to(ends).clamp(max=flow.t1)).argsort()
    places = edges[:-1] + (sizes * torch.empty_like(sizes).uniform_(generator=generator)).floor()
    return order[places.long()], sizes / count


def _estimates(values: Tensor, masses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted means over paths, the last axis, and their standard errors."""
    means, count = (values * masses).sum(-1), len(masses)
    spread = ((values - means[..., None]) * masses).norm(dim=-1)
    return means, spread * math.sqrt(count / (count - 1))


def _is_continuous(pde: Problem, flow: CNF) -> bool:
    """Whether D q is known to have no jump, which the score at no point would show."""
    return (
        _has_normal_base(flow)
        and all(type(block) is MLP for block in flow.blocks)
        and (flow.transform is None or isinstance(flow.transform, ColumnTransform))
        and not callable(pde.diffusion)
    )


def _has_normal_base(flow: CNF) -> bool:
    """Whether the base is a normal distribution, or a mixture of them."""
    base = flow.base if flow.space is None else getattr(flow.base, "inner", flow.base)
    while isinstance(base, Independent | MixtureSameFamily):
        base = base.base_dist if isinstance(base, Independent) else base.component_distribution
    return base is None or type(base) in (Normal, MultivariateNormal)


def _times_at(shares: Tensor, flow: CNF) -> Tensor:
    """Map [0, 1] to times, evenly in blocks, which are short where the density changes fast."""
    edges = (0.0, *flow.knots, flow.t1)
    place = shares.numpy() * len(flow.blocks)
    place = np.where(place < 1, place**1.5, place)  # A start far from equilibrium moves fastest.
    return torch.from_numpy(np.interp(place, np.arange(len(edges)), edges))


def _along(
    errors: Callable[[CNF, Tensor, float | Tensor], Tensor],
    flow: CNF,
    points: Tensor,
    t: Tensor | None,
) -> Tensor:
    """Return the errors at `(times, paths, *event)`, by groups that skip all later blocks."""
    if t is None:
        return errors(flow, points.flatten(0, 1), flow.t1).unflatten(0, points.shape[:2])
    groups = min(len(flow.blocks), _GROUPS)
    t = t.to(points).clamp(max=flow.t1)
    pairs = zip(points.chunk(groups), t.chunk(groups), strict=True)
    found = [errors(flow, x.flatten(0, 1), when.flatten()) for x, when in pairs]
    return torch.cat(found).unflatten(0, t.shape)


def _girsanov(costs: Tensor, masses: Tensor, span: float) -> ErrorBound:
    """Return the bounds from each path's integral, which only grows with time."""
    kl, error = map(float, _estimates(costs, masses))
    if not math.isfinite(kl + error):
        return no_bound(span, "")
    variation = math.sqrt(kl / 2)
    return ErrorBound(kl, error, min(variation, 1.0), error / (4 * variation or 1), span)


def _tighter(one: ErrorBound, other: ErrorBound) -> ErrorBound:
    """Return the lesser of each bound, with its noise counted against it."""
    kl = min(one, other, key=lambda bound: bound.kl + 2 * bound.kl_standard_error)
    variation = min(
        one, other, key=lambda b: b.total_variation + 2 * b.total_variation_standard_error
    )
    return variation._replace(kl=kl.kl, kl_standard_error=kl.kl_standard_error)


def _feynman_kac(log_weights: Tensor, masses: Tensor, span: float, factor: float) -> ErrorBound:
    """Return the bounds at the worst times, from log W, `(times, paths)`; -inf for a lost path."""
    estimates = partial(_estimates, masses=masses)
    # E[W] = 1, unless R has a singular part that no point shows, as at a jump of the drift or of
    # the base. An excess is then error that the paths missed, and a deficit is a tail of W.
    surplus, noise = estimates(log_weights.clamp(max=3).expm1())
    excess, deficit = (surplus - 3 * noise).clamp(min=0), (-surplus - 3 * noise).clamp(min=0)
    variation, variation_error = estimates(-log_weights.clamp(max=0).expm1())
    if ((excess > _MOST_EXCESS) & (excess > variation)).any():
        return no_bound(
            span,
            f"the paths' weights average {1 + float(surplus.max()):.2f} in place of 1, as when the "
            "flow's density is rough, or the drift, the diffusion or the base has a jump",
        )
    kl, kl_error = estimates(log_weights.expm1() - log_weights)
    # The term W - 1 has mean 0. It usually cancels noise, but one huge weight makes it all noise.
    plain, plain_error = estimates(-log_weights)
    steadier = ~(kl_error <= plain_error)
    kl, kl_error = plain.clamp(min=0).where(steadier, kl), plain_error.where(steadier, kl_error)
    kl, variation = (kl + excess + deficit).nan_to_num(math.inf, math.inf), variation + excess
    worst_kl, worst_variation = kl.argmax(), variation.argmax()
    return ErrorBound(
        float(kl[worst_kl]) * factor**2,
        float(kl_error[worst_kl].nan_to_num(0, math.inf)) * factor**2,
        min(float(variation[worst_variation]) * factor, 1.0),
        float(variation_error[worst_variation]) * factor,
        span,
    )
