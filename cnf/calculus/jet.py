"""Jets: tensors with their first and second derivatives, which PyTorch code can take as inputs.

An operation on a jet is looked up in `RULES`, and failing that goes to `FALLBACKS`. Importing the
package fills both.
"""

from __future__ import annotations  # torch 2.6 cannot compile a union in an inner function

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from types import BuiltinFunctionType, MethodDescriptorType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor

from cnf._torch_compat import (
    is_forward_grad_enabled,
    is_forward_mode,
    is_intercepted,
    is_transformed,
)
from cnf.calculus.diagnostics import JetUnsupportedError, current_tally, report_fallback
from solvers.trusted import TrustedFunction

# Torch takes a jet wherever it takes a tensor. Its stubs can be told so only by inheritance.
if TYPE_CHECKING:
    _TensorLike = Tensor
else:
    _TensorLike = object

Value: TypeAlias = Tensor
"""A tensor, or a jet in its place. A jet's parts are jets again when differentiations nest."""

Curvature = Literal["none", "sum", "each", "pairs"]

_levels: Iterator[int] = count()


@dataclass(frozen=True)
class Frame:
    """The settings that the jets of one differentiation share: which second derivatives they carry.

    Along directions v_1..v_K, the rows of a jet's `second` are, by `curvature`:

    - `none`: not carried;
    - `sum`: one row, the sum of D2[v_k, v_k];
    - `each`: K rows, D2[v_k, v_k];
    - `pairs`: D2[v_i, v_j] for i <= j, in the order of `torch.triu_indices`.

    Differentiations nest: a newer frame has a higher level, and its jets hold the older ones'.
    """

    curvature: Curvature
    level: int = field(default_factory=lambda: next(_levels), compare=False)

    @property
    def order(self) -> int:
        return 1 if self.curvature == "none" else 2

    def rows(self, directions: int) -> int:
        """Return how many rows `second` has."""
        pairs = directions * (directions + 1) // 2
        return {"none": 0, "sum": 1, "each": directions, "pairs": pairs}[self.curvature]

    def factors(self, left: Value, right: Value) -> tuple[Value, Value]:
        """Line up two sets of first derivatives, so that their product can be collected."""
        if self.curvature != "pairs":
            return left, right
        rows, columns = torch.triu_indices(left.shape[0], left.shape[0], device=left.device)
        return left.index_select(0, rows), right.index_select(0, columns)

    def collect(self, products: Value) -> Value:
        """Turn products of first derivatives into rows of `second`."""
        return products.sum(0, keepdim=True) if self.curvature == "sum" else products


_METADATA = {"shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "is_meta", "is_nested"}
_OPERATORS = (
    "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv pow rpow ipow "
    "matmul rmatmul neg abs lt le gt ge eq ne getitem setitem bool"
)
_IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_NEEDS_A_TENSOR = {"grad", "backward", "item", "numpy", "tolist", "register_hook", "__setitem__"}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}

RULES: dict[Callable, Callable] = {}
"""The rule of each operation, called as `rule(op, *args, **kwargs)`.

A rule may return `NotImplemented` to leave a form of its operation to the fallbacks.
"""

FALLBACKS: list[Callable] = []
"""Rules for any operation, tried in order. The last never declines."""


class Jet(_TensorLike):
    """A second-order Taylor jet: a quantity u(x) with its derivatives along some directions in x.

    The operators make jets, and pass them to a function in place of its input. A jet is
    deliberately not a `Tensor`, so that code which bypasses the rules fails instead of dropping the
    derivatives.

    Attributes:
        value: u itself.
        first: The first derivatives, with one more axis in front for the directions.
        second: The second derivatives, with one more axis in front, or `None` if they are zero.
        frame: Says which second derivatives the rows of `second` are.
    """

    __array_ufunc__ = None  # A NumPy scalar on the left then leaves the operation to the jet.

    def __init__(self, value: Value, first: Value, second: Value | None, frame: Frame) -> None:
        self.value = value
        self.first = first
        self.second = second
        self.frame = frame
        self.aliased = False  # Whether the tensor that it stands for may share memory with another.

    def chain(self, value: Value, slope: Value, bend: Value | None) -> Jet:
        """Return the jet of an elementwise function g(u), by the chain rule.

        Args:
            value: g at `self.value`.
            slope: Its first derivative there.
            bend: Its second derivative there, which a first-order jet ignores.
        """
        terms: list[Any] = [value, slope, bend]
        return self.chains(terms[: 1 + self.frame.order])[0]

    def chains(self, terms: list[Value]) -> list[Jet]:
        """Return the jets of g(u), g'(u) and so on, as far as these derivatives of g reach."""
        if self.frame.curvature == "sum" and _can_fuse_chains(self.first, self.second, terms[1:]):
            flat = _SummedChains.apply(self.first, self.second, *terms[1:])
            return [
                Jet(*jet, self.frame) for jet in zip(terms, flat[::2], flat[1::2], strict=False)
            ]
        rows = with_row_axis(terms[1:])
        seconds: Sequence[Value | None] = [None] * len(rows)
        if self.frame.order == 2:
            left, right = self.frame.factors(self.first, self.first)
            squares = self.frame.collect(left * right)
            seconds = bent = [bend * squares for bend in rows[1:]]
            if self.second is not None:
                pairs = zip(bent, rows[:-1], strict=True)
                seconds = [torch.addcmul(second, slope, self.second) for second, slope in pairs]
        return [
            Jet(terms[i], rows[i] * self.first, second, self.frame)
            for i, second in enumerate(seconds)
        ]

    def map(self, linear: Callable[[Tensor], Tensor]) -> Jet:
        """Return the jet of a linear function of u.

        Args:
            linear: A function of one tensor, which is applied to the value and to each derivative.
        """
        result = linear_map(linear, self)
        # The function may return a view.
        mark_aliased(self, *(result if isinstance(result, tuple) else [result]))
        return result

    def rows(self) -> list[Value]:
        """Return `first` and, unless it is `None`, `second`."""
        return [self.first] if self.second is None else [self.first, self.second]

    @classmethod
    def __torch_function__(
        cls, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _dispatch(op, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self.value, name)
        if name in ("T", "mT"):
            return self.map(lambda part: getattr(part, name))
        method = None if name.startswith("_") else getattr(Tensor, name, None)
        if not callable(method):
            raise AttributeError(f"a jet has no attribute {name!r}")
        return partial(_dispatch, method, self)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise JetUnsupportedError("it converts to a NumPy array")

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.unbind(0))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Jet(shape={tuple(self.shape)}, directions={len(self.first)})"


def _dispatch(op: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Apply an operation to arguments of which some are jets."""
    if not is_forward_grad_enabled():
        # Following a custom Function's forward pass would bypass its own backward pass.
        raise JetUnsupportedError("it calls a custom autograd.Function")
    if kwargs.get("out") is not None:
        raise JetUnsupportedError("it passes out=")
    if kwargs.get("inplace"):
        return _overwrite(args[0], _dispatch(op, *args, **{**kwargs, "inplace": False}))
    if op in RULES:
        result = RULES[op](op, *args, **_with_torch_keywords(op, kwargs))
        if result is not NotImplemented:
            count_numbers("by rule", result)
            return result
    name = getattr(op, "__name__", repr(op))
    if name in _NEEDS_A_TENSOR:
        raise JetUnsupportedError(f"it calls {name}")
    if name in _IN_PLACE_OPERATORS:
        return _overwrite(args[0], _dispatch(getattr(Tensor, "__" + name[3:]), *args, **kwargs))
    if name.endswith("_") and not name.endswith("__"):
        fresh = getattr(Tensor, name[:-1], None)
        if not callable(fresh):
            raise JetUnsupportedError(f"it calls {name}")
        return _overwrite(args[0], _dispatch(fresh, *args, **kwargs))
    report_fallback(
        f"Jets have no rule for {name}, so it takes slower autodiff; see register_jet_rule."
    )
    results = (fallback(op, *args, **kwargs) for fallback in FALLBACKS)
    return next(result for result in results if result is not NotImplemented)


def _overwrite(target: Value, result: Value) -> Jet:
    """Emulate an operation in place, which is sound only if nothing else sees the memory."""
    if not isinstance(target, Jet) or target.aliased or not isinstance(result, Jet):
        raise JetUnsupportedError("it writes in place to a view, an input or a constant")
    target.value, target.first, target.second = result.value, result.first, result.second
    target.frame = result.frame
    return target


def _with_torch_keywords(op: Callable, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Rename the NumPy keywords that torch's built-in operations accept, and rules do not."""
    if kwargs and isinstance(op, BuiltinFunctionType | MethodDescriptorType):
        return {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    return kwargs


def _operator(op: Callable) -> Callable:
    return lambda *args: _dispatch(op, *args)


for _name in _OPERATORS.split():
    setattr(Jet, f"__{_name}__", _operator(getattr(Tensor, f"__{_name}__")))


def mark_aliased(*values: Any) -> None:
    """Note that these jets stand for tensors which may be views of one another."""
    for value in values:
        if isinstance(value, Jet):
            value.aliased = True


def count_numbers(way: str, *values: Any) -> None:
    """Add the size of the largest of these jets to the tally, if one is kept."""
    if (counts := current_tally()) is not None:
        counts[way] += max((plain(u).numel() for u in values if isinstance(u, Jet)), default=0)


def newest_frame(operands: Iterable[Any]) -> Frame | None:
    """Return the frame to differentiate in; operands of older frames are constants in it."""
    newest = None
    for operand in operands:
        if isinstance(operand, Jet) and (newest is None or operand.frame.level > newest.level):
            newest = operand.frame
    return newest


def parts(u: Any, frame: Frame) -> tuple[Value, Value | None, Value | None]:
    """Return u's value, first and second in a frame, with `None` for zero."""
    if isinstance(u, Jet) and u.frame.level == frame.level:
        return u.value, u.first, u.second
    return u, None, None


def plain(u: Value) -> Tensor:
    """Return the tensor that u stands for, without derivatives."""
    return plain(u.value) if isinstance(u, Jet) else u


def zero_rows(rows: int, like: Value) -> Tensor:
    """Return derivatives that are zero, without allocating them."""
    return plain(like).new_zeros(()).expand(rows, *like.shape)


def with_row_axis(factors: Sequence[Value]) -> list[Value]:
    """Return factors of a jet's rows, each tensor with an axis of one row in front.

    Against a lone row, a missing axis would cost the backward pass a sum over that row.
    """
    return [x[None] if isinstance(x, Tensor) and x.ndim else x for x in factors]


def linear_map(fn: Callable, *operands: Value, broadcasts: bool = False) -> Any:
    """Apply a function that is linear in its operands together to all parts of their jets.

    `broadcasts` says that `fn` already treats extra leading axes as a batch, which saves a `vmap`.
    """
    frame = newest_frame(operands)
    if frame is None:
        return fn(*operands)
    values, firsts, seconds = zip(*[parts(u, frame) for u in operands], strict=True)
    over_rows = fn if broadcasts else torch.vmap(fn)

    def derive(rows: tuple[Value | None, ...]) -> Any:
        counts = [part.shape[0] for part in rows if part is not None]
        if not counts:
            return None
        filled = [
            zero_rows(counts[0], value) if part is None else part
            for part, value in zip(rows, values, strict=True)
        ]
        return linear_map(over_rows, *filled, broadcasts=broadcasts)

    value = linear_map(fn, *values, broadcasts=broadcasts)
    first, second = derive(firsts), derive(seconds)
    if not isinstance(value, tuple):
        return Jet(value, first, second, frame)
    pieces = zip(value, first, second or [None] * len(value), strict=True)
    return tuple(Jet(*piece, frame) for piece in pieces)


def _can_fuse_chains(first: Any, second: Any, terms: Sequence[Any]) -> bool:
    """Say whether `_SummedChains` can serve: plain tensors of one shape, with a recorded graph."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return (
        all(isinstance(x, Tensor) for x in (first, second, *terms))
        and first.requires_grad
        and all(x.shape == first.shape[1:] and x.dtype == first.dtype for x in terms)
        and second.shape[1:] == first.shape[1:]
        and not (is_transformed() or is_forward_mode() or is_intercepted())
    )


class _SummedChains(TrustedFunction):
    """`Jet.chains` for a Laplacian, with a backward pass that takes a third fewer sweeps.

    It maps u's `first` and `second`, and g', g'' and so on, to those two parts of each chain.
    """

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
