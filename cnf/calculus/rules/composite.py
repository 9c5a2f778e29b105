"""Rules that spell an operation out in others that have rules."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.elementwise import Power, expand
from cnf.calculus.jet import Value, plain
from cnf.calculus.rules.table import rule
from cnf.calculus.spelling import SPELLINGS


@rule("", *SPELLINGS)
def _spelt_out(op: Callable, *args: Any, **kwargs: Any) -> Any:
    return SPELLINGS[op](*args, **kwargs)


def _peak(u: Value, dim: Any) -> Tensor:
    """Return a shift that keeps exponentials in range, and cancels exactly."""
    return plain(u).detach().amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


@rule("softmax log_softmax")
def _softmax(op: Callable, input: Value, dim: Any = None, dtype: Any = None, **_: Any) -> Value:
    if dim is None or dtype is not None:
        return NotImplemented
    shifted = input - _peak(input, dim)
    weights = shifted.exp()
    total = weights.sum(dim, keepdim=True)
    return shifted - total.log() if "log" in op.__name__ else weights / total


@rule("logsumexp")
def _logsumexp(op: Callable, input: Value, dim: Any, keepdim: bool = False) -> Value:
    peak = _peak(input, dim)
    result = (input - peak).exp().sum(dim, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dim)


@rule("var std")
def _spread(
    op: Callable,
    input: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    if dim is None or isinstance(dim, bool):
        return NotImplemented
    mean = input.mean(dim, keepdim=True)
    freedom = input.numel() / mean.numel() - (int(unbiased) if correction is None else correction)
    variance = (input - mean).square().sum(dim, keepdim=keepdim) / freedom
    return variance.sqrt() if op.__name__ == "std" else variance


def _length(square: Tensor) -> Iterator[Tensor]:
    """Yield the square root's series. At zero the slope is 0, as in torch, and the rest inf."""
    zero = square == 0
    safe = Power(0.5)(square.masked_fill(zero, 1))
    yield next(safe).masked_fill(zero, 0)
    yield next(safe).masked_fill(zero, 0)
    for term in safe:
        yield term.masked_fill(zero, math.inf)


@rule("norm", torch.linalg.norm, torch.linalg.vector_norm)
def _norm(
    op: Callable, input: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, **more: Any
) -> Value:
    ord = more.pop("p", ord)
    of_matrices = op is torch.linalg.norm and ord == 2 and not isinstance(dim, int)
    if ord not in (None, 2, "fro") or of_matrices or any(v is not None for v in more.values()):
        return NotImplemented
    axes = tuple(range(input.ndim)) if dim is None else dim
    return expand(_length, input.square().sum(axes, keepdim=keepdim), 1)[0]


@rule("glu")
def _glu(op: Callable, input: Value, dim: int = -1) -> Value:
    signal, gate = input.chunk(2, dim)
    return signal * gate.sigmoid()


@rule("", functional.scaled_dot_product_attention)
def _attention(
    op: Callable,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if attn_mask is not None or enable_gqa:
        return NotImplemented  # A row that a mask hides wholly needs torch's own care.
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    return functional.dropout(scores.softmax(-1), dropout_p) @ value
