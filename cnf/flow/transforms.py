"""The standardising transform, from a flow's space to a table's columns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints
from torch.nn import functional

from cnf._torch_compat import NO_TRANSFORM_CACHE
from cnf.fields.box import Box, checked_space, closed_axes
from cnf.flow.warp_fit import fit_warp, shrunk_correlation
from solvers.checks import whole_number

ColumnBounds = Sequence[float | None] | Tensor | None


class ColumnSeries(NamedTuple):
    """A `ColumnTransform`'s inverse at points x, short of its unmixing.

    A series is `(3, batch, dim)`: each column's function, with two derivatives in that column.
    """

    standard: Tensor
    log_det: Tensor
    """Each column's part of log |det dx/dy|."""
    outside: Tensor
    """Which samples lie outside the support. Their series hold harmless numbers."""


class ColumnTransform(Transform, nn.Module):
    """A fixed bijection from a flow's space to a table's columns, in their units and bounds.

    It is x = bound(warp(shift + scale * (mixing @ y))). A column with one bound takes an
    exponential, and one with two a logistic function. All its tensors are buffers: they move with
    the flow and are part of its state. `fit` estimates them from data.

    Args:
        dim: The number of columns.
        lower: Each column's lower bound, with `None` or -inf for none.
        upper: Each column's upper bound, with `None` or inf for none.
        whiten: Whether it has `mixing`, a lower triangular matrix.
        warp: Whether it has warp(u) = knee + width * sinh(u), which gives columns their skew and
            heavy tails.
        space: The flow's box, whose periodic and walled coordinates it leaves as they are.

    Examples:
        >>> import cnf, torch
        >>> data = torch.tensor([[1.0, 100.0], [3.0, 300.0]])
        >>> cnf.ColumnTransform.fit(data).inv(data)
        tensor([[-1., -1.],
                [ 1.,  1.]])
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector  # Outside the bounds, the inverse is not finite.
    bijective = True
    __hash__ = nn.Module.__hash__

    lower: Tensor
    upper: Tensor
    shift: Tensor
    scale: Tensor
    mixing: Tensor | None
    unmixing: Tensor | None
    knee: Tensor
    width: Tensor
    warped = False

    def __init__(
        self,
        dim: int,
        *,
        lower: ColumnBounds = None,
        upper: ColumnBounds = None,
        whiten: bool = False,
        warp: bool = False,
        space: Box | None = None,
    ) -> None:
        nn.Module.__init__(self)
        vars(self).update(NO_TRANSFORM_CACHE)
        dim = whole_number("dim", dim)
        low, high = _bounds("lower", lower, dim, -math.inf), _bounds("upper", upper, dim, math.inf)
        if not (low < high).all():
            raise ValueError(f"Each lower bound must be below its upper one, got {lower}, {upper}.")
        if (space := checked_space(space, dim)) is not None:
            closed = torch.tensor([end is not None for end in space.lower], device="cpu")
            _require(
                ~closed | (low.isinf() & high.isinf()), "has bounds, and ends in the space too"
            )
            self.register_buffer("_closed", closed, persistent=False)
        self.bounded = bool(low.isfinite().any() or high.isfinite().any())
        self.register_buffer("lower", low.to(torch.get_default_dtype()))
        self.register_buffer("upper", high.to(torch.get_default_dtype()))
        self.register_buffer("shift", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))
        self.register_buffer("mixing", torch.eye(dim) if whiten else None)
        self.register_buffer("unmixing", torch.eye(dim) if whiten else None)
        if warp:
            self.warped = True
            self.register_buffer("knee", torch.zeros(dim))
            self.register_buffer("width", torch.ones(dim))

    @classmethod
    def fit(
        cls,
        data: Tensor,
        *,
        lower: ColumnBounds = None,
        upper: ColumnBounds = None,
        whiten: bool = False,
        warp: bool = False,
        weights: Tensor | None = None,
        space: Box | None = None,
    ) -> "ColumnTransform":
        """Return the transform whose inverse gives the data mean 0 and variance 1.

        Args:
            data: At least two floating-point rows, `(rows, dim)`.
            lower: Each column's lower bound, with `None` or -inf for none.
            upper: Each column's upper bound, with `None` or inf for none.
            whiten: Whether to remove the columns' correlations too.
            warp: Whether to make the columns without bounds as nearly Gaussian as a warp can.
                Whitening is then shrunk by cross-validation, so it accepts few rows and dependent
                columns.
            weights: How much each row counts, `(rows,)`; by default all the same.
            space: The flow's box, of which only the open coordinates are fitted.

        Raises:
            ValueError: If a column is constant, is not strictly inside its bounds or, when
                whitening without `warp`, is a combination of others.
        """
        if data.ndim != 2 or len(data) < 2 or not data.is_floating_point():
            raise ValueError(
                f"data must be floating-point with at least two rows, (rows, dim), "
                f"got {data.dtype} of shape {tuple(data.shape)}."
            )
        dim = data.shape[1]
        if weights is not None:
            weights = torch.as_tensor(weights).detach().cpu().double()
            usable = weights.isfinite().all() and (weights >= 0).all() and weights.any()
            if weights.shape != data.shape[:1] or not usable:
                raise ValueError("weights must be one number a row, none negative and not all 0.")
            data, weights = data[(weights > 0).to(data.device)], weights[weights > 0]
            weights = weights / weights.sum()
        transform = cls(dim, lower=lower, upper=upper, whiten=whiten, warp=warp, space=space)
        transform.double().lower = _bounds("lower", lower, dim, -math.inf)
        transform.upper = _bounds("upper", upper, dim, math.inf)
        closed = [] if space is None else closed_axes(space)
        if columns := [column for column in range(dim) if column not in closed]:
            transform._fit(data.detach().cpu().double(), weights, torch.tensor(columns))
        return transform.to(data)

    def _fit(self, data: Tensor, weights: Tensor | None, columns: Tensor) -> None:
        """Set these columns' settings, in float64 on the CPU. Any weights add up to 1."""
        free, shares = self._unbound(data), None if weights is None else weights.numpy()
        own = free[:, columns]
        _require(
            own.isfinite().all(0), "has values that are not strictly inside its bounds", columns
        )
        _require(own.amax(0) > own.amin(0), "is constant, so it has no density", columns)
        if self.warped:
            # An exponential of a sinh would overflow, so a bound takes the warp's place.
            straight = (self.lower.isfinite() | self.upper.isfinite())[columns]
            found = fit_warp(own.numpy(), straight.numpy(), shares)
            self.knee[columns], self.width[columns] = map(torch.from_numpy, found)
            own = self._unwarp(free)[:, columns]
        if weights is None:
            scale, shift = torch.std_mean(own, 0, correction=0)
        else:
            shift = weights @ own
            scale = (weights @ (own - shift).square()).sqrt()
        self.scale[columns], self.shift[columns] = scale, shift
        if self.mixing is None or self.unmixing is None:
            return
        standard = (own - shift) / scale
        correlation = (
            torch.from_numpy(shrunk_correlation(standard.numpy(), shares))
            if self.warped
            else torch.atleast_2d(standard.T.cov(correction=0, aweights=weights))
        )
        mixing, failed_at = torch.linalg.cholesky_ex(correlation)
        independent = (mixing.diagonal() > 1e-6) & (torch.arange(len(columns)) + 1 != failed_at)
        _require(independent, "is a combination of the columns before it", columns)
        self.mixing[columns[:, None], columns] = mixing
        self.unmixing[columns[:, None], columns] = torch.linalg.inv(mixing)

    def _call(self, y: Tensor) -> Tensor:
        return self._to_columns(y)

    def _inverse(self, x: Tensor) -> Tensor:
        return self._from_columns(x)

    def _to_columns(self, y: Tensor) -> Tensor:
        u = self._warp(self._affine(y))
        if not self.bounded:
            return u
        below, above, low, high = self._limits()
        # Each branch sees only its own columns, so that none overflows in another's.
        one_sided = torch.where(below ^ above, u, 0.0).exp()
        x = torch.where(below, low + one_sided, torch.where(above, high - one_sided, u))
        return torch.where(below & above, low + (high - low) * u.sigmoid(), x)

    def _from_columns(self, x: Tensor) -> Tensor:
        y = (self._unwarp(self._unbound(x)) - self.shift) / self.scale
        return y if self.unmixing is None else functional.linear(y, self.unmixing)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the log-determinant of the transform's Jacobian, one number for each row.

        Args:
            x: Points of the flow's space, `(..., dim)`, by torch's name for them.
            y: Their images, which are not needed.
        """
        constant = self.scale.log().sum()
        if self.mixing is not None:
            constant = constant + self.mixing.diagonal().log().sum()
        if not self.bounded and not self.warped:
            return constant.expand(x.shape[:-1])
        u, unbounded = self._affine(x), constant
        if self.warped:
            unbounded = (
                constant + self.width.log().sum() + self._if_open(u, 0.0).cosh().log().sum(-1)
            )
        if not self.bounded:
            return unbounded
        below, above, low, high = self._limits()
        u = self._warp(u)
        width = torch.where(below & above, high - low, 1.0)
        logistic = width.log() - functional.softplus(u) - functional.softplus(-u)
        one_sided = torch.where(below | above, u, 0.0)
        return unbounded + torch.where(below & above, logistic, one_sided).sum(-1)

    def _affine(self, y: Tensor) -> Tensor:
        y = y if self.mixing is None else functional.linear(y, self.mixing)
        return self.shift + self.scale * y

    def _warp(self, u: Tensor) -> Tensor:
        if not self.warped:
            return u
        return self._if_open(self.knee + self.width * self._if_open(u, 0.0).sinh(), u)

    def _unwarp(self, x: Tensor) -> Tensor:
        return self._if_open(((x - self.knee) / self.width).asinh(), x) if self.warped else x

    def _if_open(self, values: Tensor, others: Tensor | float) -> Tensor:
        """Return `values`, with `others` in the space's periodic and walled columns."""
        closed = getattr(self, "_closed", None)
        return values if closed is None else torch.where(closed, others, values)

    def _unbound(self, x: Tensor) -> Tensor:
        if not self.bounded:
            return x
        below, above, low, high = self._limits()
        from_below = torch.where(below, x - low, 1.0).log()
        from_above = torch.where(above, high - x, 1.0).log()
        return torch.where(below, from_below - from_above, torch.where(above, from_above, x))

    def _limits(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return which columns are bounded below and above, and the bounds with 0 for none."""
        below, above = self.lower.isfinite(), self.upper.isfinite()
        return below, above, self.lower.where(below, 0.0), self.upper.where(above, 0.0)

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | NO_TRANSFORM_CACHE

    def __repr__(self) -> str:
        bounded, whiten, warp = self.bounded, self.mixing is not None, self.warped
        return f"ColumnTransform({len(self.shift)}, {bounded=}, {whiten=}, {warp=})"


def _bounds(name: str, given: ColumnBounds, dim: int, default: float) -> Tensor:
    ends = [None] * dim if given is None else given
    if isinstance(ends, Sequence):
        ends = [default if end is None else end for end in ends]
    bounds = torch.as_tensor(ends, dtype=torch.float64).cpu()
    if bounds.shape != (dim,):
        raise ValueError(f"{name} must hold one bound for each of {dim} columns, got {given!r}.")
    return bounds


def _require(holds: Tensor, problem: str, columns: Tensor | None = None) -> None:
    if not holds.all():
        place = int(holds.logical_not().nonzero()[0])
        raise ValueError(f"Column {place if columns is None else int(columns[place])} {problem}.")
