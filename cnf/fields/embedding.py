"""The embedding of a perceptron g in a box, whose velocity is envelope(z) * g(features(z)).

Each feature and each envelope is a curve in one coordinate. An angle's features are waves, so the
field is periodic. Between walls the envelope is a parabola that vanishes on both, so no path
leaves. Both measure a coordinate by its own length, so a network does not see its units.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cnf.calculus.elementwise import expand
from cnf.calculus.jet import Jet, Value, linear_map
from cnf.fields.box import Box, closed_axes, constants, units_of


class Shape(IntEnum):
    """The kinds of curve."""

    LINE = 0  # a z + b
    WAVE = 1  # c sin(a z + b)
    PARABOLA = 2  # a (z - b) (c - z)


class Curve(NamedTuple):
    """A function of the coordinate `axis`."""

    axis: int
    shape: Shape
    a: float
    b: float
    c: float = 0.0


class EmbeddingTerms(NamedTuple):
    """An embedding's constants as tensors."""

    spread: Tensor
    """`(features, dim)`: each feature's a, in its own coordinate's column."""
    offsets: Tensor
    amplitudes: Tensor
    """Each wave's c, and 0 for a line."""
    envelopes: Tensor
    """`(4, dim)`: a constant, and a parabola's a, b and c."""
    swept: Tensor
    """`(k, dim)`: the axes whose entries of the Jacobian's diagonal take a pass each."""


@dataclass(frozen=True)
class Embedding:
    """The curves of a box. Feature i belongs to coordinate i, and the other waves follow them."""

    box: Box
    features: tuple[Curve, ...]
    envelopes: tuple[Curve, ...]
    swept: tuple[int, ...]
    """The closed coordinates, or all if the open ones have no quicker form at this depth."""

    @classmethod
    def of(cls, box: Box, depth: int, harmonics: int = 1) -> "Embedding":
        """Return the embedding for a perceptron with `depth` hidden layers."""
        own, others, envelopes = [], [], []
        for axis, unit in enumerate(units_of(box)):
            low, high, rate = box.lower[axis], box.upper[axis], 1 / unit
            if low is None or high is None:
                own.append(Curve(axis, Shape.LINE, 1.0, 0.0))
                envelopes.append(Curve(axis, Shape.LINE, 0.0, 1.0))
            elif box.periodic[axis]:
                middle = (low + high) / 2
                sine, *rest = (
                    Curve(axis, Shape.WAVE, n * rate, phase - n * rate * middle, 1 / n)
                    for n in range(1, harmonics + 1)
                    for phase in (0, math.pi / 2)
                )
                own.append(sine)
                others += rest
                envelopes.append(Curve(axis, Shape.LINE, 0.0, unit))
            else:
                own.append(Curve(axis, Shape.LINE, rate, (low + high) / (low - high)))
                envelopes.append(Curve(axis, Shape.PARABOLA, rate, low, high))
        swept = closed_axes(box) if depth in (1, 2) else range(box.dim)
        return cls(box, (*own, *others), tuple(envelopes), tuple(swept))

    def terms(self, like: Tensor) -> EmbeddingTerms:
        """Return the constants, made anew so that they have all of this dtype's precision."""
        axis, _, a, b, c = constants(like, self.features).T.contiguous()
        axes = torch.arange(len(self.envelopes), device=like.device)
        envelopes = [
            (curve.b, 0, 0, 0) if curve.shape == Shape.LINE else (0, *curve[2:])
            for curve in self.envelopes
        ]
        return EmbeddingTerms(
            (axis[:, None] == axes) * a[:, None],
            b,
            c,
            constants(like, envelopes).T.contiguous(),
            (constants(like, self.swept)[:, None] == axes).to(like.dtype),
        )


def features(z: Value, terms: EmbeddingTerms, count: int) -> list[Value]:
    """Return the features and, if `count` is 2, their slopes in a z + b."""
    spread = linear_map(lambda part: functional.linear(part, terms.spread), z, broadcasts=True)
    return expand(_Features(terms.offsets, terms.amplitudes), spread, count)


def envelopes(z: Tensor | Jet, terms: EmbeddingTerms, count: int) -> list[Value]:
    """Return the envelopes and, if `count` is 2, their slopes."""
    return expand(_Envelopes(terms.envelopes), z, count)


@dataclass(frozen=True, eq=False)
class _Features:
    offsets: Tensor
    amplitudes: Tensor

    def __call__(self, u: Tensor) -> Iterator[Tensor]:
        u, lines = u + self.offsets, self.amplitudes == 0
        sine = self.amplitudes * u.sin()
        yield torch.where(lines, u, sine)
        cosine = self.amplitudes * u.cos()
        yield cosine + lines
        yield -sine
        yield -cosine


@dataclass(frozen=True, eq=False)
class _Envelopes:
    terms: Tensor

    def __call__(self, z: Tensor) -> Iterator[Tensor]:
        constant, a, low, high = self.terms.unbind()
        above, below = z - low, high - z  # As factors, these vanish exactly on the walls.
        yield constant + a * above * below
        yield a * (below - above)
        yield (-2 * a).expand_as(z)
        yield torch.zeros_like(z)
