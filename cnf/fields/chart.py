"""A block's own coordinates, in which its density has mean 0 and variance 1."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from cnf.fields.box import Box, closed_axes
from cnf.fields.embedding import Curve, Embedding, Shape

Progress = float | Tensor
"""The fraction of the block that is over: a number, or `(batch, 1)`."""

_UNIT_WAVE = math.sqrt(2)  # the amplitude with variance 1 over a whole period


class Chart(NamedTuple):
    """Moving coordinates y, with z = centre + (progress - 1/2) travel + y @ root.

    A box's closed coordinates do not travel, and `root` does not mix them with any other.
    """

    centre: Tensor
    travel: Tensor
    root: Tensor
    inverse: Tensor

    def to_flow(self, progress: Progress, y: Tensor) -> Tensor:
        return self.centre + (progress - 0.5) * self.travel + y @ self.root

    def from_flow(self, progress: Progress, z: Tensor) -> Tensor:
        return (z - self.centre - (progress - 0.5) * self.travel) @ self.inverse

    def embedding(self, box: Box | None) -> Embedding | None:
        """Return a box's curves in y. Near the centre, a feature is y and an envelope is 1."""
        if box is None:
            return None
        centres, scales = self.centre.tolist(), self.inverse.diagonal().tolist()
        lower, upper = (
            [
                end if end is None else (end - c) * s
                for end, c, s in zip(ends, centres, scales, strict=True)
            ]
            for ends in (box.lower, box.upper)
        )
        own = [Curve(axis, Shape.LINE, 1.0, 0.0) for axis in range(box.dim)]
        envelopes, others = [Curve(axis, Shape.LINE, 0.0, 1.0) for axis in range(box.dim)], []
        for axis in closed_axes(box):
            low, high = lower[axis], upper[axis]
            assert low is not None
            assert high is not None
            if box.periodic[axis]:
                rate = 2 * math.pi / (high - low)
                own[axis] = Curve(axis, Shape.WAVE, rate, 0.0, max(1 / rate, _UNIT_WAVE))
                others.append(Curve(axis, Shape.WAVE, rate, math.pi / 2, _UNIT_WAVE))
            else:
                envelopes[axis] = Curve(axis, Shape.PARABOLA, -1 / (low * high), low, high)
        in_y = Box(lower, upper, box.periodic)
        return Embedding(in_y, (*own, *others), tuple(envelopes), tuple(closed_axes(box)))

    def folding(self, box: Box | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return what turns a network in y into an `MLP` in z, in mid-block.

        Its inputs are `inward @ (the MLP's - origin)`, and the MLP's outputs `outward @ its`.
        """
        inward, origin, outward = self.inverse.T, self.centre, self.root.T
        if box is None or (ours := self.embedding(box)) is None:
            return inward, origin, outward
        theirs, extra = Embedding.of(box, 1), len(ours.features) - box.dim
        inward = functional.pad(inward, (0, extra, 0, extra))
        origin = functional.pad(origin, (0, extra))
        outward, cosines = outward.clone(), iter(range(box.dim, box.dim + extra))
        for axis in closed_axes(box):
            _, _, a, b, _ = theirs.features[axis]
            at_centre = a * float(self.centre[axis]) + b
            if box.periodic[axis]:
                pair, sine, cosine = [axis, next(cosines)], math.sin(at_centre), math.cos(at_centre)
                for row, turned in zip(pair, ([cosine, -sine], [sine, cosine]), strict=True):
                    inward[row, pair] = ours.features[row].c * inward.new_tensor(turned)
                origin[axis] = 0
                outward[axis] /= theirs.envelopes[axis].b
            else:
                origin[axis] = at_centre
                inward[axis] /= a
                squared = self.inverse[axis, axis] ** 2
                outward[axis] *= ours.envelopes[axis].a * squared / theirs.envelopes[axis].a
        return inward, origin, outward
