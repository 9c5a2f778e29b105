"""A base in a box: uniform by default, and a Gaussian or a mixture wrapped or folded into it.

A folded density is the sum over a point's images: its shifts by whole periods and, between walls,
its reflections, whose period is twice the length.
"""

import math
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from cnf._torch_compat import can_read
from cnf.calculus.algebra import add, multiply, reshape, total
from cnf.calculus.jet import Value, linear_map, plain
from cnf.fields.box import Bounds, Box, closed_axes, constants, walled_axes
from cnf.flow.bases import FlatBase, base_log_prob, base_sample
from cnf.flow.distribution_utils import tensors_in
from solvers.trusted import detach

_NATS = 37  # An image this far below the nearest is lost in float64's rounding.
_FLAT = 1.5  # periods. A wrapped Gaussian of this width is uniform to 1e-19.
_MOST_IMAGES = 4096
_PROBES = 16


class Gaussians(NamedTuple):
    """A mixture's components, with `spread` their scales `(C, dim)` or roots `(C, dim, dim)`."""

    log_weights: Tensor
    means: Tensor
    spread: Tensor


class BoxedBase(FlatBase):
    """A base in a box: `inner`, which is in the box's own coordinates, wrapped or folded into it.

    `None` is uniform in the closed coordinates, and standard normal in the open ones. Any other
    than a Gaussian or a mixture of them must live in the box already.
    """

    def __init__(self, inner: Distribution | None, box: Box, event: tuple[int, ...]) -> None:
        super().__init__(event_shape=torch.Size(event), validate_args=False)
        self.inner, self.box, self.has_rsample = inner, box, inner is None or inner.has_rsample
        self._turns, self._learns = [0] * box.dim, False
        if (parts := gaussians_of(inner, box.dim)) is not None:
            self._turns, self._learns = _turns_needed(parts, box), parts.spread.requires_grad
        elif inner is not None:
            self._require_inside()

    def flat_log_prob(self, z: Value) -> Value:
        point = detach(plain(z))
        ends = Bounds(self.box, point)
        if self.inner is None:
            standard = multiply(z, (~ends.closed).to(point.dtype))
            volumes = torch.where(ends.closed, ends.length.log(), math.log(2 * math.pi) / 2)
            return add(multiply(total(multiply(standard, standard)), -0.5), -volumes.sum())
        if (parts := gaussians_of(self.inner, self.box.dim)) is not None:
            each = _independent if parts.spread.ndim == 2 else _correlated
            if self._learns and each is _correlated and can_read(parts.spread):
                self._turns = _turns_needed(parts, self.box)
            return torch.logsumexp(each(self, z, ends, parts) + parts.log_weights, -1)
        # Torch's Uniform leaves out its upper end.
        inside = ends.confined(point)
        inside = inside.where(~ends.closed, inside.minimum(ends.upper.nextafter(ends.lower)))
        return base_log_prob(self.inner, add(add(z, -point), inside), tuple(self.event_shape))

    def draw(self, lead: tuple[int, ...], like: Tensor | None, generator: Any) -> Tensor:
        like = next(tensors_in(self.inner), torch.empty(0)) if like is None else like
        z = base_sample(self.inner, lead, tuple(self.event_shape), like, generator)
        flat = z.reshape(*lead, self.box.dim)
        ends = Bounds(self.box, flat)
        if self.inner is None:
            flat = ends.at_fractions(torch.special.ndtr(flat), flat)
        return ends.folded(flat).reshape(z.shape)

    def __repr__(self) -> str:
        return f"BoxedBase({self.inner}, {self.box})"

    @torch.no_grad()
    def _require_inside(self) -> None:
        """Refuse a base with mass beyond an end, unless it repeats itself there."""
        assert self.inner is not None
        like, event = next(tensors_in(self.inner), torch.empty(0)), tuple(self.event_shape)
        if not can_read(like):
            return
        z = base_sample(self.inner, (_PROBES,), event, like, torch.Generator().manual_seed(0))
        z = z.reshape(_PROBES, -1)
        ends, here = Bounds(self.box, z), base_log_prob(self.inner, z, event)
        parts = getattr(_unwrapped(self.inner), "component_distribution", self.inner)
        for axis in closed_axes(self.box):
            step = ends.length * (torch.arange(self.box.dim, device=z.device) == axis)
            moved = torch.stack([base_log_prob(self.inner, z + s, event) for s in (step, -step)])
            repeats = self.box.periodic[axis] and torch.allclose(moved, here, rtol=1e-3, atol=1e-2)
            if type(_unwrapped(parts)) is distributions.VonMises:  # Two turns would have mass 2.
                repeats = repeats and round(float(ends.length[axis]) / (2 * math.pi)) == 1
            past = [z.clone() for _ in range(2)]
            past[0][:, axis] = ends.lower[axis] - 1e-4 * ends.length[axis]
            past[1][:, axis] = ends.upper[axis] + 1e-4 * ends.length[axis]
            leaks = base_log_prob(self.inner, torch.cat(past), event).isfinite().any()
            if not repeats and (leaks or ends.beyond(z)[:, axis].any()):
                raise ValueError(
                    f"The base, a {type(self.inner).__name__}, has mass beyond the box in "
                    f"coordinate {axis}. Only Gaussians and their mixtures are wrapped or folded; "
                    "any other base must lie inside the box, or have its period."
                )


def unboxed(base: Distribution | None) -> Distribution | None:
    """Return the distribution that a flow was given as its base, before any box folded it."""
    return base.inner if isinstance(base, BoxedBase) else base


def gaussians_of(base: Distribution | None, dim: int) -> Gaussians | None:
    """Return a base's components over `dim` flat coordinates, if it is made of Gaussians."""
    base, log_weights = _unwrapped(base), None
    if type(base) is distributions.MixtureSameFamily:
        if base.batch_shape or math.prod(base.event_shape) != dim:
            return None
        log_weights = base.mixture_distribution.logits
        base = _unwrapped(base.component_distribution)
    count = 1 if log_weights is None else len(log_weights)
    if type(base) is distributions.Normal:
        means, spread = (x.reshape(count, -1) for x in (base.loc, base.scale))
        means, spread = (x.repeat(1, dim // x.shape[1]) for x in (means, spread))
    elif type(base) is distributions.MultivariateNormal and base.loc.numel() == count * dim:
        if base.event_shape != (dim,):
            return None
        means, spread = base.loc.reshape(count, dim), base.scale_tril.reshape(count, dim, dim)
    else:
        return None
    return Gaussians(means.new_zeros(1) if log_weights is None else log_weights, means, spread)


def _unwrapped(base: Any) -> Any:
    """Look through the wrappers that only say which axes make a point."""
    if type(base) is distributions.Independent:
        return _unwrapped(base.base_dist)
    reshaped = type(base) is distributions.TransformedDistribution and all(
        type(part) is distributions.ReshapeTransform for part in base.transforms
    )
    return _unwrapped(base.base_dist) if reshaped else base


def _periods(ends: Bounds) -> Tensor:
    return ends.length * (1 + ends.walled)


def _turns_needed(parts: Gaussians, box: Box) -> list[int]:
    """Return for each coordinate how many periods to either side hold an image that counts."""
    ends, correlated = Bounds(box, parts.means), parts.spread.ndim == 3
    widths = (parts.spread.norm(dim=-1) if correlated else parts.spread).detach().amax(0)
    ratios = (widths / _periods(ends)).tolist() if can_read(widths) else [_FLAT] * box.dim
    if parts.spread.requires_grad:  # It may grow as it learns.
        ratios = [2 * ratio if correlated else _FLAT for ratio in ratios]
    turns, images = [0] * box.dim, 1
    for axis in closed_axes(box):
        ratio = ratios[axis] if correlated else min(ratios[axis], _FLAT)
        turns[axis] = max(math.ceil(math.sqrt(2 * _NATS * ratio**2 + 0.25) - 0.5), 1)
        images *= (2 * turns[axis] + 1) * (1 if box.periodic[axis] else 2)
    if correlated and images > _MOST_IMAGES:
        raise ValueError(
            f"Folding this correlated Gaussian into the box would take {images:,} images of each "
            "point; give a base with independent coordinates, or a narrower one."
        )
    return turns


def _nearest(z: Value, ends: Bounds, means: Tensor, signs: Tensor) -> Value:
    """Return the offsets from the means of z, reflected by `signs`, at their nearest periods."""
    offsets = z * signs + (ends.lower * (1 - signs) - means)
    turns = (detach(plain(offsets)) / _periods(ends)).round()
    return offsets - turns * _periods(ends) * ends.closed


def _independent(base: BoxedBase, z: Value, ends: Bounds, parts: Gaussians) -> Value:
    """Return each component's log-density, `(batch, C)`, by summing each coordinate's images."""
    most, periods = max(base._turns), _periods(ends)
    sides = [1, -1] if walled_axes(base.box) else [1]
    images = constants(periods, [(side, n) for side in sides for n in range(-most, most + 1)])
    side, turn = images[:, :1, None], images[:, 1:, None]  # (images, 1, 1)
    counted = ((side > 0) | ends.walled) & ((turn == 0) | ends.closed)
    # Images that do not count repeat one that does, so that none can stand far above the rest.
    signs, shifts = side.where(counted, 1), (turn * periods).where(counted, 0)
    scales = parts.spread.where(~ends.closed, parts.spread.minimum(_FLAT * periods))
    lined_up = reshape(z, (z.shape[0], 1, 1, z.shape[1]))
    standard = (_nearest(lined_up, ends, parts.means, signs) + shifts) / scales
    exponents = standard * standard * -0.5 + counted.to(scales.dtype).log()
    return total(torch.logsumexp(exponents, 1) - (scales * math.sqrt(2 * math.pi)).log())


def _correlated(base: BoxedBase, z: Value, ends: Bounds, parts: Gaussians) -> Value:
    """Return each component's log-density, `(batch, C)`, by summing over a lattice of images."""
    box, periods = base.box, _periods(ends)
    choices = [
        [(side, n) for side in (1, -1)[: 1 + (most and not wraps)] for n in range(-most, most + 1)]
        for most, wraps in zip(base._turns, box.periodic, strict=True)
    ]
    signs, turn = constants(periods, list(product(*choices)))[:, None].unbind(-1)
    lined_up = reshape(z, (z.shape[0], 1, 1, box.dim))
    offsets = _nearest(lined_up, ends, parts.means, signs) + turn * periods
    identity = torch.eye(box.dim, dtype=periods.dtype, device=periods.device)
    inverses = torch.linalg.solve_triangular(parts.spread, identity, upper=False)
    standard = linear_map(
        lambda u: torch.einsum("...cj,cij->...ci", u, inverses), offsets, broadcasts=True
    )
    volumes = (parts.spread.diagonal(0, 1, 2) * math.sqrt(2 * math.pi)).log().sum(-1)
    return torch.logsumexp(total(standard * standard) * -0.5, 1) - volumes
