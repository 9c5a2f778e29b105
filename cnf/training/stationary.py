"""A stationary density: simulated particles find its mass, and the exact residual polishes it."""

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal

from cnf.calculus.algebra import add
from cnf.calculus.directions import as_jet
from cnf.calculus.jet import Jet, Value
from cnf.errors import InputError
from cnf.fields.box import Bounds, Box, closed_axes
from cnf.fields.chart import Chart
from cnf.fields.taped_mlp import TapedMLP, as_mlp
from cnf.flow.bases import base_log_prob
from cnf.flow.boxed_base import BoxedBase
from cnf.flow.data_space import DataSpace
from cnf.flow.model import CNF
from cnf.flow.transforms import ColumnTransform
from cnf.objectives.collocation import stationary_current, stationary_residual
from cnf.objectives.equilibrium import equilibrate
from cnf.objectives.error_bound import bounds_of
from cnf.training import distributed
from cnf.training.base import Fitted
from cnf.training.gauss_newton import GaussNewtonTrainer, count_weights

_PARTICLES, _CHECKED = 20_000, 2048
_ROUND = 5  # steps between two validations
_LIKELIHOOD_DAMPING = 0.1  # With less, the natural gradient fits the batch and stiffens the field.
_LEAST_GAIN = 3e-3  # nats in a round, below which likelihood has done its part
_BLUR = 0.3  # of the density's own width, so that the polish reaches beyond the particles
_AIM = 2e-3  # the residual, over the time in which particles forget their start
_MOST_SOLVER_STEPS = 24
_BASE_WIDTHS = (1.0, 1.15, 1.3, 1.5, 2.0, 3.0, 5.0)
_FARTHEST_PARTICLE = 4.5  # widths of the base


class _Whitening(NamedTuple):
    """The coordinates y in which the particles are white. The saved flow gets them in two parts."""

    transform: ColumnTransform
    """The part for the open coordinates, in float64."""
    chart: Chart
    """The part for a box's closed ones."""
    whole: ColumnTransform
    y: Tensor
    base: Any
    """A `BoxedBase` in y, or `None` for the standard normal."""


class StationaryTrainer(GaussNewtonTrainer):
    """Fits particles by the natural gradient of their likelihood, and then the residual."""

    _STATE = (
        *GaussNewtonTrainer._STATE,
        *("particles", "memory", "blur", "best", "losses", "_best_step"),
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.best, self._best_step, self.solver_steps = self.weights, 0, 3
        self.particles: Tensor | None = None
        self.memory = 1.0
        """The time in which the particles forgot their start, or else the longest that they ran."""
        self.blur: Tensor | None = None
        """The noise on the particles, once the polish has begun."""
        self.losses: list[float] = []
        """The validation losses of this phase and this width."""
        self._whitened: _Whitening | None = None

    @property
    def best_step(self) -> int:
        return self._best_step

    def fitted(self) -> Fitted:
        whitening, space = self._whitening(), self.start.space
        block = as_mlp(self.best, whitening.chart, 0.0, self.start.t1, space)
        if whitening.base is None:
            return Fitted([block], 1.0, whitening.transform)
        centre, scales = whitening.chart.centre, whitening.chart.root.diagonal()
        base = centre.tolist(), (scales * whitening.base.inner.scale).tolist()
        return Fitted([block], float(scales.min()), whitening.transform, base)

    def _cauchy_scale(self, usual: float) -> float:
        return 16.0 * usual

    def _progress(self) -> tuple[float, str]:
        phase = "fitting the particles" if self.blur is None else "polishing"
        done = self.work / max(self.work + self._work_left(), self.work, 1e-9)
        return done, "simulating" if self.particles is None else f"step {self.step:,}, {phase}"

    def _round(self, work_left: float) -> bool:
        if self.particles is None:
            self._simulate()
            return False
        polishing, cost = self.blur is not None, self._cost()
        step = self._polish if polishing else self._fit_particles
        steps = min(_ROUND, max(int(work_left / cost), 1))
        trained = sum(step() for _ in range(steps)) / steps
        self.work, work_left = self.work + (steps + 1) * cost, work_left - (steps + 1) * cost
        loss, gap = distributed.from_leader(self.group, self._validate)
        if loss < min(self.losses, default=math.inf):
            self.best, self._best_step = self.weights, self.step
        self.losses.append(loss)
        self.log_round(trained, loss, gap, polishing=int(polishing))
        if not gap <= (loss / 4 if polishing else 0.01):
            self.solver_steps = min(math.ceil(1.25 * self.solver_steps), _MOST_SOLVER_STEPS)
        if polishing:
            self._widen_if_stalled(work_left)
            return work_left < cost or loss < (_AIM / self.config.train.effort) ** 2
        stalled = min(self.losses[:-2], default=math.inf) - min(self.losses) < 2 * _LEAST_GAIN
        if stalled or self.work > work_left / 2:
            self._begin_polish()
        return work_left < cost

    def _simulate(self) -> None:
        def run() -> tuple[Any, ...]:
            x = self.start.sample(_PARTICLES, t=0.0, generator=self.generator)
            bounds = bounds_of(self.start)
            found = equilibrate(
                self.pde, x, self.start.t1, self.generator, bounds=bounds, space=self.start.space
            )
            return found.particles.cpu(), found.span, self.generator.get_state()

        particles, self.memory, state = distributed.from_leader(self.group, run)
        self.particles = particles.to(self.like.device)
        self.generator.set_state(state)

    def _whitening(self) -> _Whitening:
        if self._whitened is None:
            assert self.particles is not None
            self._whitened = _whitening_of(self.particles, self.start, self.like)
            self.embedding = self._whitened.chart.embedding(self.start.space)
        return self._whitened

    def _log_prob(self, field: TapedMLP, y: Value, steps: int) -> Value:
        """Return log p in the whitened coordinates."""
        z, change = field.to_start(y, steps)
        return add(base_log_prob(self._whitening().base, z, (y.shape[1],)), change)

    def _batch(self) -> Tensor:
        """Return this process's share of some particles. The first are kept for validation."""
        y = self._whitening().y[_CHECKED:]
        count = min(self._batch_size(), len(y))
        chosen = y[self.pick(len(y), count)]
        if self.blur is None:
            return chosen
        noise = y.new_empty(count, y.shape[1]).normal_(generator=self.generator)
        return chosen + self.blur * self.group.share(noise)

    def _batch_size(self) -> int:
        least = (3 if self.blur is None else 1.5) * count_weights(self.weights)
        return self.config.train.batch_size or max(int(least), 768)

    def _cost(self) -> float:
        rows = 1 if self.blur is None else (self.like.shape[1] + 2) / 2
        return self.step_cost(self.weights, self._batch_size(), 1, rows)

    def _fit_particles(self) -> float:
        """Take a step of Fisher scoring: Gauss-Newton on log p, with every residual -1."""
        y, field = self._batch(), self.field(self.weights, recording=True)
        log_prob = self._log_prob(field, y, self.solver_steps)[:, None]

        def loss_at(weights: dict[str, Tensor]) -> float:
            # With finer steps, a move that only exploits the solver's error is no gain.
            return -self.mean(self._log_prob(self.field(weights), y, 2 * self.solver_steps))

        self.damping = max(self.damping, _LIKELIHOOD_DAMPING)
        ones = torch.ones_like(log_prob)
        return self.damped_step(
            field.tape.jacobian(log_prob), -ones, loss_at(self.weights), loss_at
        )

    def _begin_polish(self) -> None:
        self.weights, y = self.best, self._whitening().y[:_CHECKED].clone().requires_grad_()
        log_prob = self._log_prob(self.field(self.weights), y, self.solver_steps)
        (score,) = torch.autograd.grad(log_prob.sum(), y)
        self.blur = _BLUR / (1.25 * score.abs().nan_to_num(0, 0, 0).mean(0)).clamp(min=1)
        self.losses = [distributed.from_leader(self.group, self._validate)[0]]
        self.damping = self.losses[0] if math.isfinite(self.losses[0]) else 1.0

    def _polish(self) -> float:
        return self.least_squares_step(partial(self._residuals, self._batch(), self.solver_steps))

    def _residuals(self, y: Tensor, steps: int, field: TapedMLP) -> Tensor:
        """Return how much the equation would change log p while particles forget their start."""
        space = DataSpace(copy.deepcopy(self._whitening().whole).to(y), (y.shape[1],))

        def log_prob(x: Jet) -> Value:
            with torch.no_grad():
                count = len(x.first)
                point, log_det = (as_jet(part, x.frame, count) for part in space.to_flow(x)[:2])
            return self._log_prob(field, point, steps) - log_det

        x, normals, box = space.to_data(y).detach(), None, self.start.space
        if box is not None:  # A point that the blur took past a wall is held to that wall's rule.
            ends, scales = Bounds(box, x), self._whitening().chart.root.diagonal().to(x)
            x, normals = ends.confined(x), (ends.walled & ends.beyond(x)) / scales
        arguments = self.pde, self.start.t1, x, log_prob
        # On a line, the residual is blind to a current from one end to the other.
        if y.shape[1] == 1 and not (box and box.periodic[0]):
            return math.sqrt(self.memory) * stationary_current(*arguments)[:, None]
        return self.memory * stationary_residual(*arguments, normals)[:, None]

    @torch.no_grad()
    def _validate(self) -> tuple[float, float]:
        """Return this phase's loss on fixed points with finer steps, and what those changed."""
        y, field, steps = (
            self._whitening().y[:_CHECKED],
            self.field(self.weights),
            self.solver_steps,
        )
        if self.blur is None:
            coarse, fine = (self._log_prob(field, y, each) for each in (steps, 2 * steps))
            return -float(fine.mean()), float((coarse - fine).abs().mean())
        y = y[::2] + self.blur * y[1::2]  # Whitened particles serve as fixed noise.
        coarse, fine = (self._residuals(y, each, field) for each in (steps, 2 * steps))
        sizes = torch.cat([fine, coarse - fine], 1).abs()
        loss, gap = self.losses_of(sizes[sizes.isfinite().all(1)].T)
        return loss, gap

    def _widen_if_stalled(self, work_left: float) -> None:
        recent, earlier = self.losses[-3:], self.losses[:-3]
        stalled = len(earlier) > 1 and min(recent) > 0.6 * min(earlier)
        if stalled and work_left > 60 * self._cost() and (wider := self.wider()):
            self.weights, self.losses = wider, [min(self.losses)]


def _whitening_of(particles: Tensor, start: CNF, like: Tensor) -> _Whitening:
    x, space, dim = particles.cpu().double(), start.space, particles.shape[1]
    lower, upper = (getattr(start.transform, k, None) for k in ("lower", "upper"))
    try:
        transform = ColumnTransform.fit(x, lower=lower, upper=upper, whiten=True, space=space)
    except ValueError as error:
        raise InputError(
            f"The simulated particles have no density ({str(error).rstrip('.')}); "
            "check that the noise reaches every coordinate."
        ) from None
    whole, centre, scales = copy.deepcopy(transform), x.new_zeros(dim), x.new_ones(dim)
    if space is not None:
        ends = Bounds(space, x)
        centre = ends.mean(x, x.new_full((len(x),), 1 / len(x))) * ends.closed
        x = torch.where(ends.periodic, centre + ends.shortest(x - centre), x)
        scales = x.std(0).where(ends.closed, 1)
        whole.shift += centre
        whole.scale *= scales
    parts = centre, 0 * centre, scales.diag(), (1 / scales).diag()
    chart, y = Chart(*(part.to(like.device) for part in parts)), whole.inv(x).to(like)
    embedding = chart.embedding(space)
    return _Whitening(transform, chart, whole, y, embedding and _likeliest_base(embedding.box, y))


def _likeliest_base(box: Box, y: Tensor) -> BoxedBase:
    """Return the folded normal about 0 that suits whitened points. It may be all but uniform."""
    scales = y.new_ones(box.dim)

    def base(scales: Tensor) -> BoxedBase:
        return BoxedBase(Normal(0 * scales, scales, validate_args=False), box, (box.dim,))

    for axis in closed_axes(box):
        # A tail that is heavier than a normal's cannot be made from one that ends before it.
        least = min(float(y[:, axis].abs().max()) / _FARTHEST_PARTICLE, _BASE_WIDTHS[-1])
        widths = [width for width in _BASE_WIDTHS if width >= least]
        trials = [scales.index_fill(0, y.new_tensor(axis).long(), width) for width in widths]
        scales = max(
            trials, key=lambda trial: float(base(trial).flat_log_prob(y[:_CHECKED]).mean())
        )
    return base(scales)
