"""What a flow needs from a vector field."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from cnf.calculus.jet import Value

CONTEXT = "(context)"  # In brackets, so that no tensor of a module has the same name.

Tensors = Mapping[str, Tensor]
Pullback = Callable[[Tensor], Tensor]
"""Maps row vectors v, `(vectors, batch, dim)`, to v Df."""


class Route(Protocol):
    """A way to evaluate a field on flat points `(batch, dim)`.

    All that it is differentiated in comes through `tensors`, so every adjoint can serve it.
    """

    def velocity(self, t: Tensor, z: Tensor, tensors: Tensors) -> Tensor: ...

    def with_divergence(self, t: Tensor, z: Value, tensors: Tensors) -> tuple[Value, Value]:
        """Return the velocity and its divergence, as jets if z is one."""

    def with_pullback(self, t: Tensor, z: Tensor, tensors: Tensors) -> tuple[Tensor, Pullback]: ...


@dataclass(frozen=True)
class Block:
    """A field made ready for one call of a flow."""

    route: Route
    tensors: Callable[[Tensor | None], Tensors]
    """Gives the route's tensors for some samples' context."""
    width: int
    """The most numbers that one sample takes in any tensor, while its divergence is computed."""
    takes_context: bool
    kinks: list[str] = field(default_factory=list)
    switches: bool = False
    """Whether the field compares values computed from z, which may or may not make a kink."""
    cut: bool = False
    """Whether the velocity changes with z in a way that its graph does not show."""
