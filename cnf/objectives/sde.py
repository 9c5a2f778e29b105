"""Paths of dX = b dt + sqrt(2 D) dW, by the weak trapezoidal method of Anderson and Mattingly.

A step is an Euler step to its midpoint, and then one whose b and D are extrapolated from those two
points. That has weak order 2 without derivatives of either, and order 1 only where a singular D
turns with x. Each path sizes its next step by its last, so that the size is independent of the
step's own noise. Tensors here have the paths last, which is faster for few coordinates.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from cnf.calculus.user_functions import tolerating
from cnf.errors import InputError, quoted
from cnf.fields.box import Bounds, Box, checked_space, entered, walled_axes
from cnf.objectives.coefficients import Process, drift_at
from cnf.objectives.diffusion import diffusion_at

Support = tuple[Tensor, Tensor]
"""Each coordinate's lower and upper end, infinite where it has none."""

_MOST_STEPS = 400_000
_SURVEYED_PATHS = 512
_SURVEYED_TIMES = 256
_OVERHEAD_IN_PATHS = 2000  # What a step costs however few paths take it.


class PathError(InputError):
    """Paths that cannot be followed any further."""


class _State(NamedTuple):
    x: Tensor
    t: Tensor
    step: Tensor
    touched: Tensor


class Paths:
    """A cloud of paths, which `advance` moves on in time.

    Args:
        process: The drift and the diffusion.
        x: The points at t = 0, `(paths, *event)`.
        generator: The source of the noise.
        resolution: A step's length, as a share of the time in which the coefficients change.
        frozen_at: The time whose coefficients hold throughout, if they do not follow the paths'.
        bounds: Ends that the process should never reach. `touched` says which paths have.
        space: A box, in which the paths wrap round and its walls reflect them.
        most_steps: How many steps of the whole cloud may be taken in all.
    """

    def __init__(
        self,
        process: Process,
        x: Tensor,
        generator: torch.Generator | None,
        *,
        resolution: float,
        frozen_at: float | None = None,
        bounds: Support | None = None,
        space: Box | None = None,
        most_steps: float = _MOST_STEPS,
    ) -> None:
        self.process, self.generator, self.event = process, generator, tuple(x.shape[1:])
        self.resolution, self.frozen_at, self.most_steps = resolution, frozen_at, most_steps
        self.steps = 0.0
        self.ends = None if space is None else Bounds(space, x.flatten(1))
        self._walled = walled_axes(space)
        start = x.detach().flatten(1)
        start = (start if self.ends is None else self.ends.confined(start)).T.contiguous()
        self.origin, self.walls = start[:, :_SURVEYED_PATHS], None
        self.reach = torch.zeros_like(start[:, :1])
        if bounds is not None and any(end.isfinite().any() for end in bounds):
            low, high = (end.to(start).reshape(-1, 1) for end in bounds)
            self.walls = low.nextafter(high), high.nextafter(low)
        t = start.new_zeros(len(x), dtype=torch.float64)
        self.state = _State(start, t, torch.full_like(t, math.inf), t.bool())
        self.constant: tuple[Tensor, Tensor] | None = None
        diffusion = self._coefficients(t, start)[1]
        if not callable(process.diffusion):
            self.constant = diffusion, _root(2 * diffusion.double()).to(start)

    @property
    def x(self) -> Tensor:
        """The paths' present points, `(paths, *event)`."""
        return self.state.x.T.reshape(-1, *self.event).contiguous()

    @property
    def touched(self) -> Tensor:
        """Which paths have met one of the `bounds`, and been put back."""
        return self.state.touched

    @torch.no_grad()
    def follow(self, times: Tensor) -> Tensor:
        """Return the points at rising times, `(times,)` or `(times, paths)`, from t = 0."""
        span, saved = float(times.max()), []
        # The cloud is surveyed afresh at these stops, most often while it may be a single point.
        shares = [1e-6, 1e-4, 1e-3, 1e-2, *(index / 16 for index in range(1, 16))]
        stops = [span * share for share in reversed(shares)]
        for t in times:
            while stops and stops[-1] < t.min():
                self.advance(stops.pop(), span / 100)
            saved.append(self.advance(t, span / 100))
        return torch.stack(saved)

    @torch.no_grad()
    def advance(self, until: float | Tensor, longest: float) -> Tensor:
        """Move on to a time, or one for each path, by steps up to `longest`; return the points."""
        whole = _State(*(part.clone() for part in self.state))
        count = len(whole.t)
        end = torch.as_tensor(until, dtype=torch.float64, device=whole.t.device).maximum(whole.t)
        rows = torch.arange(count, device=end.device)
        step = self.state.step if self.steps else end.max().expand(count)
        state = self.state._replace(step=step.clamp(max=longest))
        weights, floor = self._survey(state)
        switches = self._switches_between(float(whole.t.min()), float(end.max()))
        limit, taken = longest, 0
        while True:
            going = state.t < end
            left = int(going.sum())
            if left <= 0.8 * len(rows):
                for all_paths, part in zip(whole, state, strict=True):
                    all_paths[..., rows] = part
                if not left:
                    self.state = whole
                    return self.x
                keep = going.nonzero()[:, 0]
                state = _State(*(part[..., keep] for part in state))
                rows, end = rows[keep], end[keep]
            stop = end
            if len(switches) > 1:
                stop = end.minimum(switches[torch.searchsorted(switches, state.t, right=True)])
            state, rate = self._step(state, stop, weights, floor, limit)
            if taken % 8 == 0:
                # A path on level ground must not leap into the steep.
                brisk = float(rate[:_SURVEYED_PATHS].nan_to_num(0, 0).quantile(0.9))
                limit = min(longest, 3 * self.resolution / brisk) if brisk else longest
                self._require_progress(state)
            taken += 1
            self.steps += (len(rows) + _OVERHEAD_IN_PATHS) / (count + _OVERHEAD_IN_PATHS)

    def time_scale(self) -> float:
        """Return the time in which the cloud's quickest coordinate moves by its own spread."""
        x, t = self.state.x[:, :_SURVEYED_PATHS], self.state.t[:_SURVEYED_PATHS]
        drift, diffusion = self._coefficients(t, x)
        spread = _spread(x).double()
        crossing = spread / _median(drift.abs())
        times = torch.cat([crossing, spread.square() / _median(_diagonal(diffusion))])
        times = times[times.isfinite() & (times > 0)]
        return float(times.min()) if len(times) else 1e-6

    def switches(self, span: float) -> Tensor:
        """Return times around each sudden change of b or D up to `span`, searched in 16 parts."""
        windows = pairwise(span * index / 16 for index in range(17))
        return torch.cat([self._switches_between(*window)[:-1] for window in windows])

    def _switches_between(self, start: float, end: float) -> Tensor:
        """Return rising times around each sudden change of b or D, and then infinity.

        Steps must land on them, or they would misplace a switch and leap over a pulse.
        """
        never = self.state.t.new_full((1,), math.inf)
        if self.frozen_at is not None:
            return never
        points = self.state.x[:, [0, -1]]

        def values_at(t: Tensor) -> Tensor:
            parts = self._coefficients(t.repeat(2), points.repeat_interleave(len(t), 1))
            rows = [part.reshape(-1, len(t)) for part in parts if part.shape[-1] > 1]
            return torch.cat(rows).nan_to_num(0, 0, 0)

        grid = torch.linspace(start, end, _SURVEYED_TIMES + 1, dtype=torch.float64)
        grid = grid.to(points.device)
        values = values_at(grid)
        sizes = values.abs().amax(1, keepdim=True)
        changes = values.diff().abs()
        (cells,) = (changes > 8 * _median(changes) + sizes / 1000).any(0).nonzero(as_tuple=True)
        if not len(cells):
            return never
        low, high = grid[cells], grid[cells + 1]
        before, after = values[:, cells], values[:, cells + 1]
        for _ in range(48):  # Keep the half with more of the change.
            middle = (low + high) / 2
            between = values_at(middle)
            first, second = (((v - between).abs() / sizes).nansum(0) for v in (before, after))
            early = first > second
            low, before = low.where(early, middle), before.where(early, between)
            high, after = middle.where(early, high), between.where(early, after)
        return torch.cat([grid[cells], high, grid[cells + 1], never]).unique()

    def _step(
        self, state: _State, end: Tensor, weights: Tensor, floor: Tensor, limit: float
    ) -> tuple[_State, Tensor]:
        """Try one step, and give the rate at which each path's coefficients changed over it."""
        x, t, wanted, touched = state
        size = torch.minimum(wanted, end - t)
        h = size.to(x.dtype)
        half, root = h / 2, (h / 2).sqrt()
        drift, diffusion = self._coefficients(t, x)
        move = (drift * half).addcmul_(self._noise(diffusion, x), root)
        middle, touched = self._reflected(self._moved(x, move, diffusion, half), touched)
        later_drift, later_diffusion = self._coefficients(t + size / 2, middle)
        change = later_drift - drift
        ahead = diffusion if self.constant else 2 * later_diffusion - diffusion
        onward = ((later_drift + change) * half).addcmul_(self._noise(ahead, x), root)
        new, touched = self._reflected(self._moved(middle, onward, later_diffusion, half), touched)

        def squared(part: Tensor) -> Tensor:
            return (part * weights).square_().sum(0)

        # The expected move keeps one that is small by chance from passing for stiffness.
        tiny, before = torch.finfo(x.dtype).tiny, _diagonal(diffusion)
        expected = (before.abs() * weights * weights).sum(0) * half / 4
        stiffness = (squared(change) / (squared(move) + expected + tiny)).sqrt_()
        speed = (squared(later_drift) / len(x)).sqrt_()
        # A cloud that moves by many times its width needs shorter steps to arrive as exactly.
        rate = stiffness.sqrt() * speed.clamp(stiffness, 25 * stiffness).sqrt_()
        if not self.constant:
            after = _diagonal(later_diffusion)
            relative = (after - before) / (torch.maximum(after, before).abs() + floor + tiny)
            rate = torch.maximum(rate, relative.square_().amax(0) / (h + tiny))
        if self.ends is not None:  # No step may cross much of the box.
            per_length = (self.ends.closed / self.ends.length)[:, None]
            crossing = (8 * before.abs() * per_length + later_drift.abs()) * per_length
            rate = torch.maximum(rate, crossing.amax(0))
        # A path that has arrived has no rate, even if a drift that mixes points changes there.
        rate = rate.where(size > 0, 0)
        proposed = (self.resolution / rate).double().clamp(wanted / 4, wanted * 1.5)
        # A step that was cut short to land on a time cannot vouch for a longer one.
        proposed = torch.where(size < wanted, proposed.minimum(wanted), proposed).clamp_(max=limit)
        reached = torch.where(size < wanted, end, t + size)
        # Refusing a step biases the noise, so only those that are unstable or undefined are.
        sound = (stiffness * h + (new * 0).sum(0) + rate * 0) < 1.5
        if not sound.all():
            sound |= (size == 0) & new.isfinite().all(0)
            new, reached = new.where(sound, x), reached.where(sound, t)
            proposed = proposed.where(sound | (size == 0), size / 8)
            touched = touched.where(sound, state.touched)
        return _State(new, reached, proposed, touched), rate

    def _coefficients(self, t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return b, and D as `(1 or dim, 1 or paths)` or `(dim, dim, 1 or paths)`."""
        t = t.to(x.dtype) if self.frozen_at is None else x.new_full(t.shape, self.frozen_at)
        with tolerating(1):  # A step that meets a NaN is tried again, shorter.
            drift = drift_at(self.process, t[:, None], x.T, self.event)
            drift = drift.detach().to(x.dtype).T.contiguous()
            if self.constant:
                return drift, self.constant[0]
            found = diffusion_at(self.process.diffusion, t[:, None], x.T, self.event, order=0)
        return drift, found.values.detach().movedim(0, -1).contiguous()

    def _noise(self, diffusion: Tensor, like: Tensor) -> Tensor:
        """Draw normal vectors whose covariance is 2 D."""
        root = self.constant[1] if self.constant else _root(2 * diffusion)
        # Torch draws single precision several times as fast.
        normal = torch.randn(like.shape, generator=self.generator, device=like.device).to(like)
        if root.ndim == 2:
            return normal.mul_(root)
        return root[..., 0] @ normal if root.shape[2] == 1 else (root * normal).sum(1)

    def _moved(self, x: Tensor, move: Tensor, diffusion: Tensor, time: Tensor) -> Tensor:
        """Return x + move in the box. A wall pushes back as far as the path would have passed it.

        That is the extreme of a Brownian bridge, as in Lepingle's scheme, which is exact for
        constant coefficients. No flux crosses a wall if the push is along D times its normal.
        """
        new, ends = x + move, self.ends
        if ends is None:
            return new
        variances = 2 * _diagonal(diffusion).clamp(min=0).expand(len(x), -1) * time
        for axis in self._walled:
            outward = torch.where(x[axis] > ends.lower[axis] + ends.length[axis] / 2, 1, -1)
            room = torch.minimum(x[axis] - ends.lower[axis], ends.upper[axis] - x[axis])
            chance, along = (
                torch.empty_like(room).exponential_(generator=self.generator),
                outward * move[axis],
            )
            farthest = (along + (along.square() + 2 * variances[axis] * chance).sqrt()) / 2
            push = outward * (farthest - room).clamp(min=0)
            if diffusion.ndim == 3:
                slant = (diffusion[axis] / diffusion[axis, axis]).nan_to_num(0, 0, 0)
                new -= slant.index_fill(0, slant.new_tensor(axis, dtype=torch.long), 0) * push
            new[axis] -= push
        return ends.folded(new.T).T.contiguous()

    def _reflected(self, x: Tensor, touched: Tensor) -> tuple[Tensor, Tensor]:
        if self.walls is None:
            return x, touched
        inside = x.clamp(*self.walls)
        return (inside + (inside - x)).clamp(*self.walls), touched | (inside != x).any(0)

    def _survey(self, state: _State) -> tuple[Tensor, Tensor]:
        """Return the inverse of each coordinate's scale, and a D that is negligible for it."""
        x, t, step, _ = (part[..., :_SURVEYED_PATHS] for part in state)
        drift, diffusion = self._coefficients(t, x)
        variance = _median(_diagonal(diffusion))
        if (variance < 0).any():
            # Paths may overshoot a point where D vanishes, so it must be negative at the start too.
            at_start = _median(_diagonal(self._coefficients(t, self.origin)[1]))
            if (torch.maximum(variance, at_start) < 0).any():
                raise PathError(
                    f"The diffusion is negative at t = {float(t.median()):.4g}, where most paths "
                    "are; noise B gives B B'/2."
                )
        self.reach = torch.maximum(self.reach, _median((x - self.origin).abs()))
        scale = torch.maximum(_spread(x), self.reach / 100)
        h = step.min().to(x.dtype)
        first_move = _median(drift.abs()) * h + (2 * variance.abs() * h).sqrt()
        rounding = 100 * torch.finfo(x.dtype).eps * _median(x.abs())
        scale = torch.maximum(scale.where(scale > 0, first_move), rounding)
        return (1 / scale).nan_to_num(0, 0), variance.abs() / 1000

    def _require_progress(self, state: _State) -> None:
        stalled = (state.step <= 1e-14 * state.t) | (state.step < 1e-36)
        if self.steps <= self.most_steps and not stalled.any():
            return
        row = int(stalled.byte().argmax() if stalled.any() else state.step.argmin())
        x, t = state.x[:, row : row + 1], state.t[row : row + 1]
        point = quoted([float(f"{u:.4g}") for u in x[:, 0].tolist()])
        place = f"at t = {float(t):.4g}, x = {point}"
        if not stalled.any():
            raise PathError(
                f"The paths need more than {self.most_steps:,.0f} steps, as short as "
                f"{float(state.step[row]):.2g} {place}; the equation is too stiff for this span, "
                "so shorten the span or eliminate the fastest coordinate."
            )
        if x.abs().max() > 1e4 * (self.origin.abs().max() + 1e-3):
            raise PathError(
                f"A path runs off to infinity, {place}; check the drift's sign, and that it "
                "holds the paths in where they are far out."
            )
        raise PathError(
            f"The drift or the diffusion is NaN or infinite {place}, or next to it; make it "
            "finite wherever the noise can take a path."
        )


def simulate(
    process: Process,
    x: Tensor,
    times: Sequence[float] | Tensor,
    generator: torch.Generator | None = None,
    *,
    space: Box | None = None,
) -> Tensor:
    """Return the paths from x at `times` in any order, `(times, *x.shape)`. See `Paths`."""
    if not isinstance(x, Tensor) or x.ndim < 2 or not x.is_floating_point():
        got = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else quoted(x)
        raise ValueError(f"x must be a floating-point tensor (paths, dim), got {got}.")
    if not x.isfinite().all():
        raise ValueError("x holds NaN or infinite values; start the paths at finite points.")
    space = checked_space(space, math.prod(x.shape[1:]))
    if space is not None and entered(x.flatten(1), Bounds(space, x.flatten(1)))[1].any():
        raise ValueError("x holds points beyond a wall of the space; start the paths inside it.")
    when = torch.as_tensor(times, dtype=torch.float64, device=x.device).detach()
    if when.ndim != 1 or not (when.isfinite() & (when >= 0)).all():
        raise ValueError(f"times must be a list of finite times from 0 on, got {quoted(times)}.")
    if not x.numel() or not when.any():
        return x.detach().expand(len(when), *x.shape).clone()
    rising, order = when.sort()
    paths = Paths(process, x, generator, resolution=0.05, space=space)
    return paths.follow(rising)[order.argsort()]


def _root(matrix: Tensor) -> Tensor:
    """Return a diagonal's square root or a matrix's Cholesky factor, less any negative part."""
    if matrix.ndim == 2:
        return matrix.clamp(min=0).sqrt()
    rest, columns = matrix, []
    negligible = 16 * torch.finfo(matrix.dtype).eps * _diagonal(matrix).abs()
    for index in range(len(matrix)):
        room = _diagonal(rest).clamp(min=0).sqrt()
        column = (rest[index] / room[index]).clamp(-room, room)
        column = column.masked_fill(rest[index, index] <= negligible[index], 0)
        rest = rest - column * column[:, None]
        columns.append(column)
    return torch.stack(columns, 1)


def _diagonal(diffusion: Tensor) -> Tensor:
    return diffusion if diffusion.ndim == 2 else diffusion.diagonal().T


def _median(values: Tensor) -> Tensor:
    return values.nanmedian(1, keepdim=True).values


def _spread(x: Tensor) -> Tensor:
    """Return each coordinate's interdecile range, scaled to a normal's deviation."""
    return x.quantile(x.new_tensor([0.1, 0.9]), 1).T.diff() / 2.56
