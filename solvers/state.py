"""The state as a tuple of tensors: its arithmetic, and its norm for each sample."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from solvers._torch_compat import is_transformed
from solvers.packed import PackedSum, counts_launches
from solvers.trusted import detach

State = tuple[Tensor, ...]


def batch_size(state: State) -> int | None:
    """The first axis that all parts share; a state without one is a single sample."""
    first = state[0].shape[:1]
    return first[0] if first and all(part.shape[:1] == first for part in state) else None


def detached(state: State) -> State:
    return tuple(detach(part) for part in state)


def is_recorded(*states: State) -> bool:
    """Whether autograd is recording the derivatives of any of the states."""
    return torch.is_grad_enabled() and any(x.requires_grad for y in states for x in y)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which costs as much as a sum even where it changes nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def as_real(x: Tensor) -> Tensor:
    """A complex tensor with its two components on a new last axis, and a real one as it is."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def per_sample(values: Tensor, part: Tensor) -> Tensor:
    """A shared value, or one for each sample, shaped to broadcast against `part`."""
    if values.ndim == 0 or values.ndim == part.ndim:
        return values
    return values.reshape(values.shape[0], *[1] * (part.ndim - 1))


def select(condition: Tensor, chosen: State, other: State) -> State:
    """Each sample from `chosen` where the condition holds, and otherwise from `other`."""
    pairs = zip(chosen, other, strict=True)
    return tuple(torch.where(per_sample(condition, a), a, b) for a, b in pairs)


def difference(left: State, right: State) -> State:
    return tuple(map(torch.sub, left, right))


def inner_product(left: State, right: State, rows: int) -> Tensor:
    """The inner product of two states: of each sample if `rows` is the batch, or one of all."""
    pairs = zip(left, right, strict=True)
    products = [(a * b).reshape(rows, a.numel() // max(rows, 1)) for a, b in pairs]
    return torch.cat(products, dim=1).sum(dim=1)


def combine(
    start: State | None, stages: Sequence[State], weights: Sequence[float], size: float | Tensor
) -> State:
    """start + size * (the weighted sum of the stages). A CPU adds term by term, in place."""
    if start is not None and not any(weights):
        return start
    if isinstance(size, Tensor):
        sums = combine(None, stages, weights, 1.0)
        if start is None:
            return tuple(k * per_sample(size, k) for k in sums)
        return tuple(y.addcmul(k, per_sample(size, k)) for y, k in zip(start, sums, strict=True))
    terms = [(stage, weight) for stage, weight in zip(stages, weights, strict=True) if weight]
    if not terms:
        return tuple(map(torch.zeros_like, stages[0]))
    if counts_launches(stages[-1]) and len(terms) * len(stages[0]) > 2:
        tensors = [*(start or ()), *(part for stage, _ in terms for part in stage)]
        return PackedSum.apply(tuple(weight for _, weight in terms), size, len(stages[0]), *tensors)
    # Under vmap a later stage may be batched when the running sum is not.
    add = torch.add if is_transformed() else Tensor.add_
    (first, factor), *later = terms
    totals = []
    for index, k in enumerate(first):
        alpha = size * factor
        total = k * alpha if start is None else torch.add(start[index], k, alpha=alpha)
        for stage, weight in later:
            total = add(total, stage[index], alpha=size * weight)
        totals.append(total)
    return tuple(totals)


def stack(states: Sequence[State], like: State) -> State:
    """The states on a new first axis; there may be none."""
    if not states:
        return tuple(part.new_empty(0, *part.shape) for part in like)
    return tuple(torch.stack(parts) for parts in zip(*states, strict=True))


def flatten(state: State) -> Tensor:
    return torch.cat([part.reshape(-1) for part in state])


def unflatten(flat: Tensor, like: State) -> State:
    pieces = flat.split([part.numel() for part in like])
    return tuple(piece.reshape(part.shape) for piece, part in zip(pieces, like, strict=True))


@dataclass(frozen=True)
class SampleNorm:
    """The norm of step control: each sample's root mean square over a group of the state's parts.

    Of several groups, the largest counts. Parts in `shared` have no batch axis and count against
    every sample. Parts in neither are not measured.
    """

    batch: int | None
    groups: tuple[slice, ...] = field(default_factory=lambda: (slice(None),))
    shared: slice = field(default_factory=lambda: slice(0))

    def __call__(self, state: State) -> Tensor:
        """One value for each sample; a state without a batch axis is one sample."""
        if len(state) == 1 and self.batch and state[0].ndim == 2 and (count := state[0].shape[1]):
            return torch.linalg.vector_norm(state[0], dim=1).mul_(count**-0.5)
        sizes = [_mean_square(state[group], self.batch) for group in self.groups]
        sizes += [_mean_square((part,), None) for part in state[self.shared]]
        return functools.reduce(torch.maximum, sizes).sqrt()

    def worst(self, state: State) -> Tensor:
        """The largest sample's value, or NaN if any is NaN."""
        sizes = self(state)
        return sizes.max() if sizes.numel() else sizes.sum()

    def zero_if_finite(self, state: State) -> Tensor:
        """NaN for each sample that holds NaN or infinity, and zero for the others."""
        return self(tuple(detach(part) * 0 for part in state))

    def non_finite(self, state: State) -> list[int]:
        """The samples that hold NaN or infinity."""
        return true_indices(self.zero_if_finite(state).isnan())


@dataclass(frozen=True)
class Tolerance:
    """The relative and the absolute tolerance of each part, as numbers or along its last axes."""

    rtol: tuple[float | Tensor, ...] = ()
    atol: tuple[float | Tensor, ...] = ()

    def scale(self, y: State, other: State | None = None) -> State:
        """atol + rtol * |y|, or that of the `other` state wherever it is larger."""
        sizes = [detach(part).abs() for part in y]
        if other is not None:
            sizes = [a.maximum(detach(b).abs()) for a, b in zip(sizes, other, strict=True)]
        triples = zip(sizes, self.rtol, self.atol, strict=True)
        return tuple(size.mul_(rtol).add_(atol) for size, rtol, atol in triples)

    def spread(self, like: State) -> tuple[State, State]:
        """Both tolerances, as states."""
        rtol, atol = (
            tuple(torch.zeros_like(part) + x for part, x in zip(like, each, strict=True))
            for each in (self.rtol, self.atol)
        )
        return rtol, atol


def true_indices(mask: Tensor) -> list[int]:
    """The indices of the true entries. Unlike `tolist`, `int` works inside `torch.func.grad`."""
    return [int(index) for index in mask.nonzero()[:, 0]]


def _mean_square(parts: State, batch: int | None) -> Tensor:
    sums, count = [], 0
    for part in parts:
        squares = part.square()
        if batch is None:
            squares = squares.reshape(1, -1)
        count += math.prod(squares.shape[1:])
        sums.append(squares.sum(tuple(range(1, squares.ndim))) if squares.ndim > 1 else squares)
    return functools.reduce(torch.add, sums) / max(count, 1)
