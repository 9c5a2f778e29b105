"""The space of a flow whose coordinates are periodic, between walls, or open."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.jet import Jet, Value, plain
from solvers.trusted import detach

EndsLike = Sequence[float | None] | Tensor | float | None


@dataclass(frozen=True, init=False)
class Box:
    """A space in which each coordinate is periodic, lies between reflecting walls, or is open.

    A single value stands for all of the coordinates that the other arguments list. For points with
    several axes, the coordinates are the flattened entries, and arrays are flattened likewise.

    Args:
        lower: Each coordinate's lower end. `None` at both ends leaves it open.
        upper: Each coordinate's upper end.
        periodic: Whether each coordinate's ends are one point. If not, they are walls.

    Examples:
        >>> import cnf, math
        >>> cnf.Box([-math.pi, None], [math.pi, None], periodic=[True, False]).periodic
        (True, False)
    """

    lower: tuple[float | None, ...]
    upper: tuple[float | None, ...]
    periodic: tuple[bool, ...]

    def __init__(
        self, lower: EndsLike, upper: EndsLike, periodic: Sequence[bool] | bool = False
    ) -> None:
        arguments: list[Any] = [lower, upper, periodic]
        flat = [x.flatten() if getattr(x, "ndim", 0) > 1 else x for x in arguments]
        given = [x.tolist() if hasattr(x, "tolist") else x for x in flat]
        sizes = {len(x) for x in given if isinstance(x, list | tuple)} or {1}
        if len(sizes) > 1 or 0 in sizes:
            raise ValueError(
                "lower, upper and periodic must each hold one value for every coordinate, got "
                f"{lower!r}, {upper!r} and {periodic!r}."
            )
        columns = [x if isinstance(x, list | tuple) else [x] * max(sizes) for x in given]
        axes = [_checked(index, *axis) for index, axis in enumerate(zip(*columns, strict=True))]
        for name, values in zip(
            ("lower", "upper", "periodic"), zip(*axes, strict=True), strict=True
        ):
            object.__setattr__(self, name, values)

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return len(self.lower)

    def wrap(self, x: Tensor) -> Tensor:
        """Return points `(..., dim)` with their periodic coordinates taken into range.

        Args:
            x: The points. Coordinates that are in range stay exactly as they are.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}; use torch.as_tensor(x).")
        ends = Bounds(self, x)
        return moved_to(x, ends.wrapped(detach(x)))


class Bounds:
    """A box's ends as tensors `(dim,)` like some points, with its operations on flat points.

    An open coordinate has 0 for `lower`, and 1 for `upper` and `length`.
    """

    def __init__(self, box: Box, like: Tensor) -> None:
        if like.shape[-1:] != (box.dim,) or not like.is_floating_point():
            raise ValueError(
                f"The points must be floating-point with the box's {box.dim} coordinates last, got "
                f"{like.dtype} of shape {tuple(like.shape)}."
            )
        axes = [
            (0.0, 1.0, 1.0, 0)
            if low is None or high is None
            else (low, high, high - low, 1 + periodic)
            for low, high, periodic in zip(box.lower, box.upper, box.periodic, strict=True)
        ]
        self.lower, self.upper, self.length, kinds = constants(like, axes).unbind(1)
        self.closed, self.walled, self.periodic = kinds > 0, kinds == 1, kinds == 2

    def beyond(self, x: Tensor) -> Tensor:
        """Say which entries lie past an end."""
        return self.closed & ((x < self.lower) | (x > self.upper))

    def at_fractions(self, fractions: Tensor, others: Tensor) -> Tensor:
        """Return points at these fractions of each closed coordinate, and `others` in the open."""
        return torch.where(self.closed, self.lower + self.length * fractions, others)

    def wrapped(self, x: Tensor) -> Tensor:
        """Return x with its periodic coordinates in range."""
        turned = (self.lower + (x - self.lower).remainder(self.length)).minimum(self.upper)
        return torch.where(self.periodic & self.beyond(x), turned, x)

    def confined(self, x: Tensor) -> Tensor:
        """Return x wrapped, and put back on any wall that it has passed."""
        return torch.where(self.walled, x.clamp(self.lower, self.upper), self.wrapped(x))

    def put_back(self, x: Tensor) -> Tensor:
        """Return x confined, with its own derivatives: what took it past a wall was an error."""
        return moved_to(x, self.confined(detach(x)))

    def folded(self, x: Tensor) -> Tensor:
        """Return x wrapped, and reflected at the walls until it lies between them."""
        mirrored = self.upper - ((x - self.lower).remainder(2 * self.length) - self.length).abs()
        return self.put_back(torch.where(self.walled & self.beyond(x), mirrored, x))

    def shortest(self, difference: Tensor) -> Tensor:
        """Return differences of points, along the shorter arc in each periodic coordinate."""
        turns = (detach(difference) / self.length).round()
        return torch.where(self.periodic, difference - turns * self.length, difference)

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the mean of points whose weights add up to 1; for an angle, the circular mean."""
        turn = 2 * math.pi / self.length
        angles = (x - self.lower) * turn
        circular = torch.atan2(weights @ angles.sin(), weights @ angles.cos()) / turn
        return torch.where(self.periodic, self.wrapped(self.lower + circular), weights @ x)


def entered(x: Value, ends: Bounds) -> tuple[Value, Tensor]:
    """Return flat points wrapped into a box, and which of them lie outside it.

    Those are replaced by a point inside, so that no gradient meets their NaN. A NaN is not outside:
    it stays, to be reported.
    """
    value = plain(x)
    point = detach(value)
    lost = ends.beyond(point) & (ends.walled | point.isinf())
    kept = torch.where(lost, ends.lower, value)
    inside = moved_to(kept, ends.wrapped(detach(kept)))
    outside = lost.any(1) & ~point.isnan().any(1)
    return Jet(inside, x.first, x.second, x.frame) if isinstance(x, Jet) else inside, outside


def moved_to(x: Tensor, target: Tensor) -> Tensor:
    """Return exactly `target`, with the derivatives of x."""
    return torch.where(target == x, x, target + (x - detach(x)))


def constants(like: Value, numbers: Any) -> Tensor:
    """Return Python's numbers as a tensor with the dtype and the device of `like`."""
    return torch.tensor(numbers, dtype=like.dtype, device="cpu").to(like.device)


def units_of(box: Box) -> tuple[float, ...]:
    """Return each coordinate's own unit: a radian, half the way between walls, or else 1."""
    return tuple(
        1.0 if low is None or high is None else (high - low) / (2 * math.pi if periodic else 2)
        for low, high, periodic in zip(box.lower, box.upper, box.periodic, strict=True)
    )


def closed_axes(box: Box) -> list[int]:
    """Return the coordinates that are periodic or between walls."""
    return [index for index, end in enumerate(box.lower) if end is not None]


def walled_axes(box: Box | None) -> list[int]:
    """Return the coordinates that are between walls."""
    return [] if box is None else [axis for axis in closed_axes(box) if not box.periodic[axis]]


def checked_space(space: Box | None, dim: int) -> Box | None:
    """Return a box of this many coordinates, or `None` if they are all open."""
    if space is not None and not isinstance(space, Box):
        raise TypeError(f"space must be a cnf.Box, got {space!r}.")
    if space is not None and space.dim != dim:
        raise ValueError(
            f"The space has {space.dim} coordinates, but dim is {dim}; give the box a lower and an "
            "upper end for each, with None at both for an open one."
        )
    return space if space is not None and closed_axes(space) else None


def _checked(index: int, low: Any, high: Any, periodic: Any) -> tuple[Any, Any, bool]:
    low, high = (x.tolist() if isinstance(x, Tensor) else x for x in (low, high))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    where = f"Coordinate {index} of the box"
    if not (isinstance(low, Real) and isinstance(high, Real)):
        raise ValueError(f"{where} must have numbers or None as ends, got {low!r} and {high!r}.")
    if not low < high:
        raise ValueError(
            f"{where} must have a lower end below its upper, got {low!r} and {high!r}."
        )
    if periodic not in (True, False):
        raise ValueError(f"{where} must have True or False for periodic, got {periodic!r}.")
    if math.isfinite(low) and math.isfinite(high):
        return float(low), float(high), bool(periodic)
    if periodic:
        raise ValueError(f"{where} is periodic, so it needs both ends, got {low} and {high}.")
    if math.isfinite(low) or math.isfinite(high):
        raise ValueError(
            f"{where} has one wall only; put a second one beyond the density's reach, or leave "
            "both ends None."
        )
    return None, None, False
