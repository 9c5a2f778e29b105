"""Jet rules for elementwise functions, and for operations that are composed of others."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cnf._torch_compat import pytree
from cnf.calculus import elementwise
from cnf.calculus.decompositions import DECOMPOSITIONS
from cnf.calculus.diagnostics import DerivativeError, report
from cnf.calculus.elementwise import Autograd, Power, Series, Softplus, expand
from cnf.calculus.jet import Jet, Value, mark_aliased, plain
from cnf.calculus.rules import rule
from solvers.trusted import detach

_SERIES: dict[str, Series] = {
    "tanh": elementwise.tanh,
    "sigmoid expit": elementwise.sigmoid,
    "silu": elementwise.silu,
    "sin": elementwise.sin,
    "cos": elementwise.cos,
    "exp": elementwise.exp,
    "log": elementwise.log,
    "square": Power(2),
    "sqrt": Power(0.5),
    "rsqrt": Power(-0.5),
    "reciprocal": Power(-1),
}


def _from_series(series: Series) -> Callable:
    return lambda op, input, inplace=False: expand(series, input, 1)[0]


for _names, _series in _SERIES.items():
    rule(_names)(_from_series(_series))


@rule("softplus")
def _softplus(op: Callable, input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    series = Softplus(beta, threshold)
    return expand(series, input, 1)[0] if series.smooth else by_autograd(op, input, beta, threshold)


@rule("mish")
def _mish(op: Callable, input: Value, inplace: bool = False) -> Value:
    return input * torch.tanh(expand(Softplus(), input, 1)[0])


@rule("pow __pow__")
def _power(op: Callable, input: Value, exponent: Value) -> Value:
    if isinstance(exponent, int | float):
        return expand(Power(exponent), input, 1)[0]
    # Torch's own higher derivatives are NaN where the base is 0, and wrong where the exponent is.
    if not isinstance(exponent, Jet):
        if not isinstance(exponent, Tensor):
            return by_autograd(op, input, exponent)
        if (dtype := torch.result_type(plain(input), exponent)) != input.dtype:
            input = input.to(dtype)
        shape = torch.broadcast_shapes(input.shape, exponent.shape)
        input = input if input.shape == shape else input.expand(shape)
        return expand(partial(elementwise.powers, exponent.to(dtype)), input, 1)[0]
    if not isinstance(input, Jet | Tensor):
        return by_autograd(lambda power: input**power, exponent)
    # u^v = u^c exp((v - c) log u), with c the exponent's value as a constant.
    constant = detach(plain(exponent))
    log = torch.where(plain(input) == 0, torch.ones_like(input), input).to(constant.dtype).log()
    return input**constant * ((exponent - constant) * log).exp()


@rule("float_power")
def _float_power(op: Callable, input: Value, exponent: Value) -> Value:
    operands = (u.double() if isinstance(u, Jet | Tensor) else u for u in (input, exponent))
    return _power(torch.pow, *operands)


@rule("logaddexp")
def _logaddexp(op: Callable, input: Value, other: Value) -> Value:
    peak = torch.maximum(detach(plain(input)), detach(plain(other))).nan_to_num(0.0, 0.0, 0.0)
    return ((input - peak).exp() + (other - peak).exp()).log() + peak


@rule(
    "expm1 log1p log2 log10 exp2 erf erfc ndtr sinh cosh tan atan asinh logit logsigmoid "
    "tanhshrink softsign relu relu6 leaky_relu elu selu celu hardtanh hardswish hardsigmoid "
    "abs __abs__ clamp clamp_min clamp_max clip __rpow__"
)
def by_autograd(op: Callable, input: Value | None = None, *args: Any, **kwargs: Any) -> Value:
    """The rule for any function that acts elementwise on its first argument."""
    others = [*args, *kwargs.values()]
    if not isinstance(input, Jet) or any(isinstance(other, Jet) for other in others):
        return NotImplemented
    report("autodiff")
    shapes = [other.shape for other in others if isinstance(other, Tensor)]
    if shapes:
        input = input.expand(torch.broadcast_shapes(input.shape, *shapes))
    return expand(Autograd(lambda u: op(u, *args, **kwargs)), input, 1)[0]


@rule("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def _dropout(
    op: Callable, input: Value, p: float = 0.5, training: bool = True, **options: Any
) -> Value:
    if options.get("train", training) and p > 0:
        raise DerivativeError("Dropout in training mode makes the function random; call eval().")
    return input


@rule(
    "size dim numel nelement is_floating_point is_complex is_contiguous element_size __bool__ "
    "lt le gt ge eq ne __lt__ __le__ __gt__ __ge__ __eq__ __ne__ isfinite isnan isinf isclose "
    "any all argmax argmin argsort zeros_like ones_like full_like empty_like rand_like randn_like "
    "new_zeros new_ones new_full new_empty"
)
def _without_derivatives(op: Callable, *args: Any, **kwargs: Any) -> Any:
    return op(*pytree.tree_map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


@rule("detach")
def _detach(op: Callable, input: Value) -> Tensor:
    report("detach")
    mark_aliased(input)
    return plain(input).detach()  # The user's own cut, which is not trusted.


@rule("", *DECOMPOSITIONS)
def _decomposed(op: Callable, *args: Any, **kwargs: Any) -> Any:
    return DECOMPOSITIONS[op](*args, **kwargs)


def _stable_shift(u: Value, dim: Any) -> Tensor:
    """Return a shift that keeps exponentials in range, and cancels exactly."""
    return detach(plain(u)).amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)


@rule("softmax log_softmax")
def _softmax(op: Callable, input: Value, dim: Any = None, dtype: Any = None, **_: Any) -> Value:
    if dim is None or dtype is not None:
        return NotImplemented
    shifted = input - _stable_shift(input, dim)
    weights = shifted.exp()
    total = weights.sum(dim, keepdim=True)
    return shifted - total.log() if "log" in op.__name__ else weights / total


@rule("logsumexp")
def _logsumexp(op: Callable, input: Value, dim: Any, keepdim: bool = False) -> Value:
    peak = _stable_shift(input, dim)
    result = (input - peak).exp().sum(dim, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dim)


@rule("var std")
def _variance(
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
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if attn_mask is not None or enable_gqa:
        return NotImplemented  # A row that a mask hides wholly needs torch's own care.
    logits = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).triu(1)
        logits = logits.masked_fill(future, -math.inf)
    return functional.dropout(logits.softmax(-1), dropout_p) @ value
