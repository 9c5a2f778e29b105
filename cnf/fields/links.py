"""The links of a system of particles: each pair of them, and each particle with each centre.

Tensors here have the batch last, so that every operation runs along it: positions are
`(dim, particles, batch)`, and a link's quantities `(..., links, batch)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations, groupby, product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cnf.calculus.algebra import add
from cnf.calculus.jet import Value, linear_map
from cnf.calculus.tape import value_and_pullback
from cnf.fields.base import Pullback
from cnf.fields.box import constants
from solvers.checks import whole_number


class Link(NamedTuple):
    """A particle and its partner. Centres are numbered after the particles, as are their kinds."""

    kind: tuple[int, int]
    particle: int
    partner: int


@dataclass(frozen=True)
class Links:
    """All links of some particles, sorted by kind. Links of one kind are exchanged by symmetry."""

    species: tuple[int, ...]
    """Each particle's, numbered from 0 in the order of first appearance."""
    dim: int
    centres: tuple[tuple[float, ...], ...]

    @classmethod
    def of(
        cls,
        particles: int,
        dim: int,
        species: Sequence[Hashable] | Tensor | None,
        centres: Sequence[Sequence[float]] | Tensor | None,
    ) -> Self:
        """Check a caller's arguments. By default there is one species, and a centre at zero."""
        particles, dim = whole_number("particles", particles), whole_number("dim", dim)
        labels = [0] * particles if species is None else species
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        if not isinstance(labels, Sequence) or len(labels) != particles:
            raise ValueError(
                f"species must hold one label for each of the {particles} particles, as "
                f"[0, 0, 1] does for three, got {species!r}."
            )
        points = torch.as_tensor([[0] * dim] if centres is None else centres, dtype=torch.float64)
        if points.ndim != 2 or points.shape[1] != dim or not points.isfinite().all():
            raise ValueError(f"centres must list points of {dim} finite numbers, got {centres!r}.")
        order = list(dict.fromkeys(labels))
        return cls(tuple(map(order.index, labels)), dim, tuple(map(tuple, points.tolist())))

    @property
    def particles(self) -> int:
        return len(self.species)

    @cached_property
    def all(self) -> list[Link]:
        n, species = self.particles, self.species
        pairs = [
            Link((min(species[i], species[j]), max(species[i], species[j])), i, j)
            for i, j in combinations(range(n), 2)
        ]
        spokes = product(range(n), range(n, n + len(self.centres)))
        return sorted(pairs) + sorted(Link((species[i], j), i, j) for i, j in spokes)

    @cached_property
    def kinds(self) -> list[list[Link]]:
        """The links of each kind."""
        return [list(links) for _, links in groupby(self.all, lambda link: link.kind)]

    def moved_by(self, link: Link) -> int:
        """Return how many particles a link has."""
        return 2 if link.partner < self.particles else 1

    def are_alike(self, link: Link) -> bool:
        """Say whether a link joins two particles of one species."""
        return link.kind[0] == link.kind[1]

    def check(self, event: tuple[int, ...]) -> None:
        """Raise unless points have one row for each particle, or are such rows end to end."""
        if event not in ((self.particles, self.dim), (self.particles * self.dim,)):
            raise ValueError(
                f"The field takes points of shape {(self.particles, self.dim)}, not {event}."
            )

    def separations(self, z: Value) -> Value:
        """Return each link's vector, `(dim, links, batch)`, at flat points `(batch, size)`."""

        def batch_last(flat: Tensor) -> Tensor:
            return flat.unflatten(-1, (self.particles, self.dim)).transpose(-1, -3).contiguous()

        vectors = self.at_ends(linear_map(batch_last, z, broadcasts=True), -1)
        if not any(map(any, self.centres)):
            return vectors
        places = [(0.0,) * self.dim] * self.particles + list(self.centres)
        origins = constants(z, [places[link.partner] for link in self.all])
        return add(vectors, -origins.T[..., None])

    def at_ends(self, values: Value, sign: float) -> Value:
        """Return for each link its particle's value, plus `sign` times that of a moving partner."""
        near, far, _ = _indices(self, values.device)

        def joined(part: Tensor) -> Tensor:
            partners = torch.nn.functional.pad(part, (0, 0, 0, len(self.centres)))
            return part.index_select(-2, near).add(partners.index_select(-2, far), alpha=sign)

        return linear_map(joined, values, broadcasts=True)

    def gathered(self, values: Value, sign: float) -> Value:
        """Sum links' values at their particles. A partner gets `sign` times the value."""
        near, far, pairs = _indices(self, values.device)

        def summed(part: Tensor) -> Tensor:
            sums = part.new_zeros(*part.shape[:-2], self.particles, part.shape[-1])
            sums = sums.index_add(-2, near, part)
            return sums.index_add(-2, far[:pairs], part[..., :pairs, :], alpha=sign)

        return linear_map(summed, values, broadcasts=True)

    @staticmethod
    def flat(vectors: Value) -> Value:
        """Return the particles' vectors, `(dim, particles, batch)`, as flat points."""
        return linear_map(lambda part: part.transpose(-1, -3).flatten(-2), vectors, broadcasts=True)


class LinkRoute(ABC):
    """The route of a field that acts along links. It takes no context."""

    links: Links

    @abstractmethod
    def velocity(self, t: Tensor, z: Value, weights: Any, context: Tensor | None) -> Value: ...

    @abstractmethod
    def with_divergence(
        self, t: Tensor, z: Value, weights: Any, context: Tensor | None
    ) -> tuple[Value, Value]: ...

    def with_pullback(
        self, t: Tensor, z: Tensor, weights: Any, context: Tensor | None
    ) -> tuple[Tensor, Pullback]:
        def velocity(point: Tensor) -> tuple[Tensor]:
            return (self.velocity(t, point, weights, context),)

        def pullback(vectors: Tensor) -> Tensor:
            return torch.stack([value_and_pullback(velocity, z, [row])[1] for row in vectors])

        return velocity(z)[0], pullback

    def shaped_velocity(self, t: Tensor | float, z: Tensor, weights: Any) -> Tensor:
        """Return the velocity at a caller's points, and at one time or each sample's."""
        links = self.links
        if z.shape[-2:] != (links.particles, links.dim):
            links.check(tuple(z.shape[1:]))
        t = torch.as_tensor(t, dtype=z.dtype, device=z.device)
        flat = z.reshape(-1, links.particles * links.dim)
        t = t.reshape(()) if t.numel() == 1 else t.reshape(-1, 1)
        return self.velocity(t, flat, weights, None).reshape(z.shape)


def _indices(links: Links, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """Return each link's particle and partner, and how many links, the first, are pairs."""
    ends = _ends(links).to(device)
    return ends[0], ends[1], links.particles * (links.particles - 1) // 2


@lru_cache(maxsize=32)
def _ends(links: Links) -> Tensor:
    with torch.inference_mode(False):  # A later call may save it for a backward pass.
        return torch.tensor([link[1:] for link in links.all], device="cpu").T.contiguous()
