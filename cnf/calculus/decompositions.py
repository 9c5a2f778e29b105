"""Decompositions of fused operations into simple ones.

Torch's own derivatives of the normalisations are wrong from the third order, those of attention
stop at the first, and those of tanh-GELU overflow. Jets use the same decompositions as their rules.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from cnf._torch_compat import pytree, refuses_inference_tensor
from cnf.calculus import elementwise
from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.jet import Jet, Value, plain
from cnf.calculus.tape import non_inference
from cnf.scopes import holding

_tracking: ContextVar[bool] = ContextVar("tracking", default=True)

# Parameter names are torch's, since callers may pass them by keyword.


def layer_norm(
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return _scale(_standardise(input, range(-len(normalized_shape), 0), eps), weight, bias)


def rms_norm(
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    mean_square = input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return _scale(input * torch.rsqrt(mean_square + eps), weight, None)


def group_norm(
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    groups = input.reshape(input.shape[0], num_groups, math.prod(input.shape[1:]) // num_groups)
    return _scale_channels(_standardise(groups, [-1], eps).reshape(input.shape), weight, bias)


def _channel_norm(op: Callable, flag: str, default: bool, batch_axes: list[int]) -> Callable:
    """Decompose batch or instance norm; `flag` is the argument that asks for fresh statistics."""

    def decomposition(
        input: Value,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Value | None = None,
        bias: Value | None = None,
        momentum: float = 0.1,
        eps: float = 1e-5,
        **mode: bool,
    ) -> Value:
        if not mode.get(flag, default):
            shift, variance = _channels(running_mean, input), _channels(running_var, input)
            if shift is None or variance is None:
                raise ValueError("A norm in evaluation mode needs running_mean and running_var.")
            return _scale_channels((input - shift) * torch.rsqrt(variance + eps), weight, bias)
        if batch_axes and isinstance(input, Jet):
            raise DerivativeError(
                "Batch norm in training mode makes a sample depend on its neighbours; "
                "call eval() on it, or use LayerNorm or GroupNorm."
            )
        if running_mean is not None and _tracking.get():
            with torch.no_grad():  # Only to update the running statistics.
                op(plain(input), running_mean, running_var, None, None, True, momentum, eps)
        axes = [*batch_axes, *range(2, input.ndim)]
        return _scale_channels(_standardise(input, axes, eps), weight, bias)

    return decomposition


def _in_builtin_order(decomposition: Callable, flag: str) -> Callable:
    """Adapt a channel norm to the arguments of `torch.batch_norm` and `torch.instance_norm`."""
    return lambda x, weight, bias, mean, variance, fresh, momentum, eps, _: decomposition(
        x, mean, variance, weight, bias, momentum, eps, **{flag: fresh}
    )


def gelu(input: Value, approximate: str = "none") -> Value:
    return elementwise.expand(elementwise.GELUS[approximate], input, 1)[0]


def normalize(
    input: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Value:
    """Decompose `normalize` without the clamp that would pass for a kink."""
    length = torch.linalg.vector_norm(input, p, dim, keepdim=True)
    return input / torch.where(length > eps, length, eps)


def cdist(x1: Value, x2: Value, p: float = 2.0, compute_mode: str = "") -> Value:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


def _standardise(x: Value, axes: Sequence[int], eps: float) -> Value:
    centred = x - x.mean(tuple(axes), keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(tuple(axes), keepdim=True) + eps)


def _scale(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _channels(per_channel: Value | None, x: Value) -> Value | None:
    return None if per_channel is None else per_channel.reshape(-1, *[1] * (x.ndim - 2))


def _scale_channels(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _scale(x, _channels(weight, x), _channels(bias, x))


_batch_norm = _channel_norm(functional.batch_norm, "training", False, [0])
_instance_norm = _channel_norm(functional.instance_norm, "use_input_stats", True, [])

DECOMPOSITIONS: dict[Callable, Callable] = {
    functional.layer_norm: layer_norm,
    torch.layer_norm: layer_norm,
    functional.rms_norm: rms_norm,
    torch.rms_norm: rms_norm,
    functional.group_norm: group_norm,
    torch.group_norm: group_norm,
    functional.batch_norm: _batch_norm,
    torch.batch_norm: _in_builtin_order(_batch_norm, "training"),
    functional.instance_norm: _instance_norm,
    torch.instance_norm: _in_builtin_order(_instance_norm, "use_input_stats"),
    functional.gelu: gelu,
    functional.normalize: normalize,
    torch.cdist: cdist,
}


class _Decomposer(TorchFunctionMode):
    def __torch_function__(
        self, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        op = DECOMPOSITIONS.get(op, op)
        try:
            return op(*args, **(kwargs or {}))
        except RuntimeError as error:
            if not refuses_inference_tensor(error):
                raise
        # The function closes over a tensor made in inference mode, and autograd needs a copy.
        args, kwargs = pytree.tree_map_only(Tensor, non_inference, (args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@contextmanager
def decomposed(*, track_statistics: bool = True) -> Iterator[None]:
    """Within this scope, run the decompositions in place of torch's fused operations."""
    with holding(_tracking, track_statistics), sdpa_kernel(SDPBackend.MATH), _Decomposer():
        yield
