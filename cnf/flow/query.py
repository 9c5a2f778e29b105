"""A call's points, times and context, checked and flattened to one batch axis."""

import math
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from cnf._torch_compat import can_read
from cnf.calculus.algebra import reshape
from cnf.calculus.diagnostics import JetUnsupportedError
from cnf.calculus.jet import Jet, Value
from cnf.calculus.tape import non_inference
from cnf.fields.box import Box
from cnf.flow.distribution_utils import tensors_in
from cnf.scopes import times_are_trusted
from solvers import Solver


class Flow(Protocol):
    """The part of a `CNF` that the layers below it read."""

    event_shape: tuple[int, ...]
    base: Distribution | None
    transform: Transform | None
    space: Box | None
    t1: float
    solver: Solver
    trace: Any
    compiled: bool
    _builds_quickly: bool
    memory_budget: int | None
    _warned: set[str]

    @property
    def blocks(self) -> list[Any]: ...

    @property
    def knots(self) -> tuple[float, ...]: ...


@dataclass(frozen=True)
class Query:
    """The arguments of one call, with all leading axes flattened to one batch."""

    x: Tensor
    """`(batch, dim)`"""
    t: float | Tensor
    """A number, or a tensor `()` or `(batch,)`."""
    context: Tensor | None
    """`(batch, features)`"""
    lead: tuple[int, ...]
    """The leading axes that the batch stands for."""
    event: tuple[int, ...]
    rows: tuple[Tensor, ...] = ()
    """Vectors at each point, `(k, batch, dim)`: probes, directions, or the derivatives of a jet."""
    context_like_labels: bool = False
    """Whether the context was given with an entry for each point, which were taken as features."""

    @classmethod
    def of(
        cls,
        flow: Flow,
        x: Value,
        t: float | Tensor | None,
        context: Tensor | None,
        *,
        jet: bool = False,
    ) -> "Query":
        """Check and flatten a caller's arguments. Only with `jet` may x be one."""
        _check_points(flow, x, jet=jet)
        event, t1 = flow.event_shape, flow.t1
        if isinstance(t, Jet) or isinstance(context, Jet):
            raise JetUnsupportedError("it differentiates a flow in its time or context")
        if tuple(x.shape[-len(event) :]) != event:
            raise ValueError(
                f"The points have shape {tuple(x.shape)}, but their last axes must be the flow's "
                f"{event}; put one point in each row."
            )
        lead = tuple(x.shape[: -len(event)])
        labels = isinstance(context, Tensor) and context.shape == lead and math.prod(lead) > 1
        t = t1 if t is None else _checked_time(t, t1, x)
        if context is not None:
            lead = _broadcast(lead, checked_context(context, x).shape[:-1], "context", context)
        if isinstance(t, Tensor) and t.ndim:
            t = t[..., 0] if lead and t.ndim == len(lead) + 1 and t.shape[-1] == 1 else t
            lead = _broadcast(lead, t.shape, "t", t)
            t = t.expand(lead).reshape(-1)
        batch = math.prod(lead)
        if context is not None:
            context = non_inference(context).expand(*lead, -1).reshape(batch, context.shape[-1])
        x = non_inference(x) if isinstance(x, Tensor) else x
        x = x if tuple(x.shape) == (*lead, *event) else x.expand(*lead, *event)
        x = reshape(x, (batch, math.prod(event)))
        if isinstance(x, Jet):
            return cls(x.value, t, context, lead, event, tuple(x.rows()), labels)
        return cls(x, t, context, lead, event, (), labels)

    def chunks(self, size: int) -> Iterator[tuple[int, "Query"]]:
        """Yield the query in pieces of at most `size` samples, each with its first one's index."""
        batch = self.x.shape[0]
        if batch <= size:
            yield 0, self
            return
        size = math.ceil(batch / math.ceil(batch / size))
        for start in range(0, batch, size):
            place = slice(start, start + size)
            t = self.t[place] if isinstance(self.t, Tensor) and self.t.ndim else self.t
            context = None if self.context is None else self.context[place]
            rows = tuple(vectors[:, place] for vectors in self.rows)
            yield start, replace(self, x=self.x[place], t=t, context=context, rows=rows)

    def scalars(self, values: Value) -> Value:
        """Give one number a sample the caller's leading axes."""
        return reshape(values, self.lead)

    def points(self, values: Tensor) -> Tensor:
        """Give flat points the caller's leading axes and event shape."""
        return values.reshape((*self.lead, *self.event))

    def with_vectors(self, name: str, vectors: Tensor, shapes: list[tuple[int, ...]]) -> "Query":
        """Return the query with these vectors as its rows: `(k, *shape)` for one of the shapes."""
        if (
            not isinstance(vectors, Tensor)
            or tuple(vectors.shape[1:]) not in shapes
            or not len(vectors)
        ):
            allowed = " or ".join(
                f"(k, {', '.join(map(str, shape))})" for shape in dict.fromkeys(shapes)
            )
            got = tuple(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise ValueError(f"{name} must be a tensor shaped {allowed}, got {got}.")
        full = (*self.lead, *self.event)
        vectors = non_inference(vectors).to(self.x.dtype)
        vectors = vectors[(slice(None), *[None] * (len(full) + 1 - vectors.ndim))]
        return replace(self, rows=(vectors.expand(-1, *full).reshape(len(vectors), *self.x.shape),))


def reference_tensor(flow: Flow) -> Tensor | None:
    """Return a tensor that has the flow's dtype and device, if anything fixes them."""
    owners = [getattr(block, "__self__", block) for block in flow.blocks]
    tensors = tensors_in([*owners, flow.transform, flow.base])
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def checked_context(context: Tensor, like: Tensor) -> Tensor:
    """Return a context that has features, of `like`'s dtype if they are floating-point."""
    if not isinstance(context, Tensor) or context.ndim == 0:
        raise ValueError(f"context must be a tensor with its features last, got {context!r}.")
    if context.is_floating_point() and context.dtype != like.dtype:
        raise ValueError(
            f"The context is {context.dtype} but the flow is {like.dtype}; "
            f"pass context.to({like.dtype})."
        )
    return context


def edges_of(flow: Flow) -> tuple[float, ...]:
    """Return the times at which a flow's blocks start, and then its end."""
    return (0.0, *flow.knots, flow.t1)


def even_knots(t1: float, blocks: int) -> tuple[float, ...]:
    """Return the times that cut [0, t1] into equal blocks."""
    return tuple(t1 * index / blocks for index in range(1, blocks))


def checked_knots(knots: Any, t1: float, blocks: int) -> tuple[float, ...]:
    """Return the times between blocks as numbers, if they rise strictly within (0, t1)."""
    times = knots.tolist() if hasattr(knots, "tolist") else knots
    if not isinstance(times, Sequence) or not all(isinstance(t, Real) for t in times):
        raise TypeError(f"knots must be a list of times, got {knots!r}.")
    if len(times) != blocks - 1:
        raise ValueError(
            f"knots must hold the times between blocks, of which there are {blocks - 1}, "
            f"got {len(times)}; leave out 0 and t1."
        )
    if not all(earlier < later for earlier, later in pairwise([0, *times, t1])):
        raise ValueError(f"knots must rise strictly between 0 and t1={t1}, got {list(times)}.")
    return tuple(map(float, times))


def checked_times(
    times: Sequence[float] | Tensor, edges: Sequence[float], like: Tensor
) -> list[float] | Tensor:
    """Return times to save at: as numbers, unless they are a matrix, differentiated or unread."""
    if isinstance(times, Tensor) and times.ndim == 2:
        return _checked_rows_of_times(times, edges, like)
    t1 = edges[-1]
    if not isinstance(times, Sized) or getattr(times, "ndim", 1) != 1 or not len(times):
        raise ValueError(
            f"times must be a sequence or a vector of at least one time, got {times!r}."
        )
    if not isinstance(times, Tensor):
        return [float(_checked_time(t, t1, like)) for t in times]
    vector = torch.as_tensor(_checked_time(times, t1, like))
    if vector.requires_grad or not can_read(vector):
        return vector
    return [min(t, t1) for t in vector.tolist()]


def _check_points(flow: Flow, x: Value, *, jet: bool) -> None:
    if isinstance(x, Jet):
        if not jet:
            raise JetUnsupportedError("of a flow's methods, only log_prob takes jets")
        if any(isinstance(part, Jet) for part in (x.value, *x.rows())):
            raise JetUnsupportedError("it nests two differentiations of a flow")
    elif not isinstance(x, Tensor):
        raise TypeError(
            f"The points must be a tensor, got {type(x).__name__}; use torch.as_tensor."
        )
    like = reference_tensor(flow)
    if like is None and not x.is_floating_point():
        raise ValueError(f"The points are {x.dtype}; pass x.float() or x.double().")
    if like is not None and (x.dtype, x.device) != (like.dtype, like.device):
        raise ValueError(
            f"The points are {x.dtype} on {x.device}, but the flow is {like.dtype} on "
            f"{like.device}; move one to the other with .to(...)."
        )


def _needs_check(times: Tensor) -> bool:
    return can_read(times) and not times_are_trusted.get()


def _checked_rows_of_times(times: Tensor, edges: Sequence[float], like: Tensor) -> Tensor:
    t1, blocks = edges[-1], len(edges) - 1
    sound = len(times) == blocks and times.numel() > 0
    if sound and _needs_check(times):
        slack = 1e-6 * t1  # A time may have been rounded across the end of its block.
        sound = all(
            earlier <= later + slack
            for index, row in enumerate(times.tolist())
            for earlier, later in pairwise([edges[index], *row, edges[index + 1]])
        )
    if not sound:
        raise ValueError(
            f"A matrix of times must have one row for each of the flow's {blocks} blocks, which "
            f"rises within that block's span, got {times!r}."
        )
    return non_inference(times).to(device=like.device, dtype=like.dtype)


def _checked_time(t: float | Tensor, t1: float, x: Tensor) -> float | Tensor:
    if isinstance(t, Tensor):
        # The end is compared in t's own precision, in which it may have been rounded up.
        if _needs_check(t) and not (inside := (t >= 0) & (t <= t1)).all():
            raise ValueError(f"t must lie in [0, {t1}], got {t[~inside].flatten()[0].item()}.")
        return non_inference(t).to(device=x.device, dtype=x.dtype)
    if not isinstance(t, Real) or not 0 <= t <= t1:
        raise ValueError(f"t must be a number or a tensor within [0, {t1}], got {t!r}.")
    return float(t)


def _broadcast(
    lead: tuple[int, ...], other: tuple[int, ...], name: str, given: Tensor
) -> tuple[int, ...]:
    if other == lead:
        return lead
    try:
        return tuple(torch.broadcast_shapes(lead, other))
    except (RuntimeError, ValueError):
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, which does not fit points with leading axes "
            f"{lead}; give one for all the points, or one for each."
        ) from None
