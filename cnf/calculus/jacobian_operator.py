"""Products with a function's Jacobian, without forming it."""

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from cnf.calculus.autodiff import refuse_unsound_graph
from cnf.calculus.differences import (
    CUT_GRAPH,
    custom_functions,
    is_cut,
    require_differentiable_backward,
)
from cnf.calculus.errors import DerivativeError
from cnf.calculus.gradients import Tape, ordinary
from cnf.calculus.inspection import Cuts
from cnf.calculus.memory import Widest, how_many_fit
from cnf.calculus.spelling import spelt_out
from solvers.ambient import RandomState

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

Function = Callable[[Tensor], Tensor]


class JacobianOperator:
    """The Jacobian J of `fn` at `x`, both taken whole: there is no batch axis.

    `op @ v` is J v and `op.T @ v` is v' J. A vector shaped like the input gives one shaped like
    the output, and the reverse; flat vectors and matrices of flat columns give flat results.
    Products are differentiable in `x`, `v` and the parameters, so they can be part of a loss.

    `method="autodiff"` keeps the graph of one call of `fn`, so make a new operator after a backward
    pass. `method="finite-difference"` takes two evaluations for J v, and one for each input,
    batched, for v' J.

    >>> import cnf, torch
    >>> op = cnf.JacobianOperator(lambda x: x.cumsum(0), torch.zeros(3))
    >>> op @ torch.ones(3), op.T @ torch.ones(3)
    (tensor([1., 2., 3.]), tensor([3., 2., 1.]))
    """

    def __init__(self, fn: Function, x: Tensor, method: str = "autodiff") -> None:
        methods: dict[str, Callable[[Function, Tensor], _Products]] = {
            "autodiff": _Autodiff,
            "finite-difference": _Differences,
        }
        if method not in methods:
            raise ValueError(f"method must be one of {list(methods)}, got {method!r}.")
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(
                f"x must be a floating-point tensor, got {getattr(x, 'dtype', type(x))}."
            )
        self._products = methods[method](fn, x)
        self._takes, self._gives = x.shape, self._products.value.shape
        self._transposed = False
        self.method, self.dtype, self.device = method, x.dtype, x.device

    @property
    def shape(self) -> tuple[int, int]:
        return self._gives.numel(), self._takes.numel()

    @property
    def T(self) -> "JacobianOperator":
        transpose = copy(self)
        transpose._takes, transpose._gives = self._gives, self._takes
        transpose._transposed = not self._transposed
        return transpose

    def __matmul__(self, v: Tensor) -> Tensor:
        if not isinstance(v, Tensor):
            return NotImplemented
        if v.shape == self._takes:
            product = self._products.backward if self._transposed else self._products.forward
            return product(v)
        if v.ndim not in (1, 2) or len(v) != self.shape[1] or not v.numel():
            raise ValueError(
                f"The operator takes shape {tuple(self._takes)}, or {self.shape[1]} rows of flat "
                f"vectors, but got {tuple(v.shape)}."
            )
        columns = [
            (self @ column.reshape(self._takes)).flatten() for column in v.reshape(len(v), -1).T
        ]
        return torch.stack(columns, 1).reshape(self.shape[0], *v.shape[1:])

    def to_scipy(self) -> "LinearOperator":
        """Return the operator on flat NumPy vectors, for GMRES, eigenvalues and the like."""
        from scipy.sparse.linalg import LinearOperator

        def apply(operator: JacobianOperator, v: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(v):
                return apply(operator, v.real) + 1j * apply(operator, v.imag)
            vector = torch.tensor(np.ascontiguousarray(v), dtype=self.dtype, device=self.device)
            with torch.no_grad():
                return (operator @ vector.reshape(operator._takes)).flatten().cpu().numpy()

        return LinearOperator(
            self.shape,
            matvec=lambda v: apply(self, v),
            rmatvec=lambda v: apply(self.T, v),
            dtype=torch.empty(0, dtype=self.dtype).numpy().dtype,
        )

    def __repr__(self) -> str:
        return f"JacobianOperator(shape={self.shape}, method={self.method!r})"


class _Products(Protocol):
    value: Tensor

    def forward(self, v: Tensor) -> Tensor: ...

    def backward(self, v: Tensor) -> Tensor: ...


class _Autodiff:
    def __init__(self, fn: Function, x: Tensor) -> None:
        with Tape() as tape, spelt_out():
            self._x = tape.watch(x)
            with Cuts() as cuts:
                self.value = _evaluated(fn, self._x)
        self._as_one_row = lambda row: fn(row[0])[None]
        self._unchecked = custom_functions(self.value, self._x)
        if (cuts.found or self._unchecked) and is_cut(self._as_one_row, self._x[None]):
            raise DerivativeError(f"The function {CUT_GRAPH}")
        self._recording = tape.recording
        self._has_variables = tape.result(self.value).requires_grad
        self._linear_pullback: tuple[Tensor, Tensor] | None = None

    def forward(self, v: Tensor) -> Tensor:
        # u'J is linear in u, so differentiating u'Jv in u gives Jv.
        if self._linear_pullback is None:
            refuse_unsound_graph([self.value], self._x)
            self._check_backward()
            with Tape() as tape:
                u = tape.watch(torch.zeros_like(self.value))
                self._linear_pullback = tape.gradient([self.value], [self._x], [u])[0], u
        return self._pull(*self._linear_pullback, v)

    def backward(self, v: Tensor) -> Tensor:
        if self._recording and torch.is_grad_enabled() and (self._has_variables or v.requires_grad):
            self._check_backward()  # The product is right anyway, but its gradient might not be.
        return self._pull(self.value, self._x, v)

    def _check_backward(self) -> None:
        require_differentiable_backward(self._as_one_row, self._x[None], self._unchecked)
        self._unchecked = []

    def _pull(self, output: Tensor, source: Tensor, v: Tensor) -> Tensor:
        with torch.set_grad_enabled(self._recording and torch.is_grad_enabled()), Tape() as tape:
            (product,) = tape.gradient([output], [source], [v], last=True)
        return product if self._has_variables and tape.recording else tape.result(product)


class _Differences:
    def __init__(self, fn: Function, x: Tensor) -> None:
        self._fn, self._x = fn, ordinary(x)
        self._random_state = RandomState(x.device)
        point = self._x.clone()
        with Widest(point) as widest:
            self.value = _evaluated(fn, point)
        self._points_at_once = how_many_fit(widest.elements, x, None)

    def forward(self, v: Tensor) -> Tensor:
        x, size = self._x, v.detach().abs().max()
        step = torch.finfo(x.dtype).eps ** (1 / 3) * x.detach().abs().max().clamp(min=1)
        step = step / size.masked_fill(size == 0, 1)
        ahead, behind = self._at(torch.stack([x + step * v, x - step * v]))
        return (ahead - behind) / (2 * step)

    def backward(self, v: Tensor) -> Tensor:
        flat = self._x.flatten()
        at = flat.detach()
        steps = (at + torch.finfo(at.dtype).eps ** 0.5 * at.abs().clamp(min=1)) - at
        index = torch.arange(len(flat), device=flat.device)
        slopes = []
        for chosen in index.split(self._points_at_once):
            # x itself goes along, so that it meets the same rounding and random numbers.
            points = torch.cat([flat[None], flat + (chosen[:, None] == index) * steps])
            values = self._at(points.reshape(len(points), *self._x.shape))
            slopes.append(((values[1:] - values[0]) * v).reshape(len(chosen), -1).sum(1))
        return (torch.cat(slopes) / steps).reshape(self._x.shape)

    def _at(self, points: Tensor) -> Tensor:
        """Evaluate at several points, with the same random numbers and no running statistics."""

        def once(fn: Function, x: Tensor) -> Tensor:
            with self._random_state.replayed(), spelt_out(track_statistics=False):
                return fn(x.clone())

        try:
            return once(torch.vmap(self._fn, randomness="same"), points)
        except (RuntimeError, ValueError):
            # A function that leaves torch, or branches on values, cannot be mapped.
            return torch.stack([once(self._fn, point) for point in points])


def _evaluated(fn: Function, x: Tensor) -> Tensor:
    value = fn(x.clone())
    if not isinstance(value, Tensor):
        raise TypeError(f"fn must return one tensor, got {type(value).__name__}.")
    return value
