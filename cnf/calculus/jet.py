"""A tensor with its first and second derivatives, which PyTorch code can take as an input."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.errors import UntraceableError
from cnf.calculus.frame import Frame
from cnf.calculus.summed_chains import SummedChains, pays_off

Value = Any
"""A tensor or a jet. A jet's parts are jets again when differentiations nest."""

_METADATA = {"shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "is_meta", "is_nested"}
_OPERATORS = (
    "add radd iadd sub rsub isub mul rmul imul truediv rtruediv itruediv pow rpow ipow "
    "matmul rmatmul neg abs lt le gt ge eq ne getitem setitem bool"
)


class Jet:
    """A quantity u(x) with its derivatives along some directions in x.

    `value` is u. `first` and `second` each have one more axis in front: for the directions, and
    for the rows that `frame` describes. A `second` of `None` is zero.

    A jet is deliberately not a `Tensor`: code that bypasses the table of rules fails loudly
    instead of dropping the derivatives.
    """

    __array_ufunc__ = None  # A NumPy scalar on the left then leaves the operation to the jet.

    def __init__(self, value: Value, first: Value, second: Value | None, frame: Frame) -> None:
        self.value = value
        self.first = first
        self.second = second
        self.frame = frame
        self.aliased = False  # Whether the tensor that it stands for may share memory with another.

    def chain(self, value: Value, slope: Value, bend: Value | None) -> "Jet":
        """Return the jet of an elementwise g(u), given g, g' and g'' at `self.value`."""
        return self.chains([value, slope, bend][: 1 + self.frame.order])[0]

    def chains(self, terms: list[Value]) -> list["Jet"]:
        """Return the jets of g(u), g'(u) and so on, as far as these derivatives of g reach."""
        if self.frame.curvature == "sum" and pays_off(self.first, self.second, terms[1:]):
            flat = SummedChains.apply(self.first, self.second, *terms[1:])
            return [
                Jet(*jet, self.frame) for jet in zip(terms, flat[::2], flat[1::2], strict=False)
            ]
        # Against a lone row, a missing axis would cost the backward pass a sum over that row.
        rows = [g[None] if isinstance(g, Tensor) and g.ndim else g for g in terms[1:]]
        seconds: list[Value] = [None] * len(rows)
        if self.frame.order == 2:
            left, right = self.frame.factors(self.first, self.first)
            squares = self.frame.collect(left * right)
            seconds = [bend * squares for bend in rows[1:]]
            if self.second is not None:
                pairs = zip(seconds, rows, strict=False)
                seconds = [torch.addcmul(second, slope, self.second) for second, slope in pairs]
        return [
            Jet(value, slope * self.first, second, self.frame)
            for value, slope, second in zip(terms, rows, seconds, strict=False)
        ]

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Jet":
        """Return the jet of `linear(u)`, for a linear function of one tensor."""
        result = linear_map(linear, self)
        for jet in (self, *(result if isinstance(result, tuple) else [result])):
            jet.aliased = True  # The function may return a view.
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
        raise UntraceableError("it converts to a NumPy array")

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Jet"]:
        return iter(self.unbind(0))

    def __repr__(self) -> str:
        return f"Jet(shape={tuple(self.shape)}, directions={len(self.first)})"


def _dispatch(op: Callable, /, *args: Any, **kwargs: Any) -> Any:
    from cnf.calculus.tracing import dispatch  # The rules are written in terms of jets.

    return dispatch(op, args, kwargs)


def _operator(op: Callable) -> Callable:
    return lambda *args: _dispatch(op, *args)


for _name in _OPERATORS.split():
    setattr(Jet, f"__{_name}__", _operator(getattr(Tensor, f"__{_name}__")))


def newest_frame(operands: Iterable[Any]) -> Frame | None:
    """Return the frame to differentiate in; operands of older frames are constants in it."""
    newest = None
    for operand in operands:
        if isinstance(operand, Jet) and (newest is None or operand.frame.level > newest.level):
            newest = operand.frame
    return newest


def parts(u: Value, frame: Frame) -> tuple[Value, Value | None, Value | None]:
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
