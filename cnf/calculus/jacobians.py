"""Jacobians that are never formed: products with vectors, and sparse ones by colouring."""

from copy import copy
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.calculus.decompositions import decomposed
from cnf.calculus.diagnostics import DerivativeError, require_floating
from cnf.calculus.memory import Widest, how_many_fit
from cnf.calculus.soundness import (
    CUT_GRAPH,
    Cuts,
    Function,
    custom_functions,
    is_cut,
    refuse_unsound_graph,
    require_differentiable_backward,
)
from cnf.calculus.tape import Tape, non_inference
from solvers.replay_state import RandomState
from solvers.trusted import detach


class JacobianOperator:
    """The Jacobian J of a function at a point, as a linear operator that is never formed.

    `op @ v` is J v and `op.T @ v` is v' J. A vector shaped like the input gives one shaped like
    the output, and the reverse; flat vectors and matrices of flat columns give flat results.
    Products are differentiable in `x`, `v` and the parameters, so they can be part of a loss.

    Args:
        fn: Maps a tensor to a tensor. There is no batch axis: both are taken whole.
        x: The point.
        method: `"autodiff"` keeps the graph of one call of `fn`, so make a new operator after a
            backward pass. `"finite-difference"` takes two evaluations for J v, and one for each
            input, batched, for v' J.

    Raises:
        DerivativeError: If autograd's graph of `fn` misses a part of its derivative.

    Examples:
        >>> import cnf, torch
        >>> op = cnf.JacobianOperator(lambda x: x.cumsum(0), torch.zeros(3))
        >>> op @ torch.ones(3), op.T @ torch.ones(3)
        (tensor([1., 2., 3.]), tensor([3., 2., 1.]))
    """

    def __init__(self, fn: Function, x: Tensor, method: str = "autodiff") -> None:
        if method not in _METHODS:
            raise ValueError(f"method must be one of {list(_METHODS)}, got {method!r}.")
        require_floating(x)
        self._products = _METHODS[method](fn, x)
        self._takes, self._gives = x.shape, self._products.value.shape
        self._transposed = False
        self.method, self.dtype, self.device = method, x.dtype, x.device

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs."""
        return self._gives.numel(), self._takes.numel()

    @property
    def T(self) -> "JacobianOperator":
        """The transposed operator."""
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

    def to_scipy(self) -> LinearOperator:
        """Return a SciPy `LinearOperator` on flat NumPy vectors, for GMRES or eigenvalues."""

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


class _Autodiff:
    """Jacobian-vector and vector-Jacobian products from the graph of one call."""

    def __init__(self, fn: Function, x: Tensor) -> None:
        with Tape() as tape, decomposed():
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
    """Jacobian-vector and vector-Jacobian products by finite differences."""

    def __init__(self, fn: Function, x: Tensor) -> None:
        self._fn, self._x = fn, non_inference(x)
        self._random_state = RandomState(x.device)
        point = self._x.clone()
        with Widest(point) as widest:
            self.value = _evaluated(fn, point)
        self._points_at_once = how_many_fit(widest.elements, x, None)

    def forward(self, v: Tensor) -> Tensor:
        x, size = self._x, detach(v).abs().max()
        step = torch.finfo(x.dtype).eps ** (1 / 3) * detach(x).abs().max().clamp(min=1)
        step = step / size.masked_fill(size == 0, 1)
        ahead, behind = self._at(torch.stack([x + step * v, x - step * v]))
        return (ahead - behind) / (2 * step)

    def backward(self, v: Tensor) -> Tensor:
        flat = self._x.flatten()
        at = detach(flat)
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
            with self._random_state.replayed(), decomposed(track_statistics=False):
                return fn(x.clone())

        try:
            return once(torch.vmap(self._fn, randomness="same"), points)
        except (RuntimeError, ValueError):
            # A function that leaves torch, or branches on values, cannot be mapped.
            return torch.stack([once(self._fn, point) for point in points])


_METHODS: dict[str, type[_Autodiff | _Differences]] = {
    "autodiff": _Autodiff,
    "finite-difference": _Differences,
}


def _evaluated(fn: Function, x: Tensor) -> Tensor:
    value = fn(x.clone())
    if not isinstance(value, Tensor):
        raise TypeError(f"fn must return one tensor, got {type(value).__name__}.")
    return value


def sparse_jacobian(fn: Function, x: Tensor, sparsity: Any, *, verify: bool = False) -> Tensor:
    """Return a Jacobian of known sparsity, in one pass for each colour of its pattern.

    Rows that share no column are found in one pass, or columns that share no row if that takes
    fewer. An entry that the pattern omits spoils the others of its pass.

    Args:
        fn: Maps a tensor to a tensor. Both are taken flattened.
        x: The point.
        sparsity: An `(outputs, inputs)` matrix, dense or sparse, from torch, NumPy or SciPy, that
            is nonzero wherever the Jacobian may be.
        verify: Spend one more pass to find omitted entries that the others do not show.

    Returns:
        A differentiable sparse COO tensor of shape `(outputs, inputs)`.

    Raises:
        DerivativeError: If the passes show an entry that the pattern omits.

    Examples:
        >>> import cnf, torch
        >>> cnf.sparse_jacobian(torch.square, torch.tensor([1.0, 2.0]), torch.eye(2)).to_dense()
        tensor([[2., 0.],
                [0., 4.]])
    """
    operator, pattern = JacobianOperator(fn, x), _pattern(sparsity)
    if pattern.shape != operator.shape:
        raise ValueError(
            f"sparsity must be (outputs, inputs), {operator.shape}, got {pattern.shape}."
        )
    entries = pattern.tocoo()
    indices = torch.tensor(np.stack([entries.row, entries.col]), dtype=torch.long, device=x.device)
    of_rows, of_columns = _colours(pattern), _colours(pattern.T.tocsr())
    if of_rows.max() <= of_columns.max():
        values = _decompressed(operator.T, of_rows, indices[1], indices[0], verify)
    else:
        values = _decompressed(operator, of_columns, indices[0], indices[1], verify)
    return torch.sparse_coo_tensor(
        indices, values, operator.shape, is_coalesced=True, check_invariants=False
    )


def _decompressed(
    operator: JacobianOperator, colours: np.ndarray, rows: Tensor, columns: Tensor, verify: bool
) -> Tensor:
    """Return the operator's entries at these places, given a colouring of its columns."""
    colour = torch.tensor(colours, device=operator.device)
    seeds = colour[:, None] == torch.arange(colours.max() + 1, device=operator.device)
    compressed = _times(operator, seeds.to(operator.dtype))
    values = compressed[rows, colour[columns]]
    if can_read(compressed):
        stray = detach(compressed).index_put((rows, colour[columns]), compressed.new_zeros(()))
        mismatch = stray.abs().sum(1)
        if verify:
            v = torch.arange(len(colour), dtype=operator.dtype, device=operator.device).sin() + 2
            with torch.no_grad():
                found = _times(operator, v[:, None])[:, 0]
                mismatch += found.index_add(0, rows, -values * v[columns]).abs()
        scale = detach(compressed).abs().sum(1)
        if (mismatch > torch.finfo(operator.dtype).eps ** 0.5 * (scale + scale.mean())).any():
            raise DerivativeError(
                "The Jacobian has entries that sparsity omits; add them to the pattern."
            )
    return values


def _times(operator: JacobianOperator, columns: Tensor) -> Tensor:
    # Column by column, since the matrix might happen to have the shape of one input.
    return torch.stack([(operator @ column).flatten() for column in columns.T], 1)


def _pattern(sparsity: Any) -> sparse.csr_array:
    if isinstance(sparsity, Tensor):
        entries = detach(sparsity).cpu().to_sparse_coo().coalesce()
        places = entries.indices()[:, entries.values() != 0].numpy()
        sparsity = sparse.coo_array((np.ones(places.shape[1]), tuple(places)), shape=entries.shape)
    pattern = sparse.csr_array(sparsity) != 0
    pattern.sort_indices()
    return pattern


def _colours(pattern: sparse.csr_array) -> np.ndarray:
    """Colour the rows greedily, so that no two of one colour share a column."""
    used = [0] * pattern.shape[1]  # For each column, a bit for every colour that touches it.
    colours = np.zeros(pattern.shape[0], dtype=np.int64)
    for row in range(pattern.shape[0]):
        columns = pattern.indices[pattern.indptr[row] : pattern.indptr[row + 1]].tolist()
        taken = 0
        for column in columns:
            taken |= used[column]
        lowest_free = ~taken & (taken + 1)
        colours[row] = lowest_free.bit_length() - 1
        for column in columns:
            used[column] |= lowest_free
    return colours
