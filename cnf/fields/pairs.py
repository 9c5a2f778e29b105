"""The vector field of a system of particles, with its divergence and jets in closed form."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cnf.calculus.algebra import add, multiply, subtract, total
from cnf.calculus.elementwise import Power, expand
from cnf.calculus.jet import Jet, Value, linear_map
from cnf.fields.base import Block
from cnf.fields.box import constants
from cnf.fields.links import LinkRoute, Links
from cnf.fields.mlp_closed_form import chebyshev
from solvers.checks import positive_number, whole_number

# These give saved weights their meaning, and so are part of the run format.
_REACH, _ROUNDING = 2.0, 0.25  # in units of `scale`: the basis's middle, and its blur at r = 0
_DECAY_IN_TIME, _DECAY_IN_DISTANCE = 0.3, 1.5


class PairField(nn.Module):
    """A field for points `(particles, dim)` that commutes with exchanges within a species.

    Each particle i is pushed along its links, which join it to every other particle and to every
    centre j. With r = x_i - x_j, and sums over the links of i and over the channels,

        V_i = sum of chi r
        v_i = sum of eta r + (xi + zeta r r^T) (V_i - V_j).

    Each Greek letter is a learnt, smooth function of t and |r|, with its own weights for each pair
    of species, and for each species at each centre. A channel's V says to which side a particle's
    neighbours lie, and so gives forces between three. One evaluation costs in proportion to the
    links.

    Args:
        particles: The number of particles.
        dim: The number of each one's coordinates.
        species: A label for each particle, such as its spin; by default all are alike.
        centres: Fixed points `(centres, dim)`, such as nuclei; by default the origin. With one
            centre, the field also commutes with rotations about it.
        scale: The typical spread of a coordinate.
        channels: The number of vectors V. With 0, the forces are those of pairs alone.
        basis: The number of Chebyshev terms in each function of distance.
        time_degree: The degree of their coefficients' polynomials in time.
        t1: The end of the span of time on which those are Chebyshev's. Give the flow's `t1`, since
            they grow fast beyond it.

    Examples:
        >>> import cnf
        >>> field = cnf.PairField(6, 2, species=[0, 0, 0, 1, 1, 1])
        >>> flow = cnf.CNF(field, (6, 2), base=cnf.Slater(3, 3, 2))
        >>> flow.derivatives(flow.sample(5)).score.shape
        torch.Size([5, 6, 2])
    """

    def __init__(
        self,
        particles: int,
        dim: int,
        *,
        species: Sequence[Hashable] | Tensor | None = None,
        centres: Sequence[Sequence[float]] | Tensor | None = None,
        scale: float = 1.0,
        channels: int = 3,
        basis: int = 12,
        time_degree: int = 2,
        t1: float = 1.0,
    ) -> None:
        super().__init__()
        links = Links.of(particles, dim, species, centres)
        self.route = PairRoute(links, positive_number("scale", scale), positive_number("t1", t1))
        self.channels = whole_number("channels", channels, least=0)
        terms = 1 + whole_number("time_degree", time_degree, least=0)
        shape = terms, len(links.kinds), 1 + 3 * self.channels, whole_number("basis", basis)
        self.weight = nn.Parameter(0.5 * torch.randn(shape))
        with torch.no_grad():
            self._outputs().div_(25)

    def forward(self, t: Tensor | float, z: Tensor) -> Tensor:
        """Return the velocity, shaped like z.

        Args:
            t: One time, or one for each sample.
            z: Points `(..., particles, dim)`.
        """
        return self.route.shaped_velocity(t, z, PairWeights(self.weight * self._factors()))

    def extra_repr(self) -> str:
        links, basis = self.route.links, self.weight.shape[-1]
        sizes = f"channels={self.channels}, {basis=}"
        return f"{links.particles}, {links.dim}, species={list(links.species)}, {sizes}"

    def _outputs(self) -> Tensor:
        """Return the weights of all but chi, in which the velocity is linear."""
        return self.weight[:, :, : 1 + 2 * self.channels]

    def _factors(self) -> Tensor:
        """Return the coefficients over the weights.

        Rough terms start small and move slowly, and sums over links grow little with their number.
        """
        links, (terms, _, _, basis) = self.route.links, self.weight.shape
        in_time = _DECAY_IN_TIME ** np.arange(terms)
        partners = [links.particles - 1 if links.moved_by(k[0]) == 2 else 1 for k in links.kinds]
        rates = [1 / self.route.t1] * (1 + 2 * self.channels) + [1.0] * self.channels
        in_distance = np.arange(1.0, 1 + basis) ** -_DECAY_IN_DISTANCE
        factors = np.einsum("t,k,f,m->tkfm", in_time, np.power(partners, -0.5), rates, in_distance)
        return constants(self.weight, factors)

    def _bind_route(self, event: tuple[int, ...], *, divergence: bool) -> Block | None:
        links, (functions, basis) = self.route.links, self.weight.shape[2:]
        links.check(event)
        width = len(links.all) * max(functions * links.dim**2, basis)
        return Block(self.route, PairWeights(self.weight * self._factors()), width)


class PairWeights(NamedTuple):
    coefficients: Tensor
    """Of eta, and each xi, zeta and chi: `(terms in time, kinds of link, functions, basis)`."""


@dataclass(frozen=True)
class PairRoute(LinkRoute):
    """The route of a `PairField`. Its functions of distance are functions of s = |r|^2."""

    links: Links
    scale: float
    t1: float

    @property
    def unit(self) -> float:
        """The factor that makes s a pure number."""
        return (_REACH * self.scale) ** -2

    @property
    def rounding(self) -> float:
        return (_ROUNDING / _REACH) ** 2

    def velocity(self, t: Tensor, z: Value, weights: PairWeights, context: Tensor | None) -> Value:
        r = self.links.separations(z)
        (functions,) = self._functions(t, total(multiply(r, r), -3), weights, 1)
        return self._velocity(r, functions)[0]

    def with_divergence(
        self, t: Tensor, z: Value, weights: PairWeights, context: Tensor | None
    ) -> tuple[Value, Value]:
        links, r = self.links, self.links.separations(z)
        s, dim = total(multiply(r, r), -3), float(links.dim)
        f, rate = self._functions(t, s, weights, 2)
        velocity, along = self._velocity(r, f)
        ends = constants(z, [[links.moved_by(link)] for link in links.all])
        # Moving a particle changes the links' own factors,
        spreading = add(multiply(f.eta, dim), multiply(multiply(rate.eta, s), 2.0))
        turning = multiply(add(rate.xi, multiply(rate.zeta, s)), 2.0)
        turning = multiply(add(turning, multiply(f.zeta, dim + 1)), along)
        each = multiply(add(total(spreading, -3), total(turning, -3)), ends)
        # and then its own V, by the sum of its links' matrices, and each partner's, by one.
        outer = multiply(_new_axis(r), r)
        pushes = _matrices(f.xi, f.zeta, outer)
        changes = _matrices(f.chi, multiply(rate.chi, 2.0), outer)
        own = multiply(links.gathered(pushes, 1), links.gathered(changes, 1))
        partners = multiply(multiply(pushes, changes), 2 * (ends - 1))
        return velocity, add(total(each, -2), add(_trace(own), _trace(partners)))

    def _velocity(self, r: Value, f: "_Functions") -> tuple[Value, Value]:
        """Return the velocity, and r . (V_i - V_j) as `(channels, links, batch)`."""
        links = self.links
        differences = links.at_ends(links.gathered(multiply(_new_axis(f.chi), r), -1), -1)
        along = total(multiply(differences, r), -3)
        radial = add(total(f.eta, -3), total(multiply(f.zeta, along), -3))
        pushes = add(multiply(radial, r), total(multiply(_new_axis(f.xi), differences), -4))
        return links.flat(links.gathered(pushes, -1)), along

    def _functions(
        self, t: Tensor, s: Value, weights: PairWeights, count: int
    ) -> list["_Functions"]:
        """Return the functions at s, and with a `count` of 2 their derivatives in it."""
        channels = weights.coefficients.shape[2] // 3
        sizes = [1, channels, channels, channels]
        f, *rates = (
            _Functions(*linear_map(lambda part: part.split(sizes, -3), series, broadcasts=True))
            for series in self._series(t, s, weights.coefficients, count)
        )
        # The series of zeta is over 1 / unit + s, so that no term outgrows r.
        (soft,) = expand(Power(-1), add(s, 1 / self.unit), 1)
        f = f._replace(zeta=multiply(f.zeta, soft))
        return [f, *(g._replace(zeta=multiply(subtract(g.zeta, f.zeta), soft)) for g in rates)]

    def _series(self, t: Tensor, s: Value, coefficients: Tensor, count: int) -> list[Value]:
        """Return `count` derivatives in s of Chebyshev series in w = (rho - 1) / (rho + 1)."""
        if isinstance(s, Jet):
            derivatives = self._series(t, s.value, coefficients, count + s.frame.order)
            return [*_new_axis(s).chains(derivatives)]
        rho, basis = torch.sqrt(s * self.unit + self.rounding), coefficients.shape[-1]
        angles = 2 * torch.atan(rho.rsqrt())  # whose cosines are w
        terms = torch.cos(torch.arange(basis, device=s.device)[:, None, None] * angles)
        in_time = chebyshev(t, len(coefficients) - 1, self.t1)
        if not t.ndim:
            coefficients = torch.tensordot(in_time, coefficients, 1)[None]
        raising = constants(s, _derivatives(basis, count))
        matrices = torch.einsum("pkfm,omn->kpofn", coefficients, raising)
        of_kinds = zip(matrices, terms.split([*map(len, self.links.kinds)], 1), strict=True)
        in_w = torch.cat([torch.tensordot(matrix, part, 1) for matrix, part in of_kinds], -2)
        in_w = (in_w * in_time.T[:, None, None, None]).sum(0) if t.ndim else in_w[0]
        return list(_in_squares(in_w, rho, self.unit))


class _Functions(NamedTuple):
    """The functions of distance, each `(channels, links, batch)`. Eta has one row."""

    eta: Value
    xi: Value
    zeta: Value
    chi: Value


def _in_squares(in_w: Tensor, rho: Tensor, unit: float) -> Iterator[Tensor]:
    """Turn derivatives in w into those in s, by Faa di Bruno's formula."""
    yield in_w[0]
    if len(in_w) == 1:
        return
    a, b = 1 / rho, 1 / (1 + rho)
    w1 = unit * a * b * b
    yield in_w[1] * w1
    if len(in_w) == 2:
        return
    w2 = -0.5 * unit * w1 * a * (a + 2 * b)
    yield in_w[2] * (w1 * w1) + in_w[1] * w2
    if len(in_w) == 3:
        return
    w3 = 0.75 * unit**2 * w1 * a * a * (a * a + 2 * b * (a + b))
    yield in_w[3] * w1**3 + in_w[2] * (3 * w1 * w2) + in_w[1] * w3


@cache
def _derivatives(basis: int, count: int) -> list:
    """Return the matrices that take a Chebyshev series to each of its first derivatives."""
    first = np.zeros((basis, basis))
    first[:, : basis - 1] = np.polynomial.chebyshev.chebder(np.eye(basis), axis=1)[:, : basis - 1]
    return [np.linalg.matrix_power(first, order).tolist() for order in range(count)]


def _new_axis(u: Value) -> Any:
    """Insert an axis of length 1 before those of the links and the batch."""
    return linear_map(lambda part: part.unsqueeze(-3), u, broadcasts=True)


def _matrices(diagonal: Value, factor: Value, outer: Value) -> Value:
    """Return diagonal + factor r r^T, as `(channels, dim, dim, links, batch)`."""
    identity = constants(outer, np.eye(outer.shape[0]))[..., None, None]
    diagonal, factor = (_new_axis(_new_axis(u)) for u in (diagonal, factor))
    return add(multiply(diagonal, identity), multiply(factor, outer))


def _trace(products: Value) -> Value:
    """Sum the entrywise products of symmetric matrices over all but the batch."""
    return linear_map(lambda part: part.sum((-5, -4, -3, -2)), products, broadcasts=True)
