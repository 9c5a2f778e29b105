"""A Fokker-Planck equation's diffusion, in any of its forms, at flat points `(batch, dim)`."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cnf._torch_compat import can_read
from cnf.calculus.directions import as_jet, axes, symmetric
from cnf.calculus.jet import Frame, Jet, Value
from cnf.calculus.propagation import propagate_checked
from cnf.calculus.user_functions import guarded
from cnf.errors import FunctionError
from cnf.objectives.constants import constant_like
from solvers.checks import non_negative_number

DiffusionLike = float | Sequence[Any] | Tensor | Callable[[Tensor, Tensor], Tensor]


class Diffusion(NamedTuple):
    """The diffusion D at some points, with u_i = sum over j of dD_ij/dx_j and its divergence.

    `values` is `(rows, 1)` for a multiple of the identity, `(rows, dim)` for a diagonal and
    `(rows, dim, dim)` for a matrix, where `rows` is 1 if all points share it.
    """

    values: Tensor
    drift: Tensor | float = 0.0
    drift_divergence: Tensor | float = 0.0

    @property
    def curvature(self) -> Literal["sum", "each", "pairs"]:
        """The least that a jet along the axes must carry to give D : H."""
        if self.values.ndim == 3:
            return "pairs"
        return "sum" if self.values.shape[1] == 1 else "each"

    def times(self, vectors: Tensor) -> Tensor:
        """Return D v for vectors `(..., batch, dim)`."""
        if self.values.ndim == 2:
            return self.values * vectors
        if len(self.values) == 1:
            return vectors @ self.values[0].T
        return (self.values * vectors[..., None, :]).sum(-1)

    def inverse_square(self, vectors: Tensor) -> Tensor:
        """Return v' D^-1 v for vectors `(batch, dim)`, or infinity where D is singular."""
        if self.values.ndim == 2:
            squares, regular = (vectors.square() / self.values).sum(1), (self.values > 0).all(1)
        else:
            root, failed = torch.linalg.cholesky_ex(self.values)
            columns = vectors.T[None] if len(root) == 1 else vectors[..., None]
            whitened = torch.linalg.solve_triangular(root, columns, upper=False)
            squares, regular = whitened.square().sum(1).flatten(), failed == 0
        return squares.where(regular, torch.inf)

    def directions(self, x: Tensor) -> Tensor:
        """Return vectors `(count, *x.shape)` whose outer products add up to D, none all zero."""
        if self.values.ndim == 3:
            values, vectors = torch.linalg.eigh(self.values)
            roots = (vectors * values.clamp(min=0).sqrt()[:, None]).permute(2, 0, 1)
        else:
            roots = axes(x) * self.values.clamp(min=0).sqrt()
        used = roots.flatten(1).any(1)
        return (roots[used] if used.any() else roots[:1]).expand(-1, *x.shape)

    def contract(self, hessian: Tensor) -> Tensor:
        """Return D : H for whole Hessians."""
        if self.values.ndim == 3:
            return (self.values * hessian).sum((1, 2))
        return (self.values * hessian.diagonal(0, 1, 2)).sum(1)

    def contract_rows(self, second: Tensor) -> Tensor:
        """Return D : H from the second derivatives of `self.curvature`, `(batch, rows)`."""
        if self.values.ndim == 3:
            return self.contract(symmetric(second.T, self.values.shape[1]).permute(2, 0, 1))
        return (self.values * second).sum(1)


def checked_diffusion(diffusion: DiffusionLike) -> Any:
    """Return a function as it is, a number as a float, and anything else as a tensor."""
    if callable(diffusion):
        return diffusion
    if isinstance(diffusion, Real):
        return non_negative_number("diffusion", diffusion)
    values = (
        diffusion if isinstance(diffusion, Tensor) else torch.tensor(diffusion, dtype=torch.float64)
    )
    if values.ndim > 2 or (values.ndim == 2 and values.shape[0] != values.shape[1]):
        raise ValueError(
            f"diffusion must be a number, a vector or a square matrix, got {tuple(values.shape)}."
        )
    if can_read(values):
        given = values.detach().cpu().double()
        matrix = given if given.ndim == 2 else torch.atleast_1d(given).diag()
        slack = 1e-6 * matrix.abs().max()
        sound = matrix.isfinite().all() and (matrix - matrix.T).abs().max() <= slack
        if not sound or torch.linalg.eigvalsh(matrix)[0] < -slack:
            raise ValueError(
                "diffusion must be symmetric, with no negative eigenvalue; noise B dW gives B B'/2."
            )
    return values


def diffusion_at(
    diffusion: Any, t: Tensor, x: Tensor, event: tuple[int, ...], *, order: int
) -> Diffusion:
    """Evaluate a checked diffusion, with its derivatives in x up to `order`."""
    batch, dim = x.shape
    if not callable(diffusion):
        return Diffusion(_in_rows(diffusion, x))
    if batch == dim:  # One more point tells a number for each sample from a shared vector.
        t, x = (torch.cat([u, u[:1]]) if u.ndim else u for u in (t, x))
        found = diffusion_at(diffusion, t, x, event, order=order)
        return Diffusion._make(part[:batch] if isinstance(part, Tensor) else part for part in found)

    def evaluate(point: Value) -> Value:
        values = guarded("objective.diffusion", diffusion, t, point.reshape(batch, *event))
        return _in_rows(values, x, per_sample=True)

    values = evaluate(x)
    if len(values) != batch or not order:
        return Diffusion(values)
    frame = Frame(Diffusion(values).curvature if order == 2 else "none")
    varied = propagate_checked("The diffusion", evaluate, Jet(x, axes(x), None, frame))
    jet = as_jet(varied, frame, dim)
    if values.ndim == 3:
        drift = jet.first.diagonal(0, 0, 3).sum(-1)
    else:
        drift = jet.first.expand(dim, batch, dim).diagonal(0, 0, 2)
    if jet.second is None:
        return Diffusion(values, drift)
    if values.ndim == 3:
        return Diffusion(values, drift, torch.einsum("ijbij->b", symmetric(jet.second, dim)))
    return Diffusion(values, drift, jet.second.diagonal(0, 0, 2).sum(-1))


def _in_rows(values: Value, x: Tensor, *, per_sample: bool = False) -> Value:
    batch, dim = x.shape
    if isinstance(values, Real):
        return x.new_full((1, 1), float(values))
    if not hasattr(values, "shape"):
        raise FunctionError(
            f"The diffusion must return a tensor, but returned {type(values).__name__}."
        )
    shape = tuple(values.shape)
    values = constant_like(values, x) if isinstance(values, Tensor) else values
    if per_sample and shape in ((batch,), (batch, 1), (batch, dim), (batch, dim, dim)):
        return values[:, None] if len(shape) == 1 else values
    if shape in ((), (1,), (dim,), (dim, dim)):
        return values.reshape(1, *(shape or (1,)))
    raise (FunctionError if per_sample else ValueError)(
        f"The diffusion has shape {shape}, but it must be a number, ({dim},) or ({dim}, {dim}); "
        "a function may also give one of them for each sample, with the batch first."
    )
