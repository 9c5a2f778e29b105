"""The user's state, which may be nested, complex or in half precision, and the solver's own.

The solver's is a flat tuple of real tensors in single or double precision. Half precision cannot
hold a state: a short step's change is below its resolution, and would be lost.
"""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from solvers._torch_compat import pytree
from solvers.state import State, Tolerance, as_real, batch_size, cast


class Structure:
    """The translation between the two, for the state `y0`.

    Attributes:
        batch: The length of the axis that all the user's parts begin with, or None.
        dtype: The real dtype of the user's parts, and of the time that `f` gets.
        is_bare: Whether the user's state is one tensor, which the solver takes as it is.
    """

    def __init__(self, y0: object) -> None:
        self._kind, self._tree = type(y0), None
        if isinstance(y0, Tensor):
            self._kind, parts = Tensor, [y0]
        elif isinstance(y0, tuple | list) and all(isinstance(part, Tensor) for part in y0):
            parts = list(y0)
        else:
            parts, self._tree = pytree.tree_flatten(y0)
        _check_parts(parts, y0)
        self.batch, self.dtype = batch_size(tuple(parts)), _real_dtype(parts[0])
        self._inner = torch.float32 if self.dtype.itemsize < 4 else self.dtype
        self._complex = [part.is_complex() for part in parts]
        self._added_axis = self.batch is None and any(self._complex)
        self._plain = self._inner == self.dtype and not any(self._complex)
        self._own_times = False
        self.is_bare = self._plain and self._kind is Tensor

    def need_batch(self, *, own_times: bool) -> None:
        """Give the solver's state a batch axis, and with `own_times` give `f` a time a sample."""
        self._added_axis, self._own_times = self.batch is None, own_times
        self._plain = self._plain and not self._added_axis
        self.is_bare = self._plain and self._kind is Tensor

    def state(self, y0: object) -> State:
        """The solver's form of the state that this was made for."""
        return self._for_solver(self._parts(y0) or ())

    def derivative(self, result: object, given: State) -> State:
        """The solver's form of what `f` returned for the `given` parts, checked against them."""
        if self.is_bare:
            return (self._conform(result, given[0]),)
        if (parts := self._parts(result)) is None or len(parts) != len(given):
            raise ValueError(
                f"f returned {_describe(result)} for a state that is "
                f"{_describe(self.nest(given))}: return one derivative for each part, nested alike."
            )
        return self._for_solver([self._conform(*pair) for pair in zip(parts, given, strict=True)])

    def for_user(self, state: State, leading: int = 0) -> State:
        """The user's parts of a state that has so many `leading` axes of time."""
        if self._plain:
            return state
        parts = [part.squeeze(leading) if self._added_axis else part for part in state]
        return tuple(
            torch.complex(*part.to(self.dtype).unbind(-1)) if is_complex else part.to(self.dtype)
            for part, is_complex in zip(parts, self._complex, strict=True)
        )

    def nest(self, parts: State) -> Any:
        """The parts in the containers of `y0`."""
        if self._kind is Tensor:
            return parts[0]
        if self._tree is not None:
            return pytree.tree_unflatten(parts, self._tree)
        if self._kind is list:
            return list(parts)
        return self._kind(*parts) if hasattr(self._kind, "_fields") else parts

    def time(self, t: Tensor) -> Tensor:
        """The time as the user's functions get it."""
        if self._added_axis:
            t = t.reshape(())
        elif self._own_times and not t.ndim:
            t = t.expand(self.batch or 0, 1)
        return cast(t, self.dtype)

    def tolerance(self, rtol: object, atol: object, state: State) -> Tolerance:
        """Tolerances that are numbers or are nested as the state is, for each part."""
        if isinstance(rtol, Real) and isinstance(atol, Real):
            return Tolerance((float(rtol),) * len(state), (float(atol),) * len(state))
        y = self.nest(self.for_user(state))
        return Tolerance(*(tuple(self._spread(*x, y)) for x in (("rtol", rtol), ("atol", atol))))

    def _spread(self, name: str, value: Any, y: Any) -> list[float | Tensor]:
        if isinstance(value, Real):
            return [float(value)] * len(pytree.tree_leaves(y))
        pairs: Any = None
        if isinstance(y, Mapping) and isinstance(value, Mapping) and set(value) == set(y):
            pairs = [(value[key], y[key]) for key in y]
        elif isinstance(y, tuple | list) and isinstance(value, tuple) and len(value) == len(y):
            pairs = zip(value, y, strict=True)
        elif isinstance(y, Tensor) and y.shape[-1:] == (len(value),) and _is_vector(value):
            along = torch.tensor(value, dtype=self._inner, device=y.device)
            return [along[:, None] if y.is_complex() else along]
        if pairs is None:
            raise ValueError(
                f"{name} has {value!r} where y0 has {_describe(y)}: give a number, or nest it as "
                "y0 is. For a tensor, a sequence runs along the last axis."
            )
        return [x for pair in pairs for x in self._spread(name, *pair)]

    def _parts(self, value: Any) -> Sequence[Any] | None:
        if self._kind is Tensor:
            return (value,)
        if self._tree is None:
            return value if isinstance(value, tuple | list) else None
        try:
            return self._tree.flatten_up_to(value)
        except ValueError:
            return None

    def _for_solver(self, parts: Sequence[Tensor]) -> State:
        if self._plain:
            return tuple(parts)
        real = [as_real(part) for part in parts]
        return tuple((x[None] if self._added_axis else x).to(self._inner) for x in real)

    def _conform(self, derivative: object, part: Tensor) -> Tensor:
        if not isinstance(derivative, Tensor) or derivative.shape != part.shape:
            hint = " Here t has shape (batch, 1)." if self._own_times and self.batch else ""
            raise ValueError(
                f"f returned {_describe(derivative)} as the derivative of {_describe(part)}: "
                f"return the state's shape.{hint}"
            )
        if derivative.dtype == part.dtype:
            return derivative
        if derivative.is_complex() and not part.is_complex():
            raise TypeError(
                f"f returned {derivative.dtype} for a real state: "
                "return real numbers, or make y0 complex."
            )
        return derivative.to(part.dtype if part.is_complex() else self._inner)


def _check_parts(parts: Sequence[Any], y0: object) -> None:
    if not parts:
        raise ValueError(f"y0 is an empty {type(y0).__name__}: give it at least one tensor.")
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(
                "y0 must be a tensor, or tuples, lists and dicts of tensors, "
                f"but got a {type(part).__name__}."
            )
        if not (part.is_floating_point() or part.is_complex()):
            raise TypeError(f"y0 must be floating point, not {part.dtype}: use .float().")
        if (_real_dtype(part), part.device) != (_real_dtype(parts[0]), parts[0].device):
            raise ValueError(
                f"y0 mixes {parts[0].dtype} on {parts[0].device} with {part.dtype} on "
                f"{part.device}: give its parts one dtype, real or complex, and one device."
            )


def _is_vector(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(x, Real) for x in value)


def _real_dtype(part: Tensor) -> torch.dtype:
    return part.dtype.to_real() if part.is_complex() else part.dtype


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of length {len(value)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {list(value)}"
    return f"a value of type {type(value).__name__}"
