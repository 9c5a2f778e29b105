"""Rules for elementwise functions, and for operations that have no derivative to carry."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from cnf.calculus import elementwise
from cnf.calculus.elementwise import Autograd, Power, Series, Softplus, expand
from cnf.calculus.errors import DerivativeError
from cnf.calculus.events import report
from cnf.calculus.jet import Jet, Value, plain
from cnf.calculus.rules.table import mark_aliased, rule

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
    if isinstance(input, Jet):
        return by_autograd(op, input, exponent)
    return by_autograd(lambda power: input**power, exponent)


@rule(
    "expm1 log1p log2 log10 exp2 erf erfc ndtr sinh cosh tan atan asinh logit logsigmoid "
    "tanhshrink softsign relu relu6 leaky_relu elu selu celu hardtanh hardswish hardsigmoid "
    "abs __abs__ clamp clamp_min clamp_max clip __rpow__"
)
def by_autograd(op: Callable, input: Value = None, *args: Any, **kwargs: Any) -> Value:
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
    return op(*tree_map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


@rule("detach")
def _detach(op: Callable, input: Value) -> Tensor:
    report("detach")
    mark_aliased(input)
    return plain(input).detach()
