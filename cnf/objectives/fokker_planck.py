"""The Fokker-Planck equation of dX = b dt + sqrt(2 D) dW, as a loss for a flow."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.calculus.user_functions import tolerating
from cnf.fields.box import Box
from cnf.flow.backends import Job
from cnf.flow.estimators import Hutchinson
from cnf.flow.model import CNF
from cnf.objectives import sde
from cnf.objectives.base import Batch, Equation
from cnf.objectives.coefficients import Coefficients, coefficients_at
from cnf.objectives.diffusion import Diffusion, DiffusionLike, checked_diffusion
from cnf.objectives.error_bound import ErrorBound, error_bound
from cnf.objectives.walls import wall_sources
from cnf.scopes import trusted_times
from solvers.checks import non_negative_number, whole_number

# Up to this dimension, carrying Hessians along is cheaper than a solve from each saved point.
_MOST_CARRIED_DIMENSIONS = 8


class _Points(NamedTuple):
    """Points `(batch, *event)`, at one time or at times `(batch,)`."""

    x: Tensor
    t: float | Tensor


class _Samples(NamedTuple):
    """A flow's own points, with the score `(batch, dim)` and perhaps the Hessian of log p."""

    points: _Points
    score: Tensor
    hessian: Tensor | None


class FokkerPlanck(Equation):
    """The Fokker-Planck equation dp/dt = -div(b p) + sum over i, j of d^2(D_ij p)/dx_i dx_j.

    The flow's time is the equation's, and its base is the initial density. The loss is
    `matching_weight` |f - (b - D s - u)|^2 + `residual_weight` residual^2 at the flow's own
    samples, with f its velocity, s its score, and u_i the sum over j of dD_ij/dx_j.

    Args:
        drift: b, a function of t and x that returns a tensor shaped like x.
        diffusion: D, not the noise amplitude: a number, a vector (a diagonal), a matrix, which may
            be singular, or a function of t and x that gives one of those for each sample.
        stationary: Whether only the density at the flow's end counts, with the coefficients of
            that time. There is then no velocity to match: the first term has the squared residual
            as its value, and a gradient that moves p as the equation itself would. If the drift
            circulates, descend that with little momentum.
        matching_weight: The weight of the velocity's miss, which works in high dimension.
        residual_weight: The weight of the squared residual.
        directions: If given, the residual's D : H is estimated from two independent sets of this
            many random directions.
        robust: Whether exact errors above the batch's mean count linearly, so that a few samples
            far in the tails do not drown the rest.
        time_points: At how many random times each sample is seen in each block.
        grading: Above 1, crowds those times, and the fixed steps that land on them, towards t = 0.
        emphasis: Times count in proportion to t to this power. Above 0, that favours the end of a
            process that forgets its early errors.

    Examples:
        >>> import cnf
        >>> pde = cnf.FokkerPlanck(lambda t, x: -x, 0.5)
        >>> flow = cnf.CNF(cnf.MLP(2, (16, 16)), 2, solver=cnf.Solver("rk4", steps=4))
        >>> pde.loss(flow, 32).shape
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
        self.drift, self.diffusion = drift, checked_diffusion(diffusion)
        self.stationary = stationary
        self.matching_weight = non_negative_number("matching_weight", matching_weight)
        self.residual_weight = non_negative_number("residual_weight", residual_weight)
        if not self.matching_weight and not self.residual_weight:
            raise ValueError("The loss would be zero; raise matching_weight or residual_weight.")
        if directions is not None and not (stationary or self.residual_weight):
            raise ValueError("directions serve the residual; set residual_weight, or drop them.")
        self.directions = None if directions is None else whole_number("directions", directions)
        self.time_points = whole_number("time_points", time_points)
        if not non_negative_number("grading", grading) >= 1:
            raise ValueError(f"grading must be at least 1, got {grading}.")
        self.grading, self.robust = float(grading), robust
        self.emphasis = non_negative_number("emphasis", emphasis)

    def residual(self, flow: CNF, x: Tensor, t: float | Tensor | None = None) -> Tensor:
        """Return the residual: d log p/dt less what the equation says that it is.

        Args:
            flow: The flow whose density is p. Its derivatives are taken exactly.
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default the flow's end.

        Returns:
            One residual for each point, `(...)`.
        """
        with torch.no_grad():  # The flow checks x and t, and broadcasts them.
            shape = flow.velocity(x, t=t).shape
        lead = shape[: -len(flow.event_shape)]
        t = flow.t1 if t is None else t
        if isinstance(t, Tensor) and t.ndim:
            t = (t[..., 0] if t.ndim > len(lead) else t).expand(lead).reshape(-1)
        x = x.expand(shape).reshape(math.prod(lead), math.prod(flow.event_shape))
        x = x if flow.space is None else flow.space.wrap(x)
        points = _Points(x.unflatten(1, flow.event_shape), t)
        return self._exact_residual(flow, points, coefficients_at(self, *points, order=2)).reshape(
            lead
        )

    def simulate(
        self,
        x: Tensor,
        times: Sequence[float] | Tensor,
        *,
        space: Box | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return paths of dX = b dt + sqrt(2 D) dW, `(times, *x.shape)`, without gradients.

        The method has weak order 2, and each path chooses its own steps.

        Args:
            x: The points at t = 0, `(paths, *event)`.
            times: The times at which to return the paths, in any order.
            space: A box, such as `flow.space`, in which paths wrap round and walls reflect them.
            generator: The source of the noise.

        Raises:
            InputError: If a path runs off to infinity, meets coefficients that are not finite, or
                needs too many steps.
        """
        return sde.simulate(self, x, times, generator, space=space)

    def error_bound(
        self, flow: CNF, n: int = 512, *, generator: torch.Generator | None = None
    ) -> ErrorBound:
        """Bound the flow's error at every time up to its end, without knowing the true density.

        It integrates the flow's residual and its velocity's miss along simulated paths. If
        `stationary`, they start from the flow and run for as long as they take to decorrelate.

        Args:
            flow: The flow whose density is judged.
            n: The number of paths.
            generator: The source of the paths and of their times.
        """
        return error_bound(self, flow, whole_number("n", n, least=2), generator)

    def loss(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return the mean loss of fresh samples.

        Args:
            flow: The flow whose density is p.
            n: The number of samples; at least 2 if `stationary`.
            generator: The source of the samples, the times and any directions.
        """
        return self.losses(flow, n, generator=generator).mean()

    def losses(self, flow: CNF, n: int, *, generator: torch.Generator | None = None) -> Tensor:
        """Return each sample's loss, `(n,)`, averaged over its times.

        Args:
            flow: The flow whose density is p.
            n: The number of samples; at least 2 if `stationary`.
            generator: The source of the samples, the times and any directions.
        """
        return self._losses(flow, Batch(n, generator, learns_equation=torch.is_grad_enabled()))

    @trusted_times()
    def _losses(self, flow: CNF, batch: Batch) -> Tensor:
        if self.stationary:
            return self._stationary_losses(flow, batch)
        times, time_weights = self._times(flow, batch.generator)
        samples = self._samples(flow, batch, times)
        (x, t), score = samples.points, samples.score
        terms = coefficients_at(self, *samples.points, order=2 if self.residual_weight else 1)
        rate = None
        if self.residual_weight:
            velocity, divergence = flow.velocity_and_divergence(x, t=t)
            velocity = velocity.flatten(1)
            rate = -divergence - (velocity * score).sum(1)  # The continuity equation.
        else:
            velocity = flow.velocity(x, t=t).flatten(1)
        wanted = terms.velocity(score)
        losses = self.matching_weight * self._pseudo_huber(
            (velocity - wanted).square().sum(1), batch
        )
        if rate is not None:
            squares = self._residuals(flow, samples, terms, rate, batch)[1]
            losses = losses + self.residual_weight * squares
        return (losses.reshape(-1, len(time_weights)) * time_weights).mean(1)

    def _validation_losses(self, flow: CNF, n: int, generator: torch.Generator) -> Tensor:
        return self.losses(flow, n, generator=generator)

    def _jobs(self, *, training: bool) -> tuple[Job, ...]:
        differentiated = training and (bool(self.residual_weight) or not self.stationary)
        jobs = [Job("transport", gradients=differentiated)]
        if self.stationary or self.residual_weight:  # In few dimensions, transport serves instead.
            jobs.append(Job("jets", gradients=differentiated))
        if self.stationary and self.matching_weight:
            jobs.append(Job("log_prob", gradients=training))
        return tuple(jobs)

    def _loss_scale(self, loss: float) -> float:
        return 10 * max(abs(loss), 1e-6)

    def _stationary_losses(self, flow: CNF, batch: Batch) -> Tensor:
        whole_number("n", batch.size, least=2)
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(self.residual_weight)):
            samples = self._samples(flow, batch, None)
            terms = coefficients_at(self, *samples.points, order=2)
            residuals, squares = self._residuals(flow, samples, terms, 0.0, batch)
        losses = self.residual_weight * squares
        if not self.matching_weight:
            return losses
        # The equation lowers log p at the rate of this residual. The square's own gradient is
        # content with densities that leak away to wherever the drift is flat.
        log_prob = flow.log_prob(samples.points.x.detach())
        surrogate = batch.score_function_surrogate(residuals, log_prob)
        squares, residuals = squares.detach(), residuals.detach()
        if batch.learns_equation and (change := self._residuals_change(flow, samples)) is not None:
            if self.directions is None:
                squares = self._pseudo_huber((residuals + change).square(), batch)
            else:
                squares = squares + 2 * residuals * change
        return losses + self.matching_weight * (squares + surrogate)

    def _residuals_change(self, flow: CNF, samples: _Samples) -> Tensor | None:
        """Return zeros with the residuals' gradient in the coefficients' own parameters, if any."""
        points, score = _Points(samples.points.x.detach(), samples.points.t), samples.score.detach()
        terms = coefficients_at(self, *points, order=2)
        if not (terms.drift.requires_grad or terms.diffusion.values.requires_grad):
            return None
        diffusion, curvature = terms.diffusion, score.new_zeros(())
        if samples.hessian is not None:
            curvature = diffusion.contract(samples.hessian.detach())
        elif self.directions is None or diffusion.values.requires_grad:
            with torch.no_grad():
                exact = flow.directional_derivatives(points.x, curvature=diffusion.curvature)
            score, curvature = exact.first, diffusion.contract_rows(exact.second)
        found = self._first_order_terms(terms, score, 0.0) - curvature
        return found - found.detach()

    def _samples(self, flow: CNF, batch: Batch, times: Tensor | None) -> _Samples:
        """Follow fresh samples through `times`, `(blocks, times)`, or else to the flow's end.

        Rows run through one sample's times, then the next's. Fixed steps land on the times, so
        times that are drawn afresh leave no grid whose error a flow could learn.
        """
        exact = (self.stationary or bool(self.residual_weight)) and self.directions is None
        carried = exact and math.prod(flow.event_shape) <= _MOST_CARRIED_DIMENSIONS
        z = batch.base_points(flow)
        path = flow.transport(z, [flow.t1] if times is None else times, hessian=carried)
        t = z.new_full((len(z),), flow.t1) if times is None else times.flatten().repeat(len(z))

        def in_rows(part: Tensor) -> Tensor:
            return part.transpose(0, 1).flatten(0, 1)

        hessian = None if path.hessian is None else in_rows(path.hessian)
        return _Samples(_Points(in_rows(path.x), t), in_rows(path.score).flatten(1), hessian)

    def _residuals(
        self,
        flow: CNF,
        samples: _Samples,
        terms: Coefficients,
        rate: Tensor | float,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        """Return the residuals at the samples and their squares, or unbiased estimates of both."""
        at_walls = self._wall_sources(flow, samples.points)
        if self.directions is None and samples.hessian is None:
            residuals = self._exact_residual(flow, samples.points, terms) + at_walls
            return residuals, self._pseudo_huber(residuals.square(), batch)
        rest = self._first_order_terms(terms, samples.score, rate) + at_walls
        if samples.hessian is not None:
            residuals = rest - terms.diffusion.contract(samples.hessian)
            return residuals, self._pseudo_huber(residuals.square(), batch)
        one, other = rest - self._random_curvatures(flow, samples.points, terms.diffusion, batch)
        return (one + other) / 2, one * other

    def _pseudo_huber(self, squares: Tensor, batch: Batch) -> Tensor:
        """Return the pseudo-Huber loss, in which errors beyond the batch's mean count linearly."""
        if not self.robust:
            return squares
        scale = batch.group.mean((squares + 1e-20).sqrt())
        return 2 * squares / (1 + (1 + squares / scale**2).sqrt())

    def _times(self, flow: CNF, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Draw stratified times, `(blocks, time_points)`, and give their weights."""
        like, blocks = flow.base_samples(0, generator=generator), len(flow.blocks)
        even = like.new_empty(blocks, self.time_points).uniform_(generator=generator)
        even = (even + torch.arange(self.time_points, device=like.device)) / self.time_points
        graded = torch.cat([even[:1] ** self.grading, even[1:]])
        spacing = torch.cat(
            [self.grading * even[:1] ** (self.grading - 1), torch.ones_like(even[1:])]
        )
        if all(knot == flow.t1 * k / blocks for k, knot in enumerate(flow.knots, 1)):
            progress = (torch.arange(blocks, device=like.device)[:, None] + graded) / blocks
        else:
            edges = torch.stack(
                [like.new_full((1,), t / flow.t1) for t in (0, *flow.knots, flow.t1)]
            )
            shares = edges.diff(dim=0)
            progress, spacing = edges[:-1] + shares * graded, spacing * shares * blocks
        weights = spacing * (1 + self.emphasis) * progress**self.emphasis
        return (progress * flow.t1).clamp(max=flow.t1), weights.flatten()

    def _local_errors(self, flow: CNF, x: Tensor, t: float | Tensor) -> Tensor:
        """Return the residual and Girsanov's rate at points `(batch, *event)`, as `(batch, 2)`.

        Both are NaN where the density is zero.
        """
        points = _Points(x, t)
        with tolerating(1):
            terms = coefficients_at(self, *points, order=2)
        log_prob, score, second, rate = flow.directional_derivatives(
            x, curvature=terms.diffusion.curvature, t=t
        )
        assert rate is not None
        miss = flow.velocity(x, t=t).flatten(1) - terms.velocity(score)
        residual = self._first_order_terms(terms, score, rate)
        residual = (
            residual - terms.diffusion.contract_rows(second) + self._wall_sources(flow, points)
        )
        found = torch.stack([residual, terms.diffusion.inverse_square(miss) / 4], 1)
        return found.masked_fill((log_prob == -math.inf)[:, None], math.nan)

    def _wall_sources(self, flow: CNF, points: _Points) -> Tensor | float:
        def wanted(x: Tensor, t: float | Tensor) -> Tensor:
            with tolerating(1):
                terms = coefficients_at(self, x, t, order=1)
                return terms.velocity(flow.score(x, t=t).flatten(1))

        return wall_sources(flow, *points, wanted, stationary=self.stationary)

    def _exact_residual(self, flow: CNF, points: _Points, terms: Coefficients) -> Tensor:
        _, score, second, rate = flow.directional_derivatives(
            points.x, curvature=terms.diffusion.curvature, t=points.t
        )
        assert rate is not None
        return self._first_order_terms(terms, score, rate) - terms.diffusion.contract_rows(second)

    def _first_order_terms(
        self, terms: Coefficients, score: Tensor, rate: Tensor | float
    ) -> Tensor:
        """Return the residual but for -D : H."""
        drift, divergence, diffusion = terms
        carried = drift - diffusion.times(score) - 2 * diffusion.drift
        rest = divergence + (carried * score).sum(1) - diffusion.drift_divergence
        return rest + (0 if self.stationary else rate)

    def _random_curvatures(
        self, flow: CNF, points: _Points, diffusion: Diffusion, batch: Batch
    ) -> Tensor:
        """Return two independent estimates of D : H, whose product is an unbiased square."""
        x, t = points

        def along(directions: Tensor) -> Tensor:
            directions = directions.reshape(-1, *x.shape)
            return flow.directional_derivatives(x, directions, curvature="each", t=t).second

        signs = _signs(2 * (self.directions or 1), x.flatten(1), batch)
        if diffusion.values.ndim == 2 and not diffusion.values.requires_grad:
            curvatures = along(diffusion.values.sqrt() * signs)
        else:
            # v'HDv by polarisation, since a root of D has no derivative where D is singular.
            pushed = diffusion.times(signs)
            size = pushed.detach().abs().amax(-1, keepdim=True).sqrt()
            size = size.masked_fill(size == 0, 1)
            directions = torch.cat([size * signs + pushed / size, size * signs - pushed / size])
            plus, minus = along(directions).chunk(2, 1)
            curvatures = (plus - minus) / 4
        return curvatures.unflatten(1, (2, -1)).mean(2).T


def _signs(count: int, x: Tensor, batch: Batch) -> Tensor:
    """Draw random signs for the whole batch, and return this process's, `(count, *x.shape)`."""
    whole = x.new_empty(batch.size, len(x) // batch.share_size, x.shape[1])
    return batch.group.share(Hutchinson(count).draw(whole, batch.generator), 1).flatten(1, 2)
