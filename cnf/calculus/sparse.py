"""Sparse Jacobians in as many passes as their pattern has colours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from cnf.calculus.jacobian_operator import JacobianOperator
from solvers.host import can_read


def sparse_jacobian(
    fn: Callable[[Tensor], Tensor], x: Tensor, sparsity: Any, *, verify: bool = False
) -> Tensor:
    """Return the Jacobian of `fn` at `x`, both flattened, as a differentiable sparse COO tensor.

    `sparsity` is an `(outputs, inputs)` matrix, dense or sparse, from torch, NumPy or SciPy, that
    is nonzero wherever the Jacobian may be. Rows that share no column are found in one pass, or
    columns that share no row if that takes fewer.

    An entry that the pattern omits spoils the others of its pass. That raises where the passes
    show it; `verify=True` spends one more pass to catch it always.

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
        stray = compressed.detach().index_put((rows, colour[columns]), compressed.new_zeros(()))
        mismatch = stray.abs().sum(1)
        if verify:
            v = torch.arange(len(colour), dtype=operator.dtype, device=operator.device).sin() + 2
            with torch.no_grad():
                found = _times(operator, v[:, None])[:, 0]
                mismatch += found.index_add(0, rows, -values * v[columns]).abs()
        scale = compressed.detach().abs().sum(1)
        if (mismatch > torch.finfo(operator.dtype).eps ** 0.5 * (scale + scale.mean())).any():
            raise ValueError(
                "The Jacobian has entries that sparsity omits; add them to the pattern."
            )
    return values


def _times(operator: JacobianOperator, columns: Tensor) -> Tensor:
    # Column by column, since the matrix might happen to have the shape of one input.
    return torch.stack([(operator @ column).flatten() for column in columns.T], 1)


def _pattern(sparsity: Any) -> sparse.csr_array:
    if isinstance(sparsity, Tensor):
        entries = sparsity.detach().cpu().to_sparse_coo().coalesce()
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
