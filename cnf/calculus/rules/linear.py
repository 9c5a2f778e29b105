"""Jet rules for linear and bilinear operations: sums, views, products and convolutions."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cnf._torch_compat import is_forward_mode, is_transformed
from cnf.calculus import algebra
from cnf.calculus.jet import Jet, Value, linear_map, mark_aliased, plain
from cnf.calculus.rules import promoted, rule, substituted


@rule("add __add__ __radd__")
def _add(op: Callable, input: Value, other: Value, *, alpha: float = 1) -> Value:
    return algebra.add(input, other if alpha == 1 else _scaled(other, alpha, input))


@rule("sub subtract __sub__")
def _subtract(op: Callable, input: Value, other: Value, *, alpha: float = 1) -> Value:
    return algebra.add(input, _scaled(other, -alpha, input))


def _scaled(term: Value, alpha: float, partner: Value) -> Value:
    return algebra.multiply(promoted(term, partner), alpha)


@rule("rsub __rsub__")
def _subtract_from(op: Callable, input: Value, other: Value, *, alpha: float = 1) -> Value:
    return _subtract(op, other, input, alpha=alpha)


@rule("neg negative __neg__")
def _negate(op: Callable, input: Value) -> Value:
    return linear_map(torch.neg, input, broadcasts=True)


@rule("sum mean")
def _reduce(
    op: Callable, input: Value, dim: Any = None, keepdim: bool = False, **more: Any
) -> Value:
    if more or input.ndim == 0 or dim is None or dim in ((), []):
        given = {} if dim is None and not keepdim else {"dim": dim, "keepdim": keepdim}
        return linear_map(lambda part: op(part, **given, **more), input)
    axes = [_from_end(axis, input) for axis in ([dim] if isinstance(dim, int) else dim)]
    return linear_map(lambda part: op(part, axes, keepdim), input, broadcasts=True)


@rule("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
def _reshape(op: Callable, input: Value, *args: Any, **kwargs: Any) -> Value:
    layout = plain(input).contiguous()
    result = algebra.reshape(input, tuple(op(layout, *map(plain, args), **kwargs).shape))
    mark_aliased(input, result)
    return result


@rule("expand_as type_as to")
def _like(op: Callable, input: Value, *args: Any, **kwargs: Any) -> Value:
    return _viewing(op, input, *map(plain, args), **kwargs)


@rule(
    "__getitem__ select narrow expand broadcast_to permute transpose t swapaxes swapdims movedim "
    "moveaxis diagonal chunk split tensor_split unbind unfold float double"
)
def _viewing(op: Callable, input: Value, *args: Any, **kwargs: Any) -> Any:
    result = _copying(op, input, *args, **kwargs)
    mark_aliased(input, *(result if isinstance(result, tuple) else [result]))
    return result


@rule(
    "index_select gather repeat tile repeat_interleave roll flip cumsum diff trace tril triu diag "
    "diag_embed avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_avg_pool3d interpolate pixel_shuffle pixel_unshuffle"
)
def _copying(op: Callable, input: Value, *args: Any, **kwargs: Any) -> Any:
    others = [*args, *kwargs.values()]
    if any(isinstance(other, Jet) for other in others) or (
        op.__name__ == "diff" and any(isinstance(other, Tensor) for other in others)
    ):
        return NotImplemented
    result = linear_map(lambda part: op(part, *args, **kwargs), input)
    return plain(result) if isinstance(result, Jet) and not result.is_floating_point() else result


@rule("contiguous")
def _contiguous(op: Callable, input: Value, **layout: Any) -> Value:
    mark_aliased(input)
    return input


@rule("clone")
def _clone(op: Callable, input: Jet, **layout: Any) -> Value:
    result = copy(input)
    result.aliased = False
    return result


@rule("cat concat concatenate")
def _concatenate(op: Callable, tensors: Sequence[Value], dim: int = 0) -> Value:
    dim = _from_end(dim, tensors[0])
    return linear_map(lambda *each: torch.cat(each, dim), *tensors, broadcasts=True)


@rule("stack hstack vstack column_stack")
def _stack(op: Callable, tensors: Sequence[Value], *args: Any, **kwargs: Any) -> Value:
    return linear_map(lambda *each: op(each, *args, **kwargs), *tensors)


@rule("broadcast_tensors")
def _broadcast(op: Callable, *tensors: Value) -> tuple[Value, ...]:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor.expand(shape) for tensor in tensors)


@rule("", functional.pad)
def _pad(op: Callable, input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    padded = linear_map(lambda part: op(part, pad, mode), input)
    return padded + op(torch.zeros_like(plain(input)), pad, mode, value) if value else padded


@rule("", torch.where)
def _where(op: Callable, condition: Tensor, input: Value, other: Value) -> Value:
    like = plain(input if isinstance(input, Jet) else other)
    branches = [u if isinstance(u, Jet | Tensor) else like.new_full((), u) for u in (input, other)]
    return algebra.where(condition, *branches)


@rule("", Tensor.where)
def _where_method(op: Callable, input: Value, condition: Tensor, other: Value) -> Value:
    return _where(op, condition, input, other)


@rule("masked_fill")
def _masked_fill(op: Callable, input: Value, mask: Tensor, value: Value) -> Value:
    return _where(op, mask, value, input)


def _from_end(axis: int, u: Value) -> int:
    """Number an axis from the end, where a jet's extra leading axes do not move it."""
    return axis - u.ndim if axis >= 0 else axis


@rule("mul multiply __mul__ __rmul__")
def _multiply(op: Callable, input: Value, other: Value) -> Value:
    return algebra.multiply(input, other)


@rule("div divide true_divide __truediv__")
def _divide(op: Callable, input: Value, other: Value, *, rounding_mode: Any = None) -> Value:
    if rounding_mode is not None:
        return NotImplemented
    other = promoted(other, input)
    return algebra.multiply(input, other.reciprocal() if isinstance(other, Jet) else 1 / other)


@rule("__rtruediv__")
def _divide_into(op: Callable, input: Value, other: Value) -> Value:
    return _divide(op, other, input)


@rule("addcmul")
def _addcmul(
    op: Callable, input: Value, tensor1: Value, tensor2: Value, *, value: Any = 1
) -> Value:
    return torch.add(input, algebra.multiply(promoted(tensor1, input), tensor2), alpha=value)


@rule("lerp")
def _lerp(op: Callable, input: Value, end: Value, weight: Value) -> Value:
    return input + weight * (end - input)


@rule("", functional.linear)
def _linear(op: Callable, input: Value, weight: Value, bias: Value | None = None) -> Value:
    if isinstance(weight, Jet):
        product = algebra.bilinear(op, input, weight)
    else:
        product = linear_map(lambda part: _distinct_rows(part, weight), input, broadcasts=True)
    return product if bias is None else algebra.add(product, bias)


def _distinct_rows(rows: Tensor, weight: Tensor) -> Tensor:
    """Apply a weight once to rows that are only broadcast, as the directions of an input are."""
    if weight.ndim != 2 or 0 not in rows.stride()[:-1]:
        return functional.linear(rows, weight)
    if (rows.requires_grad and torch.is_grad_enabled()) or is_forward_mode() or is_transformed():
        return functional.linear(rows, weight)  # Equal rows still have derivatives of their own.
    distinct = rows[tuple(slice(None if stride else 1) for stride in rows.stride()[:-1])]
    return functional.linear(distinct, weight).expand(*rows.shape[:-1], len(weight))


@rule("matmul __matmul__")
def _matmul(op: Callable, input: Value, other: Value) -> Value:
    if isinstance(other, Tensor) and other.ndim == 2:
        return _linear(functional.linear, input, other.T)
    return algebra.bilinear(torch.matmul, input, other)


@rule("__rmatmul__")
def _reflected_matmul(op: Callable, input: Value, other: Value) -> Value:
    return _matmul(op, other, input)


@rule("mm bmm mv dot inner outer kron tensordot cross", torch.linalg.vecdot, torch.linalg.cross)
def _bilinear(op: Callable, left: Value, right: Value, *args: Any, **kwargs: Any) -> Value:
    return algebra.bilinear(lambda a, b: op(a, b, *args, **kwargs), left, right)


@rule("einsum")
def _einsum(op: Callable, equation: str, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    slots = [i for i, operand in enumerate(operands) if isinstance(operand, Jet)]

    def contract(*factors: Tensor) -> Tensor:
        return op(equation, *substituted(operands, slots, factors))

    jets = [operands[i] for i in slots]
    if len(jets) > 2:
        return NotImplemented
    result = linear_map(contract, *jets) if len(jets) == 1 else algebra.bilinear(contract, *jets)
    if len(operands) == 1:
        mark_aliased(*jets, result)
    return result


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve(
    op: Callable, input: Value, weight: Value, bias: Value | None = None, *args: Any, **kwargs: Any
) -> Value:
    spatial = weight.ndim - 2

    def convolve(signal: Tensor, kernel: Tensor) -> Tensor:
        stacked = signal.reshape(-1, *signal.shape[-spatial - 1 :])
        result = op(stacked, kernel, None, *args, **kwargs)
        return result.reshape(*signal.shape[: -spatial - 1], *result.shape[1:])

    if isinstance(weight, Jet):
        product = algebra.bilinear(convolve, input, weight)
    else:
        product = linear_map(lambda part: convolve(part, weight), input, broadcasts=True)
    return product if bias is None else algebra.add(product, bias.reshape(-1, *[1] * spatial))
