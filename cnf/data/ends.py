"""The ends of a column that is periodic or between walls, and telling angles by their values."""

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:  # Reading a table does not import torch.
    from cnf.fields.box import Box

Unit = Literal["degrees", "radians"]

_TURNS: dict[Unit, float] = {"radians": 2 * math.pi, "degrees": 360.0}
_ROUNDING = 1.003  # 3.15 may stand for pi.
_FEWEST_ANGLES = 50


class Ends(NamedTuple):
    """One closed coordinate of a `Box`."""

    lower: float
    upper: float
    periodic: bool

    @property
    def length(self) -> float:
        return self.upper - self.lower

    def wrapped(self, values: np.ndarray) -> np.ndarray:
        """Return values with any angles in range. Those on the upper end go to the lower."""
        if not self.periodic:
            return values
        inside = (self.lower <= values) & (values < self.upper)
        turned = np.minimum(self.lower + (values - self.lower) % self.length, self.upper)
        return np.where(inside, values, turned)

    def around(self, middle: float) -> "Ends":
        """Return the same circle with its seam opposite `middle`."""
        return self._replace(lower=middle - self.length / 2, upper=middle + self.length / 2)

    def cut_for(self, values: np.ndarray) -> "Ends":
        """Return these ends, with any seam moved to where the values are sparsest."""
        if not self.periodic:
            return self
        ordered = np.sort(self.wrapped(values))
        twice, reach = np.append(ordered, ordered + self.length), max(len(values) // 20, 1)
        start = int(np.argmax(twice[reach : reach + len(ordered)] - ordered))
        stretch = twice[start : start + reach + 1]
        gap = int(np.argmax(np.diff(stretch)))
        return self.around(stretch[gap : gap + 2].mean() - self.length / 2)

    @property
    def plausible(self) -> tuple[float, float]:
        """The range in which no value is an outlier. An angle may be a turn beyond its ends."""
        margin = self.length * self.periodic
        return self.lower - margin, self.upper + margin

    def other_unit(self, values: np.ndarray) -> Unit | None:
        """Return the unit that angles seem to have, if it is not that of these ends."""
        if not self.periodic:
            return None
        low, high = np.quantile(values, [0.01, 0.99])
        if self.length > 50 and _turn_holding(low, high, "radians") and high - low > 1:
            return "radians"
        lowest, highest = self.plausible
        strays = np.mean((values < lowest) | (values > highest)) > 0.5
        return "degrees" if strays and self.length < 7 and _turn_holding(low, high) else None


def ends_in(box: "Box | None", dim: int) -> list[Ends | None]:
    """Return each coordinate's ends in a space, or `None` for an open one."""
    if box is None:
        return [None] * dim
    axes = zip(box.lower, box.upper, box.periodic, strict=True)
    return [None if a is None or b is None else Ends(a, b, turns) for a, b, turns in axes]


def turn_filled_by(values: np.ndarray) -> tuple[float, float] | None:
    """Return the usual range of an angle, if the values lie in it and come close to both ends."""
    if len(values) < _FEWEST_ANGLES:
        return None
    low, high = values.min(), values.max()
    for unit, length in _TURNS.items():
        if (turn := _turn_holding(low, high, unit)) and high - low > 0.97 * length:
            return turn
    return None


def _turn_holding(low: float, high: float, unit: Unit = "degrees") -> tuple[float, float] | None:
    length = _TURNS[unit]
    for lower, upper in (-length / 2, length / 2), (0.0, length):
        if _ROUNDING * lower <= low and high <= _ROUNDING * upper:
            return lower, upper
    return None
