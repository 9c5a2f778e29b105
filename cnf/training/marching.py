"""Marching in time: fit one short block of a Fokker-Planck flow, freeze it, and go on.

A cloud of points carries the density's exact scores from block to block, so an error cannot hide
behind later times, and a block costs the same however long the past is. docs/method.md has the rule
for the blocks' lengths and widths.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cnf.calculus.user_functions import tolerating
from cnf.calculus.weight_jacobian import Matrices
from cnf.fields.chart import Chart, Progress
from cnf.fields.taped_mlp import TapedMLP, as_mlp
from cnf.flow.bases import base_derivatives, base_log_prob
from cnf.flow.data_space import DataSpace
from cnf.objectives.collocation import matching_velocity
from cnf.objectives.sde import Paths
from cnf.training import distributed
from cnf.training.base import Fitted
from cnf.training.gauss_newton import GaussNewtonTrainer, count_weights, geometric_mean

_CLOUD, _CHECKED = 8192, 1024
# The cloud is wider than the density and its weights undo only part of that, so tails are fitted.
_WIDENING, _WEIGHT_POWER = 0.7, 0.35
_AIM = 0.012  # the displacement, in the density's own widths, that all blocks together may miss by
_FEWEST_BLOCKS, _USUAL_BLOCKS = 6, 32
_MOST_STEPS = 30  # of Levenberg-Marquardt, in a block
_STEPS_TO_WIDEN = 24  # A wider network pays only if each block can still afford so many.
_MOST_SOLVER_STEPS = 4
_TREND = 4  # blocks
_CLOSE = 0.02  # of the density's width
_AFFINE_PULL = 0.05  # of the way, in a step
_STRAY = 100  # times the typical miss


class OpenBlock(NamedTuple):
    """The block that is being fitted, with the cloud at its start in its own coordinates."""

    span: float
    chart: Chart
    y: Tensor
    score: Tensor
    metric: Tensor
    """The root of the Fisher information. By it, half a displacement's square is its KL."""


class _Errors(NamedTuple):
    """A block's mean squared miss on fresh points, in three parts."""

    steady: float
    """What stays along a path, which a wider network lowers."""
    varying: float
    """What changes along a path, which a shorter block lowers."""
    solver: float
    """What more solver steps would change."""


class MarchingTrainer(GaussNewtonTrainer):
    """Solves an evolving equation from its base, one block a round."""

    _STATE = (
        *GaussNewtonTrainer._STATE,
        *("blocks", "t", "span", "z", "score", "importance", "mean_velocity", "scale"),
    )
    _STARTING_ODDS = 1 / 3  # the work that a quick start may take, against the rest
    _LEAST_GROWTH = 0.05  # of the time, in each of its blocks

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.t1 = self.start.t1
        self.blocks: list[dict[str, Any]] = []
        self.t, self.scale = 0.0, math.inf
        self.z, self.score, self.importance = self._first_cloud()
        self.mean_velocity, self.first_span = self._first_pace()
        self.span = self.first_span
        # Fewer leave noise in the weights, which the carried scores hand on to every later block.
        self._fewest_steps = 4 if self.like.shape[1] < 4 else 8
        self._stops = [*self._switches(), self.t1]

    @property
    def best_step(self) -> int:
        return int(self.log[-1]["step"] or 0) if self.log else 0

    def fitted(self) -> Fitted:
        """Return the blocks so far. If they fall short of the end, the flow rests from there on."""
        saved = partial(as_mlp, space=self.start.space)
        blocks = [saved(b["weights"], Chart(*b["chart"]), *b["times"]) for b in self.blocks]
        if self.t < self.t1:
            rest = self.weights | {k: torch.zeros_like(self.weights[k]) for k in ("last", "affine")}
            blocks.append(saved(rest, self._block(0.0).chart, self.t, self.t1))
        return Fitted(blocks, min(self.scale, float(self.z.std(0).min())))

    def doubts(self) -> list[str]:
        if self.t >= self.t1:
            return []
        return [f"The marching got to t = {self.t:.3g} of {self.t1:g}, and the flow rests there."]

    def _cauchy_scale(self, usual: float) -> float:
        # Scores that the flow has stretched into noise must not steer the next block. But while
        # the fit is close, the largest misses are those of a tail that is hard to fit.
        return max(4 * usual, min(30 * usual, _CLOSE))

    def _progress(self) -> tuple[float, str]:
        return self.t / self.t1, f"t = {self.t:.3g}, block {len(self.blocks) + 1}"

    def _round(self, work_left: float) -> bool:
        """Fit the next block. Keep it and move the cloud on, or else halve it for another try."""
        if work_left <= 0 and self.step:
            return True
        cost, rest = self._cost(), self.t1 - self.t
        # A quick start needs short blocks whatever they cost. Later ones must reach the end.
        starting = self.work < self._STARTING_ODDS * work_left
        shortest = rest * (self._fewest_steps + 3) * cost / max(work_left, cost)
        shortest = min(shortest, rest)
        if starting:
            shortest = min(shortest, max(self.first_span / 1000, self.t * self._LEAST_GROWTH))
        stop = next(t for t in self._stops if t > self.t)
        span = (stop - self.t) / max(
            math.ceil((stop - self.t) / max(self.span, shortest) - 1e-9), 1
        )
        to_come = rest / max(span, min(self.span, rest))
        if starting and self._is_speeding_up(span):
            to_come = min(to_come, _USUAL_BLOCKS)
        afforded = work_left / to_come / cost - 2
        steps = min(max(afforded, self._fewest_steps) * (1 if self.blocks else 2), _MOST_STEPS)

        self._rescale(self.span, span)
        before, block = self.weights, self._block(span)
        self.embedding = block.chart.embedding(self.start.space)
        aim = (_AIM / self.config.train.effort * max(span / self.t1, 1 / _USUAL_BLOCKS)) ** 2
        fitted = self._to_fit(block)
        loss = self._fit(fitted, round(min(steps, max(work_left / cost, 1))), aim)
        errors = distributed.from_leader(self.group, partial(self._errors, fitted, self._probe()))
        self.work += cost
        tolerable, in_time = max(aim, errors.steady), errors.varying + errors.solver
        if not in_time <= 30 * tolerable and span / 2 > shortest:
            self.weights = self.weights if math.isfinite(in_time) else before
            self._rescale(span, span / 2)
            return False
        if not math.isfinite(in_time + errors.steady):
            return True
        self._freeze(block, stop if span == stop - self.t else self.t + span)
        self.log_round(loss, errors.steady + errors.varying, errors.solver, time=self.t)
        self._adapt(span, errors, aim, afforded)
        return self.t == self.t1

    def _is_speeding_up(self, span: float) -> bool:
        """Say whether blocks have been getting longer, or if it is too early to tell."""
        if len(self.blocks) < _TREND:
            return True
        start, end = self.blocks[-_TREND]["times"]
        return span > 1.5 * (end - start)

    def _to_fit(self, block: OpenBlock) -> OpenBlock:
        """Return the block with the scores that it is fitted to. The cloud keeps its own."""
        return block

    def _fit(self, block: OpenBlock, steps: int, aim: float) -> float:
        self.damping, loss, iterates = math.inf, math.nan, []
        for _ in range(steps):
            rows, progress = self._draw(self._batch_size())
            residuals = partial(self._weighted_miss, block, rows, progress)
            if self.damping == math.inf:  # Begin with a damping that suits this block's loss.
                sizes = residuals(self.field(self.weights)).norm(dim=1)
                self.damping = max(geometric_mean(sizes, self.group) ** 2 / 6, 1e-10)
            loss = self.least_squares_step(residuals, self._null_space_move(block))
            self.work += self._cost()
            if loss < aim / 2:
                return loss
            iterates.append(self.weights)
        self._average_iterates(block, iterates)
        return loss

    @torch.no_grad()
    def _null_space_move(self, block: OpenBlock) -> Matrices:
        """Return a move of the affine part towards the best linear fit of the whole velocity.

        Beyond the cloud, only that part acts. A slope left from an earlier time, which the hidden
        units cancel inside, would there crush the tails or blow them up.
        """
        y, velocity = self.field(self.weights).inputs_and_outputs(0.5, block.y)
        y, shares = y - self._average(y.double()).to(y), self._shares()[:, None].to(y)
        slope, count = (velocity * shares).T @ y, y.shape[1]
        if self.embedding is not None:  # Outside a box, the inputs are white.
            slope = slope @ _symmetric_powers((y * shares).T @ y, [-1.0], 0.1)[0]
        move = torch.zeros_like(self.weights["affine"])
        move[:, :count] = _AFFINE_PULL * (slope - self.weights["affine"][:, :count])
        return {"affine": move}

    @torch.no_grad()
    def _average_iterates(self, block: OpenBlock, iterates: list[Matrices]) -> None:
        """Take the mean of the last steps' weights if it does better, as on noisy scores."""
        residuals = partial(self._weighted_miss, block, *self._draw(2 * self._batch_size()))
        counts = sorted({1, math.ceil(len(iterates) / 2), max(len(iterates) - 1, 1)})
        means = [
            {name: torch.stack([w[name] for w in iterates[-n:]]).mean(0) for name in self.weights}
            for n in counts
        ]
        sizes = [
            geometric_mean(residuals(self.field(mean)).norm(dim=1), self.group) for mean in means
        ]
        self.weights = means[sizes.index(min(sizes))]

    def _adapt(self, span: float, errors: _Errors, aim: float, afforded: float) -> None:
        """Choose the next block's solver steps, length and width from this one's errors."""
        miss, tolerable = errors.steady + errors.varying, max(aim, errors.steady / 50)
        wanted = span * (tolerable / max(errors.varying, 1e-300)) ** 0.2
        if miss > aim:  # A long block hides a poor fit, whose steady error then excuses its length.
            wanted = min(wanted, self.t1 / _USUAL_BLOCKS)
        if errors.varying > aim:  # Still more blocks would each get too few steps.
            wanted = max(wanted, min(span * self._fewest_steps / max(afforded, 1), span))
        if errors.solver > max(aim, miss) / 10 and self.solver_steps < _MOST_SOLVER_STEPS:
            self.solver_steps += 1
        elif errors.solver > max(aim, miss) / 10:
            wanted = min(wanted, 0.8 * span)
        elif self.solver_steps > 1:
            fewer = errors.solver * (self.solver_steps / (self.solver_steps - 1)) ** 8
            self.solver_steps -= fewer < max(aim, miss) / 30
        self._rescale(span, min(max(wanted, 0.6 * span), 1.6 * span, self.t1 / _FEWEST_BLOCKS))
        if errors.steady > 4 * aim and afforded > _STEPS_TO_WIDEN:
            self.weights = self.wider() or self.weights

    def _rescale(self, span: float, wanted: float) -> None:
        """Make the next block `wanted` long, and keep the velocity of one that is `span` long."""
        self.span = wanted
        self.weights = self.weights | {
            k: self.weights[k] * wanted / span for k in ("last", "affine")
        }

    def _weighted_miss(
        self, block: OpenBlock, rows: Tensor, stop: Tensor, field: TapedMLP
    ) -> Tensor:
        miss = self._miss(block, rows, stop, field, self.solver_steps)
        return miss * self._emphasis(rows)[:, None]

    def _miss(
        self, block: OpenBlock, rows: Tensor, stop: Tensor, field: TapedMLP, steps: int
    ) -> Tensor:
        """Return the field's velocity less the equation's, as a displacement over the block."""
        y, score = field.transport(block.y[rows], block.score[rows], stop, steps)
        return self._miss_at(block, stop, y, score, field)

    def _miss_at(
        self, block: OpenBlock, stop: Progress, y: Tensor, score: Tensor, field: TapedMLP
    ) -> Tensor:
        chart = Chart(*(part.to(y) for part in block.chart))
        wanted = self._wanted(
            self.t + stop * block.span, chart.to_flow(stop, y), score @ chart.inverse.T
        )
        aimed = (block.span * wanted - chart.travel) @ chart.inverse
        return (field.velocity(stop, y) - aimed) @ block.metric

    def _wanted(self, t: Progress, z: Tensor, score: Tensor) -> Tensor:
        """Return the equation's velocity in the flow's space, from points and scores there."""
        t = t[:, 0] if isinstance(t, Tensor) else t
        if self.start.transform is None:
            return matching_velocity(self.pde, t, z, score)
        space = DataSpace(self.start.transform, (z.shape[1],))  # It maps each coordinate alone.
        x, _, score = space.push_derivatives(z, z.new_zeros(len(z)), score)
        return matching_velocity(self.pde, t, x, score) / space.push(z, torch.ones_like(z))

    def _probe(self) -> Tensor:
        """Draw the whole of a batch to check a block on."""
        order = torch.randperm(len(self.z), generator=self.generator, device=self.z.device)
        return order[:_CHECKED]

    @torch.no_grad()
    def _errors(self, block: OpenBlock, rows: Tensor) -> _Errors:
        """Follow fresh points to three times, with twice the solver steps of the fit."""
        field, weights = self.field(self.weights), self._emphasis(rows)
        stops = self.like.new_tensor([1 / 6, 1 / 2, 0.99]).repeat_interleave(len(rows))[:, None]
        fine = self._miss(block, rows.repeat(3), stops, field, 2 * self.solver_steps)
        fine = fine.unflatten(0, (3, -1))
        coarse = self._miss(block, rows, stops[-len(rows) :], field, self.solver_steps)
        steady = fine.mean(0)
        parts = [steady, (fine - steady).square().mean(0).sqrt(), coarse - fine[-1]]
        sizes = torch.stack(parts).norm(dim=2) * weights
        sizes = sizes[:, sizes.isfinite().all(0)]
        if sizes.shape[1] < 0.98 * len(rows):
            return _Errors(math.inf, math.inf, math.inf)
        return _Errors(*self.losses_of(sizes))

    @torch.no_grad()
    def _freeze(self, block: OpenBlock, end: float) -> None:
        """Keep the block, and carry the cloud to its end."""
        field, chart = self.field(self.weights), block.chart
        y, score = field.transport(block.y, block.score, 1.0, 2 * self.solver_steps)
        sound = self._sound(block, y, score, field)
        self.scale = min(self.scale, float(chart.root.norm(dim=0).min()))
        self.blocks.append({"weights": self.weights, "chart": list(chart), "times": [self.t, end]})
        self.t, self.importance = end, self.importance[sound]
        self.z = chart.to_flow(1.0, y[sound].double())
        self.score = score[sound].double() @ chart.inverse.T
        # The next chart moves with the cloud, so that much of the velocity leaves the weights.
        drift, halfway = (self._travel(field.velocity(when, y[sound])) for when in (1.0, 0.5))
        self.mean_velocity = (chart.travel + drift @ chart.root) / block.span
        affine = self.weights["affine"].clone()
        affine[:, self.weights["first"].shape[1]] -= halfway
        self.weights = self.weights | {"affine": affine}
        self._arrived(field, y[sound], sound)
        distributed.broadcast(self.group, [self.z, self.score, self.mean_velocity])

    def _sound(self, block: OpenBlock, y: Tensor, score: Tensor, field: TapedMLP) -> Tensor:
        """Say which points to keep. One that the fit has given up would take the chart with it."""
        misses = self._miss_at(block, 1.0, y, score, field).norm(dim=1)
        return misses < max(_STRAY * geometric_mean(misses), 1)

    def _arrived(self, field: TapedMLP, y: Tensor, kept: Tensor) -> None:
        """Do what else is due when the `kept` points have reached y, at a block's end."""

    def _travel(self, velocities: Tensor) -> Tensor:
        """Return the part of the cloud's velocities that a chart follows."""
        return self._average(velocities.double())

    def _points(self) -> Tensor:
        """Return the cloud in one piece."""
        return self.z

    def _moments(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the spread of the cloud's points."""
        mean = self._average(z)
        return mean, self._average((z - mean).square()).sqrt()

    def _correlations(self, standard: Tensor) -> Tensor:
        return (standard * self._shares()[:, None]).T @ standard

    def _block(self, span: float) -> OpenBlock:
        """Return a block whose chart whitens the cloud, and follows its mean."""
        z = self._points()
        mean, spread = self._moments(z)
        correlations = self._correlations((z - mean) / spread)
        powers = _symmetric_powers(correlations, (0.5, -0.5), 1e-12)
        root, inverse = (power * (correlations != 0) for power in powers)
        travel = span * self.mean_velocity
        chart = Chart(mean + travel / 2, travel, root * spread, inverse / spread[:, None])
        score = self.score @ chart.root.T
        # No smooth density has less information than the Gaussian of its covariance.
        (metric,) = _symmetric_powers(self._fisher(score), [0.5], 1.0)
        parts = (chart.from_flow(0.0, z), score, metric)
        return OpenBlock(span, chart, *(part.to(self.like) for part in parts))

    def _fisher(self, score: Tensor) -> Tensor:
        """Return the Fisher information, with the few largest scores cut down to the others'."""
        lengths = score.norm(dim=1, keepdim=True)
        cut = score * (lengths.quantile(0.9) * 2 / lengths).nan_to_num().clamp(max=1)
        return (cut * self.importance[:, None]).T @ cut / self.importance.sum()

    def _emphasis(self, rows: Tensor) -> Tensor:
        """Return the factors of these points' misses."""
        return self.importance[rows].to(self.like) ** (_WEIGHT_POWER / 2)

    def _shares(self) -> Tensor:
        weights = self.importance**_WEIGHT_POWER
        return weights / weights.sum()

    def _average(self, values: Tensor) -> Tensor:
        return self._shares() @ values

    def _draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Return this process's share of a batch: rows of the cloud, and a time for each."""
        count = min(count, len(self.z))
        progress = self.like.new_empty(count, 1).uniform_(generator=self.generator)
        return self.pick(len(self.z), count), self.group.share(progress)

    def _batch_size(self) -> int:
        """Return a size that gives several residuals for each weight."""
        dim = self.like.shape[1]
        return self.config.train.batch_size or max(4 * count_weights(self.weights) // dim, 384)

    def _cost(self) -> float:
        return self.step_cost(self.weights, self._batch_size(), self.like.shape[1])

    @torch.no_grad()
    def _first_cloud(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return points that are pushed down the base's slope, their scores and their weights."""
        base, event = self.start.base, self.start.event_shape
        z = self.start.base_samples(_CLOUD, generator=self.generator)
        log_prob, score, *_ = base_derivatives(base, z, event, hessian=False)
        sizes = score.double().square().mean(0).sqrt().clamp(min=1e-150)  # A base may be flat.
        unit = score.double() / sizes
        push = unit @ torch.linalg.pinv(unit.T @ unit / len(z), hermitian=True) / sizes
        wide = self._spread_out(z, -_WIDENING * min(2 / z.shape[1], 1) ** 0.5 * push.to(z))
        wide = wide.where(base_log_prob(base, wide, event).isfinite()[:, None], z)
        lower, score, *_ = base_derivatives(base, wide, event, hessian=False)
        importance = (lower - log_prob).double().clamp(max=0).exp()
        importance /= (importance**_WEIGHT_POWER).mean() ** (1 / _WEIGHT_POWER)
        return wide.double(), score.double(), importance

    def _spread_out(self, z: Tensor, push: Tensor) -> Tensor:
        return z + push

    @torch.no_grad()
    def _switches(self) -> list[float]:
        """Return the times of the equation's sudden changes, which no block may straddle."""
        generator = torch.Generator(self.like.device).manual_seed(0)
        x = self.start.sample(2, t=0.0, generator=generator)
        paths = Paths(self.pde, x, generator, resolution=1.0)
        with tolerating(1):
            times = paths.switches(self.t1).unique()
        gaps = (times.diff() > self.t1 / 1000).nonzero()[:, 0] + 1
        # A jump is the middle one of three close times. More of them are a brief, smooth change.
        groups = [group.tolist() for group in times.tensor_split(gaps.cpu())]
        found = [t for g in groups for t in (g[1:2] if len(g) <= 3 else g[:1] + g[-1:])]
        return [t for t in found if 1e-6 < t / self.t1 < 1 - 1e-6]

    @torch.no_grad()
    def _first_pace(self) -> tuple[Tensor, float]:
        """Return the cloud's mean velocity, and a time over which its shape changes little."""
        wanted = self._wanted(0.0, self.z.to(self.like), self.score.to(self.like)).double()
        wanted = wanted.nan_to_num(0, 0, 0)
        mean, spread = self._travel(wanted), self._points().std(0)
        strain = self._average(((wanted - mean) / spread).square()).max().sqrt()
        return mean, min(0.3 / max(float(strain), 1e-300), self.t1 / _USUAL_BLOCKS)


def _symmetric_powers(matrix: Tensor, powers: Sequence[float], least: float) -> list[Tensor]:
    """Return powers of a symmetric matrix, whose eigenvalues are first raised to `least`."""
    values, vectors = torch.linalg.eigh(matrix)
    values = values.clamp(min=least)
    return [vectors * values**power @ vectors.T for power in powers]
