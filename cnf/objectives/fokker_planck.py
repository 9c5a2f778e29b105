"""The Fokker-Planck equation of dX = b dt + sqrt(2 D) dW, as a loss for a flow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.calculus.directions import as_jet, axes
from cnf.calculus.jet import Frame, Jet, Value
from cnf.calculus.propagation import propagate
from cnf.checks import shaped, weight, whole_number
from cnf.flow import local
from cnf.flow.model import CNF
from cnf.flow.query import Query
from cnf.objectives.batch import Batch
from cnf.objectives.diffusion import Diffusion, DiffusionLike, checked_diffusion, diffusion_at

# Up to this dimension, carrying Hessians along is cheaper than a solve from each saved point.
_MOST_CARRIED_DIMENSIONS = 8


class _Coefficients(NamedTuple):
    drift: Tensor
    drift_divergence: Tensor | float
    diffusion: Diffusion


class FokkerPlanck:
    """The equation dp/dt = -div(b p) + sum over i, j of d^2(D_ij p)/dx_i dx_j.

    The flow's time is the equation's, and its base is the initial density. With `stationary=True`,
    only the density at the flow's end counts, and the coefficients are taken at that time.

    `drift(t, x)` is b. `diffusion` is D, not the noise amplitude: a number, a vector (a diagonal),
    a matrix, which may be singular, or a function of t and x that gives one of those a sample.

    The loss is `matching_weight` |f - (b - D s - u)|^2 + `residual_weight` residual^2 at the flow's
    own samples, with s the score. The default is the first term alone, which works in high
    dimension. A stationary density has no velocity to match; there that term has the squared
    residual as its value, and a gradient that moves p as the equation itself would. If the drift
    circulates, descend that with little momentum.

    With `directions=k`, the residual's Laplacian is estimated from two independent sets of k
    random directions. With `robust`, exact errors above the batch's mean count linearly, so that a
    few samples far in the tails do not drown the rest.

    Each sample is seen at `time_points` random times in each block. A `grading` above 1 crowds
    those, and the fixed steps that land on them, towards the start. Times count in proportion to
    t ** `emphasis`: above 0, that favours the end of a process that forgets its early errors.

    >>> import cnf
    >>> pde = cnf.FokkerPlanck(lambda t, x: -x, 0.5)
    >>> pde.loss(cnf.CNF(cnf.MLP(2, (16, 16)), 2, solver=cnf.Solver("rk4", steps=4)), 32).shape
    torch.Size([])
    """

    def __init__(
        self,
        drift: Callable[[Tensor, Tensor], Tensor],
        diffusion: DiffusionLike,
        *,
        stationary: bool = False,
        matching_weight: float = 1.0,
        residual_weight: float = 0.0,
        directions: int | None = None,
        robust: bool = True,
        time_points: int = 8,
        grading: float = 1.0,
        emphasis: float = 0.0,
    ) -> None:
        if not callable(drift):
            raise TypeError(f"drift must be a function of t and x, got {drift!r}.")
        self.drift, self.diffusion, self.stationary = (
            drift,
            checked_diffusion(diffusion),
            stationary,
        )
        self.matching_weight = weight("matching_weight", matching_weight)
        self.residual_weight = weight("residual_weight", residual_weight)
        if not self.matching_weight and not self.residual_weight:
            raise ValueError("The loss would be zero; raise matching_weight or residual_weight.")
        if directions is not None and not (stationary or self.residual_weight):
            raise ValueError("directions serve the residual; set residual_weight, or drop them.")
        self.directions = None if directions is None else whole_number("directions", directions)
        self.time_points = whole_number("time_points", time_points)
        if not weight("grading", grading) >= 1:
            raise ValueError(f"grading must be at least 1, got {grading}.")
        self.grading, self.robust = float(grading), robust
        self.emphasis = weight("emphasis", emphasis)

    def residual(self, flow: CNF, x: Tensor, t: float | Tensor | None = None) -> Tensor:
        """Return d log p/dt less what the equation says that it is, by exact derivatives."""
        query = local.query_of(flow, x, t)
        return query.scalars(self._exact_residual(flow, query, self._coefficients(query, order=2)))

    def loss(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return the loss at n fresh samples."""
        return self.losses(flow, n, generator=generator).mean()

    def losses(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return each sample's share of `loss`, averaged over its times."""
        return self._losses(flow, Batch(n, generator))

    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        if self.stationary:
            return self._stationary_losses(flow, batch)
        times, shares = self._times(flow, batch.generator)
        samples = self._samples(flow, batch, times)
        query = _query(flow, samples)
        terms = self._coefficients(query, order=2 if self.residual_weight else 1)
        velocity, rate = local.velocity_and_rate(flow, query, samples.score)
        wanted = terms.drift - terms.diffusion.times(samples.score) - terms.diffusion.drift
        losses = self.matching_weight * self._tempered((velocity - wanted).square().sum(1), batch)
        if self.residual_weight:
            squares = self._residuals(flow, samples, terms, rate, batch)[1]
            losses = losses + self.residual_weight * squares
        return (losses.reshape(-1, len(shares)) * shares).mean(1)

    def _stationary_losses(self, flow: CNF, batch: Batch) -> Tensor:
        whole_number("n", batch.size, least=2)
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.residual_weight)):
            samples = self._samples(flow, batch, None)
            terms = self._coefficients(_query(flow, samples), order=2)
            residuals, squares = self._residuals(flow, samples, terms, 0.0, batch)
        losses = self.residual_weight * squares
        if not self.matching_weight:
            return losses
        # The equation lowers log p at the rate of this residual. The square's own gradient is
        # content with densities that leak away to wherever the drift is flat.
        log_prob = flow.log_prob(samples.x.detach().reshape(-1, *flow.event_shape))
        return losses + self.matching_weight * (squares.detach() + batch.pulls(residuals, log_prob))

    def _samples(self, flow: CNF, batch: Batch, times: Tensor | None) -> local.Samples:
        exact = (self.stationary or bool(self.residual_weight)) and self.directions is None
        carried = exact and math.prod(flow.event_shape) <= _MOST_CARRIED_DIMENSIONS
        return batch.paths(flow, times, hessian=carried)

    def _residuals(
        self,
        flow: CNF,
        samples: local.Samples,
        terms: _Coefficients,
        rate: Tensor | float,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        """Return the residuals at the samples and their squares, or unbiased estimates of both."""
        query = _query(flow, samples)
        if self.directions is None and samples.hessian is None:
            residuals = self._exact_residual(flow, query, terms)
            return residuals, self._tempered(residuals.square(), batch)
        rest = self._first_order_terms(terms, samples.score, rate)
        if samples.hessian is not None:
            residuals = rest - terms.diffusion.contract(samples.hessian)
            return residuals, self._tempered(residuals.square(), batch)
        one, other = rest - self._random_curvatures(flow, query, terms.diffusion, batch)
        return (one + other) / 2, one * other

    def _tempered(self, squares: Tensor, batch: Batch) -> Tensor:
        """Let errors beyond the batch's mean count linearly: Huber's loss, in its smooth form."""
        if not self.robust:
            return squares
        scale = batch.team.mean((squares + 1e-20).sqrt())
        return 2 * squares / (1 + (1 + squares / scale**2).sqrt())

    def _times(self, flow: CNF, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Draw one time in each stratum, `(blocks, time_points)`, and give their weights."""
        like, blocks = flow._draw(0, None, generator), len(flow.blocks)
        even = like.new_empty(blocks, self.time_points).uniform_(generator=generator)
        even = (even + torch.arange(self.time_points, device=like.device)) / self.time_points
        graded = torch.cat([even[:1] ** self.grading, even[1:]])
        spacing = torch.cat(
            [self.grading * even[:1] ** (self.grading - 1), torch.ones_like(even[1:])]
        )
        progress = (torch.arange(blocks, device=like.device)[:, None] + graded) / blocks
        shares = spacing * (1 + self.emphasis) * progress**self.emphasis
        return (progress * flow.t1).clamp(max=flow.t1), shares.flatten()

    def _coefficients(self, query: Query, *, order: int) -> _Coefficients:
        """Evaluate b and D once, with the derivatives that velocities (1) or residuals (2) need."""
        x, t, frame = query.x, _field_time(query), Frame("none")
        diffusion = diffusion_at(self.diffusion, t, x, query.event, order=order)
        if order == 1:
            return _Coefficients(self._drift(t, x, query.event), 0.0, diffusion)
        jets = propagate(lambda u: [self._drift(t, u, query.event)], Jet(x, axes(x), None, frame))
        drift = as_jet(jets[0], frame, x.shape[1])
        return _Coefficients(drift.value, drift.first.diagonal(0, 0, 2).sum(1), diffusion)

    def _drift(self, t: Tensor, x: Value, event: tuple[int, ...]) -> Value:
        shape = (x.shape[0], *event)
        return shaped("The drift", self.drift(t, x.reshape(shape)), shape).reshape(x.shape)

    def _exact_residual(self, flow: CNF, query: Query, terms: _Coefficients) -> Tensor:
        score, second, rate = local.expansion(flow, query, terms.diffusion.curvature)
        return self._first_order_terms(terms, score, rate) - terms.diffusion.contract_rows(second)

    def _first_order_terms(
        self, terms: _Coefficients, score: Tensor, rate: Tensor | float
    ) -> Tensor:
        """Return the residual but for -D : H."""
        drift, divergence, diffusion = terms
        carried = drift - diffusion.times(score) - 2 * diffusion.drift
        rest = divergence + (carried * score).sum(1) - diffusion.drift_divergence
        return rest + (0 if self.stationary else rate)

    def _random_curvatures(
        self, flow: CNF, query: Query, diffusion: Diffusion, batch: Batch
    ) -> Tensor:
        """Return two independent estimates of D : H, whose product is an unbiased square."""
        signs = batch.signs(2 * (self.directions or 1), query.x)
        if diffusion.values.ndim == 2 and not diffusion.values.requires_grad:
            curvatures = local.along(flow, query, diffusion.values.sqrt() * signs, "each")[1]
        else:
            # v'HDv by polarisation, since a root of D has no derivative where D is singular.
            pushed = diffusion.times(signs)
            size = pushed.detach().abs().amax(-1, keepdim=True).sqrt()
            size = size.masked_fill(size == 0, 1)
            directions = torch.cat([size * signs + pushed / size, size * signs - pushed / size])
            plus, minus = local.along(flow, query, directions, "each")[1].chunk(2, 1)
            curvatures = (plus - minus) / 4
        return curvatures.unflatten(1, (2, -1)).mean(2).T


def _query(flow: CNF, samples: local.Samples) -> Query:
    return Query(samples.x, samples.t[:, 0], None, (len(samples.x),), flow.event_shape)


def _field_time(query: Query) -> Tensor:
    t = query.t if isinstance(query.t, Tensor) else query.x.new_full((), query.t)
    return t[:, None] if t.ndim else t
