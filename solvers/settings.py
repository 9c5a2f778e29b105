"""The settings of a solve's steps: the method, the tolerances and the step control."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from solvers.checks import as_number, flag, non_negative_number, positive_number, whole_number
from solvers.methods import Method, find_method
from solvers.methods.tableau import Tableau


@dataclass(frozen=True)
class PID:
    """The step control of adaptive steps: a proportional-integral-derivative controller.

    The default is the classical integral controller. Where stability and not accuracy limits the
    steps, `PID(0.4, 0.3)` has far fewer rejected. A subclass may override `growth`.

    Args:
        proportional: The gain on the change of the error since the last step.
        integral: The gain on the error itself.
        derivative: The gain on the change of that change.
        safety: The fraction of the longest acceptable step to aim at.
        min_growth: The least ratio of one step to the last.
        max_growth: The greatest.
    """

    proportional: float = 0.0
    integral: float = 1.0
    derivative: float = 0.0
    _: KW_ONLY
    safety: float = 0.9
    min_growth: float = 0.2
    max_growth: float = 10.0

    def __post_init__(self) -> None:
        non_negative_number("proportional", self.proportional)
        non_negative_number("derivative", self.derivative)
        for name in ("integral", "safety", "min_growth", "max_growth"):
            positive_number(name, getattr(self, name))
        if not max(self.safety, self.min_growth) < 1 < self.max_growth:
            raise ValueError("safety and min_growth must be below 1, and max_growth above it.")

    def growth(self, errors: Sequence[Any], order: int) -> Any:
        """The ratio of the next step to this one, before its limits.

        `errors` are those of this attempt and of the last two steps, in units of the tolerance.
        They are numbers, or tensors with steps per sample, and grow as the step to the `order`.
        """
        p, i, d = self.proportional, self.integral, self.derivative
        growth = self.safety**i * errors[0] ** (-(p + i + d) / order)
        if p or d:
            growth = growth * errors[1] ** ((p + 2 * d) / order) * errors[2] ** (-d / order)
        return growth


@dataclass(frozen=True, repr=False)
class Grid:
    """The step control that steps from each of some given times to the next, with no error control.

    Args:
        times: Numbers that reach from one end of the span to the other. Those outside it are
            passed over, so one grid serves any part of it, in either direction.

    Examples:
        >>> Grid([0, 0.1, 0.3, 1])
        Grid([0.0, 0.1, 0.3, 1.0])
    """

    times: Sequence[float]

    def __post_init__(self) -> None:
        if isinstance(self.times, Tensor) and self.times.requires_grad:
            raise ValueError("A grid's times get no gradient: detach them.")
        times = _plain(self.times)
        numbers = isinstance(times, tuple) and all(map(math.isfinite, map(as_number, times)))
        if not numbers or len(set(times)) < 2:
            raise ValueError(f"A grid needs two or more finite times, not {self.times!r}.")
        object.__setattr__(self, "times", tuple(sorted(set(map(float, times)))))

    def __repr__(self) -> str:
        return f"Grid({list(self.times)})"


@dataclass(frozen=True, repr=False)
class Stepping:
    """All of a `Solver` but its adjoint."""

    method: str | Tableau = "tsit5"
    _: KW_ONLY
    rtol: Any = 1e-5
    atol: Any = 1e-5
    steps: int | None = None
    max_steps: int = 10_000
    max_step_size: float | None = None
    per_sample: bool = False
    control: PID | Grid | None = None

    def __post_init__(self) -> None:
        method = self.scheme
        for name, check in ("rtol", non_negative_number), ("atol", positive_number):
            object.__setattr__(self, name, _plain(getattr(self, name)))
            for value in numbers_in(getattr(self, name)):
                check(name, value)
        whole_number("max_steps", self.max_steps)
        if self.steps is not None:
            whole_number("steps", self.steps)
        if self.max_step_size is not None and self.max_step_size != math.inf:
            positive_number("max_step_size", self.max_step_size)
        flag("per_sample", self.per_sample)
        if not isinstance(self.control, PID | Grid | None):
            raise ValueError(f"control must be a solvers.PID or a Grid, not {self.control!r}.")
        if method.backend and (self.per_sample or self.control):
            raise ValueError(
                f"method={self.method!r} is another library's, which chooses its own steps: leave "
                f"{'per_sample' if self.per_sample else 'control'} unset, or use 'tsit5' or "
                "'kvaerno5'."
            )
        if not self.adaptive:
            self._check_fixed()
        elif not method.adaptive:
            raise ValueError(
                f"method={self.method!r} cannot adapt its steps: set steps, or use 'tsit5'."
            )

    @property
    def scheme(self) -> Method:
        """The method behind the name or the tableau."""
        return find_method(self.method)

    @property
    def adaptive(self) -> bool:
        """Whether the tolerances choose the steps."""
        return self.steps is None and not isinstance(self.control, Grid)

    @property
    def controller(self) -> PID:
        """The rule for the sizes of adaptive steps."""
        return self.control if isinstance(self.control, PID) else _INTEGRAL

    def _check_fixed(self) -> None:
        if not self.scheme.fixed:
            raise ValueError(
                f"method={self.method!r} cannot take steps={self.steps} equal steps: "
                "leave steps unset, or use 'tsit5'."
            )
        names = ("steps", "control", "max_step_size", "per_sample")
        if len(given := [name for name in names if getattr(self, name)]) > 1:
            raise ValueError(
                f"{given[0]} and {given[1]} both set the step size: leave one of them unset."
            )


def numbers_in(tolerance: Any) -> list[Any]:
    """The entries of a tolerance, which may be nested."""
    if not isinstance(tolerance, dict | tuple) or not tolerance:
        return [tolerance]
    entries = tolerance.values() if isinstance(tolerance, dict) else tolerance
    return [number for entry in entries for number in numbers_in(entry)]


def _plain(value: Any) -> Any:
    """A copy in tuples and dicts, which can be compared and does not change with the original."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else value


_INTEGRAL = PID()
