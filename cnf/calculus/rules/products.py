"""Rules for products: elementwise, of matrices, and convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus import algebra
from cnf.calculus.jet import Jet, Value, linear_map
from cnf.calculus.rules.table import mark_aliased, promoted, rule
from solvers.host import is_forward_mode, is_transformed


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
def _linear(op: Callable, input: Value, weight: Value, bias: Value = None) -> Value:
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
        filled = dict(zip(slots, factors, strict=True))
        return op(equation, *(filled.get(i, operand) for i, operand in enumerate(operands)))

    jets = [operands[i] for i in slots]
    if len(jets) > 2:
        return NotImplemented
    result = linear_map(contract, *jets) if len(jets) == 1 else algebra.bilinear(contract, *jets)
    if len(operands) == 1:
        mark_aliased(*jets, result)
    return result


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolve(
    op: Callable, input: Value, weight: Value, bias: Value = None, *args: Any, **kwargs: Any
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
