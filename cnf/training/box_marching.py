"""Marching in a box, where the density closes its gaps: round a circle, or up to a wall.

A flow fills a gap by squeezing it many times over, and its early errors with it, into a layer that
no network resolves. Scores there are noise, and hide a jump of log p across the layer, which would
never heal. So the cloud carries log p too, and a block is fitted to scores that show such jumps.
"""

import math
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.weight_jacobian import Matrices
from cnf.fields.box import Bounds
from cnf.fields.chart import Progress
from cnf.fields.taped_mlp import TapedMLP, widened, widths_of
from cnf.flow.bases import base_log_prob
from cnf.training import distributed
from cnf.training.gauss_newton import count_weights
from cnf.training.marching import MarchingTrainer, OpenBlock
from cnf.training.smoothing import SmoothLogDensity, hidden_slopes

# These are in the density's own widths.
_REACH = 0.5  # within which the cloud has met a wall
_WALL_SLOPES = (1.0, 3.0, 8.0)
_JUMP_RADIUS = 0.35
_SPACING = {"walls": 0.125, "circle": 0.08}  # A gap has two sides, which sharpen each other.

_DEEPEST = 30  # nats below a usual point, to which a line's gaps are followed from the start
_EVEN_FRACTION, _WALL_FRACTION = 0.15, 0.008  # of its cloud: spread evenly, and on each wall
_LEAST_EMPHASIS = 0.15
_SQUEEZED = 1.5  # nats of rise along a path
_PINNING = 30.0
_MOST_WEIGHTS = 600
_SHRINKING = 0.05  # of the way to zero, in a step


class BoxMarchingTrainer(MarchingTrainer):
    """The base of the marching trainers for periodic coordinates or walls."""

    _STATE = (*MarchingTrainer._STATE, "log_prob", "reached", "settled")

    def __init__(self, *arguments: Any) -> None:
        self.settled: list[Tensor] | None = None
        """The chart's centre and spread across the walls that are reached; the others' is NaN."""
        super().__init__(*arguments)
        start, z = self.start, self.z.to(self.like)
        self.log_prob = base_log_prob(start.base, z, start.event_shape).detach().double()
        self.reached = z.new_zeros(2, z.shape[1], dtype=torch.bool)
        self._meet_walls()
        # A folded start has a kink at a wall and in a gap, which changes fastest at once.
        self.span = self.first_span = self.first_span / (8 if self.reached.any() else 4)

    def _ends(self, like: Tensor) -> Bounds:
        assert self.start.space is not None
        return Bounds(self.start.space, like)

    def _wanted(self, t: Progress, z: Tensor, score: Tensor) -> Tensor:
        return super()._wanted(t, self._ends(z).put_back(z), score)

    def _travel(self, velocities: Tensor) -> Tensor:
        return super()._travel(velocities) * ~self._ends(velocities).closed

    def _spread_out(self, z: Tensor, push: Tensor) -> Tensor:
        ends = self._ends(z)
        longest = (ends.length / 4).where(ends.closed, math.inf)
        return ends.folded(z + push.clamp(-longest, longest))

    def _points(self) -> Tensor:
        ends = self._ends(self.z)
        last = self.blocks[-1]["chart"][0] if self.blocks else ends.mean(self.z, self._shares())
        return torch.where(ends.periodic, last + ends.shortest(self.z - last), self.z)

    def _moments(self, z: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = super()._moments(z)
        if self.settled is None:
            return mean, spread
        centre, width = self.settled
        return mean.where(centre.isnan(), centre), spread.where(centre.isnan(), width)

    def _correlations(self, standard: Tensor) -> Tensor:
        return super()._correlations(standard * ~self._ends(standard).closed).fill_diagonal_(1)

    def _arrived(self, field: TapedMLP, y: Tensor, kept: Tensor) -> None:
        self.z = self._ends(self.z).confined(self.z)
        self._carry(field.to_start(y, 2 * self.solver_steps)[1].double(), kept)
        distributed.broadcast(self.group, [self.z, self.log_prob, self.importance])
        self._meet_walls()

    def _carry(self, change: Tensor, kept: Tensor) -> None:
        """Add a block's change of log p along the paths that are kept."""
        self.log_prob = self.log_prob[kept] + change

    def _meet_walls(self) -> None:
        """Fix the chart across each wall that the cloud has newly reached, and add units there."""
        z, ends = self.z, self._ends(self.z)
        if not (ends.walled & ~self.reached).any():
            return
        mean, spread = self._moments(z)
        walls = torch.stack([ends.lower, ends.upper])
        near = ends.walled & ((z[:, None] - walls).abs().amin(0) < _REACH * spread)
        if not (met := (near & ~self.reached).nonzero().tolist()):
            return
        self.reached = self.reached | near
        self.settled = [mean.where(self.reached.any(0), math.nan), spread]
        unit, *outer = widths_of(self.weights)
        count = len(met) * len(_WALL_SLOPES)
        if not self.blocks:  # No unit has a use yet, so half of them may be taken.
            unit = max(unit - count, unit // 2)
        widths = [unit + count, *outer]
        self.weights = weights = widened(self.weights, widths, self.generator)
        for side, axis in met:
            for slope in _WALL_SLOPES:
                weights["first"][unit], weights["shifts"][unit] = 0, 0
                weights["first"][unit, axis] = slope
                weights["shifts"][unit, 0] = slope * (mean - walls[side])[axis] / spread[axis]
                unit += 1


class VolumeMarchingTrainer(BoxMarchingTrainer):
    """Marches in two dimensions or more, where jumps of log p are found between near points."""

    def _cauchy_scale(self, usual: float) -> float:
        return max(super()._cauchy_scale(usual), 0.1)  # The misses at a jump must keep their pull.

    def _to_fit(self, block: OpenBlock) -> OpenBlock:
        ends, y = self._ends(self.z), block.y
        periods = (ends.length * ends.periodic * block.chart.inverse.diagonal()).to(y)
        chances = y.new_empty(len(y)).exponential_(generator=self.generator)
        slopes = hidden_slopes(y, self.log_prob.to(y), block.score, periods, _JUMP_RADIUS, chances)
        return block._replace(score=block.score + slopes)


class LineMarchingTrainer(BoxMarchingTrainer):
    """Marches in one dimension, where the cloud is dense enough to smooth all of log p.

    Its gaps are then followed closely from the start, since no layer's noise reaches a later fit.
    """

    _STATE = (*BoxMarchingTrainer._STATE, "rise", "pinned")
    _STARTING_ODDS, _LEAST_GROWTH = 2.0, 0.1  # Long blocks while a gap is closing would undo all.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        z = self.z.to(self.like)
        ends, self.rise = self._ends(z), torch.zeros_like(self.log_prob)
        self.pinned = (ends.walled & ((z == ends.lower) | (z == ends.upper)))[:, 0]
        """Which points ride on a wall. The smoothing keeps their log p, which is the flow's own."""
        self._fewest_steps = 8

    def wider(self) -> Matrices | None:
        """Stay small, as closing a gap takes many blocks, each with enough steps."""
        wider, most = super().wider(), _MOST_WEIGHTS * self.config.train.effort**0.5
        return wider if wider and count_weights(wider) <= most else None

    def _null_space_move(self, block: OpenBlock) -> Matrices:
        """Also shrink the output weights, where they cancel.

        A hard gap leaves such weights, and they grow with the blocks until steps hardly help.
        """
        return super()._null_space_move(block) | {"last": -_SHRINKING * self.weights["last"]}

    def _batch_size(self) -> int:
        return self.config.train.batch_size or 3 * count_weights(self.weights)

    def _cauchy_scale(self, usual: float) -> float:
        return max(super()._cauchy_scale(usual), 1.0)

    def _emphasis(self, rows: Tensor) -> Tensor:
        return super()._emphasis(rows).clamp(min=_LEAST_EMPHASIS)

    def _spread_out(self, z: Tensor, push: Tensor) -> Tensor:
        """Also put points into the gaps and on the walls, unless the base is too low there."""
        ends, start, count = self._ends(z), self.start, len(z)
        placed = ends.lower + ends.length * torch.empty_like(z).uniform_(generator=self.generator)
        each = round(_WALL_FRACTION * count) * bool(ends.walled)
        placed[:each], placed[each : 2 * each] = ends.lower, ends.upper
        here, there = (base_log_prob(start.base, x, start.event_shape) for x in (z, placed))
        chosen = torch.arange(count, device=z.device) < 2 * each + _EVEN_FRACTION * count
        chosen &= there > here - _DEEPEST
        return placed.where(chosen[:, None], super()._spread_out(z, push))

    def _sound(self, block: OpenBlock, y: Tensor, score: Tensor, field: TapedMLP) -> Tensor:
        return (y + score).isfinite()[:, 0]

    def _spacing(self) -> float:
        share = _SPACING["circle" if self._ends(self.z).periodic else "walls"]
        return share * float(self._moments(self._points())[1])

    def _carry(self, change: Tensor, kept: Tensor) -> None:
        """Also smooth log p and the scores, and shake the squeezed points out of their layers."""
        super()._carry(change, kept)
        self.rise, self.pinned = self.rise[kept] + change, self.pinned[kept]
        z, ends, spacing = self.z, self._ends(self.z), self._spacing()
        weights = torch.where(self.pinned, _PINNING, 1.0).to(z)
        smooth, squeezed = (
            SmoothLogDensity(z, self.log_prob, weights, ends, spacing),
            self.rise > _SQUEEZED,
        )
        noise = torch.empty_like(z).normal_(0, spacing / 2, generator=self.generator)
        self.z = ends.folded(z + noise * (squeezed & ~self.pinned)[:, None])
        values, self.score = smooth(self.z)
        self.log_prob = self.log_prob.where(self.pinned, values)
        # They count as the first cloud's points do at such a depth.
        by_depth = self.importance.max() * (0.65 * (self.log_prob - self.log_prob.max())).exp()
        self.importance = by_depth.where(squeezed, self.importance)
