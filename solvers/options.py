"""The settings of a solve."""

import math
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real

from solvers.methods import find_method

ADJOINTS = ("direct", "checkpoint", "backsolve")
"""The names that `Solver` takes as its adjoint. Those of its methods are in `methods.METHODS`."""


@dataclass(frozen=True)
class Backsolve:
    """Options of the continuous adjoint, which finds gradients by a backward solve.

    Args:
        rtol: The relative tolerance of that solve; by default the solver's.
        atol: Its absolute tolerance; by default the solver's.
        seminorm: Leave the integrals that become parameter gradients out of its step control,
            since nothing depends on them.
    """

    rtol: float | None = None
    atol: float | None = None
    seminorm: bool = True

    def __post_init__(self) -> None:
        if self.rtol is not None:
            _check_size("rtol", self.rtol, zero=True)
        if self.atol is not None:
            _check_size("atol", self.atol)
        if not isinstance(self.seminorm, bool):
            raise ValueError(f"seminorm must be True or False, not {self.seminorm!r}.")


@dataclass(frozen=True, repr=False)
class Solver:
    """The settings of a solve: a method, its step control and its adjoint.

    Adaptive steps keep each sample's local error below `atol + rtol * |y|`.

    Args:
        method: `"tsit5"`, `"dopri5"`, `"bosh3"`, `"rk4"`, `"midpoint"`, `"euler"`, or another
            library's as `"torchdiffeq:NAME"` or `"scipy:NAME"`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        steps: Take this many equal steps, with no error control, instead of adapting.
        max_steps: The most attempts that adaptive steps may take.
        max_step_size: The longest adaptive step, in units of time. By default it is a tenth of the
            span while gradients are recorded, and otherwise the whole span.
        adjoint: How gradients are found: `"direct"`, `"checkpoint"`, `"backsolve"` or a
            `Backsolve`.

    Examples:
        >>> Solver("rk4", steps=8, adjoint="direct")
        Solver('rk4', steps=8, adjoint='direct')
    """

    method: str = "tsit5"
    _: KW_ONLY
    rtol: float = 1e-5
    atol: float = 1e-5
    steps: int | None = None
    max_steps: int = 10_000
    max_step_size: float | None = None
    adjoint: str | Backsolve = "checkpoint"

    def __post_init__(self) -> None:
        method = find_method(self.method)
        _check_size("rtol", self.rtol, zero=True)
        _check_size("atol", self.atol)
        _check_count("max_steps", self.max_steps)
        if self.max_step_size is not None and self.max_step_size != math.inf:
            _check_size("max_step_size", self.max_step_size)
        if not isinstance(self.adjoint, Backsolve) and self.adjoint not in ADJOINTS:
            raise ValueError(
                f"adjoint={self.adjoint!r} is unknown: choose one of {', '.join(ADJOINTS)}."
            )
        if self.steps is None:
            if not method.adaptive:
                raise ValueError(
                    f"method={self.method!r} cannot adapt its steps: set steps, or use 'tsit5'."
                )
            return
        _check_count("steps", self.steps)
        if not method.fixed:
            raise ValueError(
                f"method={self.method!r} cannot take steps={self.steps} equal steps: "
                "leave steps unset, or use 'tsit5'."
            )
        if self.max_step_size is not None:
            raise ValueError(
                f"steps={self.steps} and max_step_size={self.max_step_size} both set the step "
                "size: leave one of them unset."
            )

    def __repr__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"Solver({', '.join([repr(self.method), *changed])})"


def _check_size(name: str, value: object, *, zero: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (zero and number == 0)):
        kind = "zero or a positive number" if zero else "a positive number"
        raise ValueError(f"{name} must be {kind}, not {value!r}.")


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
