"""The interface between a vector field and a flow: routes, and fields bound to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from cnf.calculus.jet import Value
from solvers import Solver

Weights = Any
"""A route's tensors, as a named tuple or tuple whose items are tensors, `None` or such tuples."""

Pullback = Callable[[Tensor], Tensor]
"""Maps row vectors v, `(vectors, batch, dim)`, to v Df."""

TRIAL_FRACTION = 0.618
"""How far into its span of time a field is tried out. At a round time, it might vanish."""


class Route(Protocol):
    """A way to evaluate a field at flat points z, `(batch, dim)`, and times `()` or `(batch, 1)`.

    All that it is differentiated in comes as an argument, so every adjoint can serve it.
    """

    def velocity(self, t: Tensor, z: Tensor, weights: Weights, context: Tensor | None) -> Tensor:
        """Return the velocity, `(batch, dim)`."""

    def with_divergence(
        self, t: Tensor, z: Value, weights: Weights, context: Tensor | None
    ) -> tuple[Value, Value]:
        """Return the velocity and its divergence, `(batch,)`, as jets if z is one."""

    def with_pullback(
        self, t: Tensor, z: Tensor, weights: Weights, context: Tensor | None
    ) -> tuple[Tensor, Pullback]:
        """Return the velocity and its vector-Jacobian product."""


class Faults(NamedTuple):
    """What the audit of a field found on the way from z to the velocity."""

    kinks: list[str]
    switches: bool
    """Whether the field compares values computed from z, which may or may not make a kink."""
    cut: bool
    """Whether the velocity changes with z in a way that its graph does not show."""


@dataclass(frozen=True)
class Block:
    """A field bound to a route and to its current weights, for one call of a flow."""

    route: Route
    weights: Weights
    width: int
    """The most numbers that one sample takes in any tensor, while its divergence is computed."""
    encode_context: Callable[[Tensor | None], Tensor | None] | None = None
    """Turns some samples' context into the route's, once a solve. `None` if the field has none."""
    compilable: bool = False
    """Whether `torch.compile` can trace the route, which must be hashable and hold no tensor."""
    gentle: bool = False
    """Whether it moves points so little that one fixed step serves, whatever the others take."""
    faults: Faults | None = None
    """`None` for a field's own route, which is not audited but trusted to be smooth."""

    def context(self, given: Tensor | None) -> Tensor | None:
        """Return the context that the route takes, given some samples' own."""
        return None if self.encode_context is None else self.encode_context(given)

    def solver(self, flows: Solver) -> Solver:
        """Return the solver of this block's span, given the flow's."""
        return replace(flows, steps=1) if self.gentle and flows.steps else flows
