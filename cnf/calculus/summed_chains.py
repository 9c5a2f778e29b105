"""`Jet.chains` for a Laplacian's frame, with a backward pass that takes a third fewer sweeps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from solvers.host import is_forward_mode, is_traced, is_transformed


def pays_off(first: Any, second: Any, terms: Sequence[Any]) -> bool:
    """Say whether these are plain tensors of one shape, whose gradient autograd is recording."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return (
        all(isinstance(x, Tensor) for x in (first, second, *terms))
        and first.requires_grad
        and all(x.shape == first.shape[1:] and x.dtype == first.dtype for x in terms)
        and second.shape[1:] == first.shape[1:]
        and not (is_transformed() or is_forward_mode() or is_traced())
    )


class SummedChains(torch.autograd.Function):
    """Maps u's `first` and `second`, and g', g'' and so on, to those two parts of each chain."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
        squares = (first * first).sum(0, keepdim=True)
        ctx.save_for_backward(first, second, squares, *terms)
        parts: list[Tensor] = []
        for slope, bend in pairwise(terms):
            parts += [slope * first, (bend * squares).addcmul_(slope, second)]
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, ...]:
        first, second, squares, *terms = ctx.saved_tensors
        if torch.is_grad_enabled():  # The saved ones have no graph.
            squares = (first * first).sum(0, keepdim=True)
        of_firsts, of_seconds = cotangents[::2], cotangents[1::2]
        of_squares = 2 * _dot(terms[1:], of_seconds)
        of_terms, owed = [], None
        for of_first, of_second in zip(of_firsts, of_seconds, strict=True):
            of_slope = torch.addcmul((of_first * first).sum(0, keepdim=True), of_second, second)
            of_terms.append(of_slope if owed is None else of_slope + owed)
            owed = of_second * squares  # to this chain's bend, which is the next one's slope
        return (
            _dot([*terms[:-1], of_squares], [*of_firsts, first]),
            _dot(terms[:-1], of_seconds),
            *(gradient.squeeze(0) for gradient in (*of_terms, owed) if gradient is not None),
        )


def _dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = torch.addcmul(total, a, b)
    return total
