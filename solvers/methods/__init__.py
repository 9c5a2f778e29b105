"""The table of all methods, by the names that `Solver` takes."""

from typing import NamedTuple

from solvers.methods.implicit import IMPLICIT_TABLEAUS
from solvers.methods.runge_kutta import TABLEAUS
from solvers.methods.tableau import Tableau


class Method(NamedTuple):
    """An integration method, and whether it can take `adaptive` and `fixed` steps.

    Our own methods have a `tableau`, and another library's a `backend`. `order` is the lowest
    that the method uses.
    """

    backend: str
    name: str
    order: int
    adaptive: bool
    fixed: bool
    tableau: Tableau | None = None

    @property
    def explicit(self) -> bool:
        """Whether it is ours, and evaluates its stages in turn."""
        return self.tableau is not None and self.tableau.diagonal == 0

    @property
    def implicit(self) -> bool:
        """Whether it is ours, and solves for its stages."""
        return self.tableau is not None and self.tableau.diagonal != 0


_TORCHDIFFEQ_ADAPTIVE = {"dopri8": 8, "dopri5": 5, "bosh3": 3, "fehlberg2": 2, "adaptive_heun": 2}
_TORCHDIFFEQ_FIXED = {
    "euler": 1,
    "midpoint": 2,
    "heun2": 2,
    "heun3": 3,
    "rk4": 4,
    "explicit_adams": 4,
    "implicit_adams": 4,
    "fixed_adams": 4,
}
_SCIPY = {"RK23": 3, "RK45": 5, "DOP853": 8, "Radau": 5, "BDF": 1, "LSODA": 1}


def _of_backend(backend: str, orders: dict[str, int], *, adaptive: bool) -> dict[str, Method]:
    return {
        f"{backend}:{name}": Method(backend, name, order, adaptive, fixed=not adaptive)
        for name, order in orders.items()
    }


def _of_tableau(name: str, tableau: Tableau) -> Method:
    return Method("", name, tableau.order, bool(tableau.error), fixed=True, tableau=tableau)


OWN_METHODS = {**TABLEAUS, **IMPLICIT_TABLEAUS}
METHODS = {
    **{name: _of_tableau(name, tableau) for name, tableau in OWN_METHODS.items()},
    **_of_backend("torchdiffeq", _TORCHDIFFEQ_ADAPTIVE, adaptive=True),
    **_of_backend("torchdiffeq", _TORCHDIFFEQ_FIXED, adaptive=False),
    **_of_backend("scipy", _SCIPY, adaptive=True),
}


def find_method(name: object) -> Method:
    """The method of that name or tableau, or a `ValueError` that lists the choices."""
    if isinstance(name, Tableau):
        return _of_tableau("", name)
    if isinstance(name, str) and name in METHODS:
        return METHODS[name]
    if name == "torchdiffeq:scipy_solver":
        raise ValueError(f"method={name!r} loses gradients silently: use 'scipy:LSODA' instead.")
    backend = str(name).partition(":")[0]
    choices = [key for key, method in METHODS.items() if method.backend == backend]
    choices = choices or [*OWN_METHODS, "torchdiffeq:NAME", "scipy:NAME"]
    raise ValueError(f"method={name!r} is unknown: choose one of {', '.join(choices)}.")
