"""The base distribution: its samples, and its log-density at flat points `(batch, dim)`."""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, transform_to

from cnf.calculus.algebra import add, multiply, reshape, total, where
from cnf.calculus.diagnostics import DerivativeError, quietly
from cnf.calculus.directions import as_jet, axes, symmetric
from cnf.calculus.jet import Frame, Jet, Value, plain
from cnf.calculus.propagation import propagate
from cnf.calculus.tape import value_and_pullback
from cnf.calculus.user_functions import guarded, guarded_draw
from cnf.flow.distribution_utils import all_of_sample, tensors_in
from cnf.seeds import seed_from, seeded
from solvers.trusted import detach


class FlatBase(Distribution):
    """A base of the toolkit's own, which takes flat jets and a generator."""

    arg_constraints: ClassVar[dict] = {}

    def flat_log_prob(self, z: Value) -> Value:
        """Return log p at points `(batch, dim)`, of which there is at least one."""
        raise NotImplementedError

    def draw(self, lead: tuple[int, ...], like: Tensor | None, generator: Any) -> Tensor:
        """Return points `(*lead, *event)`, with the dtype and device of any `like`."""
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        event = tuple(self.event_shape)
        if tuple(value.shape[-len(event) :]) != event:
            raise ValueError(f"Points must end in the shape {event}, got {tuple(value.shape)}.")
        flat = base_log_prob(self, reshape(value, (-1, math.prod(event))), event)
        return reshape(flat, tuple(value.shape[: -len(event)]))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.draw(tuple(sample_shape), None, None)


def check_base(base: Distribution | None, event: tuple[int, ...]) -> None:
    """Raise unless `base` is `None` or a distribution whose shape is the end of the event's."""
    if base is None:
        return
    if not isinstance(base, Distribution):
        raise TypeError(f"base must be a torch.distributions.Distribution, got {base!r}.")
    shape = (*base.batch_shape, *base.event_shape)
    if shape != event[len(event) - len(shape) :]:
        raise ValueError(f"The base has shape {shape}, but the flow's points have shape {event}.")


def base_log_prob(base: Distribution | None, z: Value, event: tuple[int, ...]) -> Value:
    """Return log p_0(z), as a jet if z is one. `None` is the standard normal."""
    if base is None or not len(z):  # Torch's distributions cannot reshape an empty batch.
        squares = total(multiply(z, z))
        return add(multiply(squares, -0.5), -0.5 * math.prod(event) * math.log(2 * math.pi))
    if isinstance(base, FlatBase):
        return base.flat_log_prob(z)
    z = reshape(z, (z.shape[0], *event))
    point = detach(plain(z))
    try:
        support: Any = base.support
        inside = all_of_sample(support.check(point))
        harmless = transform_to(support)(torch.zeros_like(point))
    except (NotImplementedError, AttributeError):  # A base of the user's own need not state one.
        inside, harmless = all_of_sample(~point.isnan()), torch.zeros_like(point)
    # Outside its support a base raises, or gives NaN that would reach the other rows' gradients.
    z = where(inside.reshape(-1, *[1] * len(event)), z, detach(harmless))

    def per_sample(u: Value) -> list[Value]:
        log_prob = guarded("model.base", base.log_prob, u, zeros=math.inf)
        return [log_prob.flatten(1).sum(1) if log_prob.ndim > 1 else log_prob]

    with quietly():
        (log_prob,) = propagate(per_sample, z, scalars=[0])
    excluded = point.new_full(point.shape[:1], -math.inf)
    return where(inside, log_prob, excluded.where(all_of_sample(~point.isnan()), math.nan))


def base_derivatives(
    base: Distribution | None, z: Tensor, event: tuple[int, ...], *, hessian: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return log p_0(z), its score and, if asked, its Hessian's rows, `(dim, batch, dim)`."""
    if not hessian:
        (log_prob,), score = value_and_pullback(
            lambda point: (base_log_prob(base, point, event),), z, (z.new_ones(len(z)),)
        )
        return log_prob, score, None
    dim, frame = z.shape[1], Frame("pairs")
    jet = as_jet(base_log_prob(base, Jet(z, axes(z), None, frame), event), frame, dim)
    first, pairs = jet.rows()
    return plain(jet), first.T.contiguous(), symmetric(pairs, dim).transpose(1, 2).contiguous()


def outside_base(base: Distribution, z: Tensor, event: tuple[int, ...]) -> Tensor:
    """Say which points lie outside the support. Elsewhere, a log p_0 of -inf is an overflow."""
    if not len(z):
        return z.new_zeros(0, dtype=torch.bool)
    with torch.no_grad():
        try:
            support: Any = base.support
            return ~all_of_sample(support.check(z.reshape(-1, *event))) & ~z.isnan().any(1)
        except (NotImplementedError, AttributeError):
            return base_log_prob(base, z, event) == -math.inf


def base_sample(
    base: Distribution | None,
    lead: tuple[int, ...],
    event: tuple[int, ...],
    like: Tensor,
    generator: torch.Generator | None,
) -> Tensor:
    """Return points `(*lead, *event)`, differentiable in the base's parameters."""
    if base is None or 0 in lead:
        source = like.device if generator is None else generator.device
        points = like.new_empty((*lead, *event), device=source)
        return points.normal_(generator=generator).to(like.device)
    if isinstance(base, FlatBase):
        return base.draw(lead, like, generator)
    detaches = torch.is_grad_enabled() and not base.has_rsample
    if detaches and any(tensor.requires_grad for tensor in tensors_in(base)):
        raise DerivativeError(
            f"{type(base).__name__} has no rsample, so samples would give its parameters no "
            "gradient; detach them, or use flow.sample."
        )
    own_axes = len(base.batch_shape) + len(base.event_shape)
    shape = torch.Size((*lead, *event[: len(event) - own_axes]))
    draw = partial(guarded_draw, "model.base", base.rsample if base.has_rsample else base.sample)
    if generator is None:
        return draw(shape).to(like.dtype)
    # Distributions take no generator, so lend them a seed from it.
    drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
    # Reading a GPU's number would wait for it, but its generator's state is on the host.
    seed = int(drawn) if drawn.is_cpu else seed_from(generator.get_state())
    with seeded(seed, like.device):
        return draw(shape).to(like.dtype)
