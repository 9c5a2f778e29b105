"""The density of free fermions in a harmonic trap: squared Slater determinants."""

import math
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from cnf.calculus.algebra import add, multiply, reshape, total
from cnf.calculus.jet import Jet, Value, linear_map
from cnf.fields.box import constants
from cnf.flow.bases import FlatBase
from solvers.checks import positive_number, whole_number

_PROPOSALS = 8  # for each sample at a time


class Slater(FlatBase):
    """The squared ground state of fermions without forces between them, in a harmonic trap.

        p(x) = det[phi_k(x_i)]^2 det[phi_k(x_j)]^2 / (up! down!)

    Points are `(up + down, dim)`, with the spins that are up first. Each determinant takes the
    lowest orbitals phi_k, and in a shell that is not full those of the largest angular momentum.
    Samples are exact and independent. A flow whose field commutes with exchanges, as a `PairField`
    does, keeps the square root antisymmetric and moves its nodes.

    Args:
        up: The number of fermions of one spin.
        down: That of the other spin, which may be 0.
        dim: The number of each one's coordinates.
        scale: The trap's length, 1 / sqrt(mass omega).
        atomic: Whether to fill the orbitals in an atom's order, 1s, 2s, 2p, 3s, and not the trap's.

    Examples:
        >>> import cnf
        >>> base = cnf.Slater(3, 3, 2)
        >>> base.log_prob(base.sample((5,))).shape
        torch.Size([5])
    """

    has_rsample = True
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self, up: int, down: int, dim: int, *, scale: float = 1.0, atomic: bool = False
    ) -> None:
        self.up, self.down = whole_number("up", up, least=0), whole_number("down", down, least=0)
        self.dim, self.scale = whole_number("dim", dim), positive_number("scale", scale)
        self.atomic = bool(atomic)
        particles = whole_number("up + down", self.up + self.down)
        super().__init__(torch.Size(), torch.Size((particles, self.dim)), validate_args=False)

    def __repr__(self) -> str:
        atomic = ", atomic=True" * self.atomic
        return f"Slater({self.up}, {self.down}, {self.dim}, scale={self.scale}{atomic})"

    def flat_log_prob(self, z: Value) -> Value:
        size, y = z.shape[1], multiply(z, 1 / self.scale)
        constant = size * math.log(math.sqrt(math.pi) * self.scale)
        constant += math.lgamma(self.up + 1) + math.lgamma(self.down + 1)
        log_prob = add(multiply(total(multiply(y, y)), -1.0), -constant)
        y = reshape(y, (len(z), -1, self.dim))
        for start, count in (0, self.up), (self.up, self.down):
            if count > 1:
                own = linear_map(lambda u, a=start, n=count: u.narrow(-2, a, n), y, broadcasts=True)
                matrix = self._orbitals(count).polynomials(own)
                log_prob = add(log_prob, multiply(_log_determinant(matrix), 2.0))
        return log_prob

    def draw(self, lead: tuple[int, ...], like: Tensor | None, generator: Any) -> Tensor:
        n, spins = math.prod(lead), [count for count in (self.up, self.down) if count]
        points = torch.cat([self._orbitals(count).draw(n, generator) for count in spins], 1)
        points = (self.scale * points).reshape(*lead, *self.event_shape)
        return points.to(torch.empty(()) if like is None else like)

    @property
    def spins(self) -> list[int]:
        """0 for each particle whose spin is up, and 1 for the others."""
        return [0] * self.up + [1] * self.down

    @property
    def closed_shells(self) -> bool:
        """Whether the density is the same after any rotation."""
        return all(self._orbitals(count).closed for count in (self.up, self.down) if count)

    def _orbitals(self, count: int) -> "Orbitals":
        return _orbitals(count, self.dim, self.atomic)


class Orbitals:
    """The first eigenfunctions of a unit trap, as combinations of products of Hermite functions."""

    def __init__(self, count: int, dim: int, atomic: bool) -> None:
        levels: list[tuple[tuple[int, int], int, np.ndarray]] = []
        shell = 0
        # An atom's order reaches into later shells of the trap: its 2s is in the third.
        while sum(key[0] < shell / (1 + atomic) for key, _, _ in levels) < count:
            for momentum, vector in _shell(shell, dim):
                rank = (shell + 3 * momentum) // 2 if atomic else shell
                levels.append(((rank, -momentum), shell, vector))
            shell += 1
        levels.sort(key=lambda level: level[0])
        self.closed = len(levels) == count or levels[count][0] != levels[count - 1][0]
        self.count, self.dim = count, dim
        self.highest = max(shell for _, shell, _ in levels[:count])
        self.degrees = [each for shell in range(self.highest + 1) for each in _degrees(shell, dim)]
        self.mixing = np.zeros((len(self.degrees), count))
        for column, (_, shell, vector) in enumerate(levels[:count]):
            start = math.comb(shell + dim - 1, dim)
            self.mixing[start : start + len(vector), column] = vector
        self.width, self.bound = self._envelope()

    def polynomials(self, y: Value) -> Value:
        """Return each orbital over the first, `(..., count)`, at points `(..., dim)`."""
        mixing = constants(y, self.mixing.tolist())
        return linear_map(lambda part: part @ mixing, self._products(y), broadcasts=True)

    def draw(self, n: int, generator: torch.Generator | None) -> Tensor:
        """Return n samples `(n, count, dim)` of the determinant's square, in float64.

        It is a determinantal point process. Given some particles, the next has the density of that
        part of its orbitals' values which is orthogonal to theirs, and is drawn by rejection.
        """
        device = None if generator is None else generator.device
        like = torch.empty((), dtype=torch.float64, device=device)
        points = like.new_empty(n, self.count, self.dim)
        free = torch.eye(self.count).to(like).repeat(n, 1, 1)  # the projector on that part
        for index in range(self.count):
            waiting = torch.arange(n, device=like.device)
            while len(waiting):
                tries = _PROPOSALS * max(n // (4 * len(waiting)), 1)
                y = like.new_empty(len(waiting), min(tries, 256), self.dim)
                y.normal_(0, self.width, generator=generator)
                parts = self.polynomials(y) @ free[waiting]
                chances = parts.square().sum(-1) * self._over_proposal(y, self.width) / self.bound
                taken = torch.empty_like(chances).uniform_(generator=generator) < chances
                done = taken.any(1)
                first = done.nonzero()[:, 0], taken[done].byte().argmax(1)
                points[waiting[done], index], part = y[first], parts[first]
                part = part / part.norm(dim=1, keepdim=True)
                free[waiting[done]] -= part[:, :, None] * part[:, None]
                waiting = waiting[~done]
        return points

    def _products(self, y: Value) -> Value:
        """Return the products of normalised Hermite polynomials, for all the shells in use."""
        hermite = [add(multiply(y, 0.0), 1.0), multiply(y, math.sqrt(2))]
        for k in range(2, self.highest + 1):
            raised = multiply(multiply(y, hermite[-1]), math.sqrt(2 / k))
            hermite.append(add(raised, multiply(hermite[-2], -math.sqrt(1 - 1 / k))))
        table = linear_map(lambda *terms: torch.cat(terms, -1), *hermite, broadcasts=True)
        products = None
        for axis, degrees in enumerate(zip(*self.degrees, strict=True)):
            columns = torch.tensor(degrees, device="cpu").to(y.device) * self.dim + axis
            factor = linear_map(lambda u, c=columns: u.index_select(-1, c), table, broadcasts=True)
            products = factor if products is None else multiply(products, factor)
        assert products is not None
        return products

    def _over_proposal(self, y: Tensor, width: float) -> Tensor:
        """Return the first orbital's square over a normal density, but for a constant factor."""
        return width**self.dim * torch.exp((0.5 / width**2 - 1) * y.square().sum(-1))

    def _envelope(self) -> tuple[float, float]:
        """Return the best width of the normal proposal, and the most that the ratio to it can be.

        The density of the full shells lies above all that are drawn, and depends on |y| alone.
        """
        y = torch.zeros(20_001, self.dim, dtype=torch.float64, device="cpu")
        y[:, 0] = torch.arange(len(y), device="cpu") * (4 + self.highest**0.5) * 2 / len(y)
        density = self._products(y).square().sum(-1)
        widths = [math.sqrt(0.5 + (1 + self.highest) * step / 20) for step in range(1, 21)]
        bound, width = min((float((density * self._over_proposal(y, w)).max()), w) for w in widths)
        return width, 1.001 * bound


_orbitals = cache(Orbitals)


def _degrees(shell: int, dim: int) -> list[tuple[int, ...]]:
    """Return the ways to share a shell's quanta between the axes."""
    if dim == 1:
        return [(shell,)]
    return [(k, *rest) for k in range(shell, -1, -1) for rest in _degrees(shell - k, dim - 1)]


def _shell(shell: int, dim: int) -> list[tuple[int, np.ndarray]]:
    """Return a shell's orbitals with their angular momenta, in a reproducible basis."""
    states, lower = _degrees(shell, dim), _degrees(shell - 2, dim) if shell > 1 else []
    # The operator that takes two quanta from any one axis commutes with rotations. Its square,
    # A'A, is (shell - l) (shell + l + dim - 2) at angular momentum l.
    lowering = np.zeros((len(lower), len(states)))
    for (column, state), axis in product(enumerate(states), range(dim)):
        if (k := state[axis]) > 1:
            row = lower.index((*state[:axis], k - 2, *state[axis + 1 :]))
            lowering[row, column] = math.sqrt(k * (k - 1))
    values, vectors = np.linalg.eigh(lowering.T @ lowering)
    found: list[tuple[int, np.ndarray]] = []
    for momentum in range(shell, -1, -2):
        span = vectors[:, np.abs(values - (shell - momentum) * (shell + momentum + dim - 2)) < 0.5]
        projector = span @ span.T  # Unlike the eigenvectors, it is the same on every machine.
        for column in range(len(states)):
            if projector[column, column] > 1e-6:
                vector = projector[:, column] / math.sqrt(projector[column, column])
                projector = projector - np.outer(vector, vector)
                found.append((momentum, vector))
    return found


def _log_determinant(matrix: Value) -> Value:
    """Return log |det| of matrices `(batch, n, n)`, as a jet if they are one."""
    if not isinstance(matrix, Jet):
        return torch.linalg.slogdet(matrix).logabsdet
    # The inverse at a node is infinite, which `inv` would raise for.
    frame, inverse = matrix.frame, torch.linalg.inv_ex(matrix.value).inverse
    turned = inverse @ matrix.first
    second = None
    if frame.order == 2:
        left, right = frame.factors(turned, turned)
        second = -frame.collect((left * right.mT).sum((-1, -2)))
        if matrix.second is not None:
            second = second + (inverse.mT * matrix.second).sum((-1, -2))
    return Jet(_log_determinant(matrix.value), turned.diagonal(0, -1, -2).sum(-1), second, frame)
