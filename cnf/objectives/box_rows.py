"""Rows in a box: the noise that blurs them, and flow matching's paths to them.

Paths follow the shorter arc, after Chen and Lipman, "Flow Matching on General Geometries" (2024).
Straight ones would leave a wall at once, which no field in the box can follow. So the way between
walls is taken as half of a circle, whose other half is its mirror image, and paths are reflected.
"""

import math

import torch
from torch import Tensor

from cnf.fields.box import Bounds, Box, constants, units_of


class BoxedRows:
    """The geometry of `rows` in a box, with their spread. Methods take points `(batch, *event)`."""

    def __init__(self, space: Box, rows: Tensor) -> None:
        self.space, flat = space, rows.flatten(1)
        self._ends = ends = Bounds(space, flat)
        self._units = units = constants(flat, units_of(space))
        self._periods = ends.length * (1 + ends.walled)
        angles = (flat - ends.lower) / units
        resultant = angles.sin().mean(0).hypot(angles.cos().mean(0))
        circular = (2 - 2 * resultant).clamp(min=0).sqrt()
        self._spreads = units * torch.where(ends.periodic, circular, angles.std(0, correction=0))

    def blurred(self, x: Tensor, noise: Tensor, elsewhere: Tensor) -> Tensor:
        """Return x plus noise times its spread in the closed coordinates, and `elsewhere`."""
        moved = self._ends.folded(x.flatten(1).addcmul(noise.flatten(1), self._spreads))
        return moved.where(self._ends.closed, elsewhere.flatten(1)).view_as(x)

    def mirrored(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return points on the circles, each with even odds of being behind a lower wall."""
        flat = x.flatten(1)
        behind = self._ends.walled & (torch.empty_like(flat).uniform_(generator=generator) < 0.5)
        return torch.where(behind, 2 * self._ends.lower - flat, flat).view_as(x)

    def path(
        self, z: Tensor, x: Tensor, s: Tensor, elsewhere: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the point at s between mirrored ends, and its tangent; if open, `elsewhere`."""
        ends, step = self._ends, (x - z).flatten(1)
        step = step - self._periods * (step / self._periods).round()
        point = z.flatten(1).addcmul(s.view(-1, 1), step)
        behind = ends.walled & ((point - ends.lower).remainder(self._periods) > ends.length)
        found = ends.folded(point), torch.where(behind, -step, step)
        point, tangent = (
            own.where(ends.closed, other.flatten(1)).view_as(x)
            for own, other in zip(found, elsewhere, strict=True)
        )
        return point, tangent

    def in_own_units(self, velocity: Tensor) -> Tensor:
        """Return a velocity with angles in radians, and the way between walls as 2."""
        return velocity.flatten(1) / self._units


def squared_distances(space: Box, x: Tensor, z: Tensor) -> Tensor:
    """Return the squared length of the path from each mirrored z to each x, all of them flat."""
    total = x.new_zeros(len(x), len(z))
    for axis, unit in enumerate(units_of(space)):
        step = (x[:, axis, None] - z[:, axis]) / unit
        if space.lower[axis] is not None:
            period = 2 * math.pi if space.periodic[axis] else 4
            step = step - period * (step / period).round()
        total.addcmul_(step, step)
    return total
