"""The continuous normalizing flow."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from cnf._torch_compat import MovableModule, autocast_disabled
from cnf.calculus.directions import symmetric
from cnf.calculus.jet import Frame, Jet, Value
from cnf.calculus.tape import outside_inference_mode
from cnf.fields.box import Box, units_of
from cnf.flow import backends
from cnf.flow.bases import base_sample, check_base
from cnf.flow.bound import BoundFlow
from cnf.flow.box_checks import check_transform_in_box, shared_space
from cnf.flow.boxed_base import BoxedBase
from cnf.flow.data_space import check_transform
from cnf.flow.distribution import FlowDistribution
from cnf.flow.distribution_utils import moved, picklable
from cnf.flow.dynamics import Density
from cnf.flow.estimators import Estimator
from cnf.flow.integrator import require_flow_tolerances
from cnf.flow.precision import full_precision
from cnf.flow.query import (
    Query,
    checked_context,
    checked_knots,
    checked_times,
    edges_of,
    even_knots,
    reference_tensor,
)
from cnf.flow.results import Derivatives, DirectionalDerivatives, TrainingPass, Transport
from solvers import Solver
from solvers.checks import positive_number, whole_number

Time = float | Tensor | None
Trace = Literal["exact"] | Estimator

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _in_any_mode(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a method ignore autocast and TF32, and work in inference mode as under `no_grad`."""

    @wraps(method)
    def wrapped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with outside_inference_mode(), autocast_disabled(), full_precision():
            return method(*args, **kwargs)

    return wrapped


class _Function(nn.Module):
    """Holds a plain function among a flow's blocks."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function


class CNF(MovableModule):
    """A continuous normalizing flow: the density that dz/dt = field(t, z) makes of a base.

        log p_t(x) = log p_0(z(0)) - integral from 0 to t of div field,  where z(t) = x.

    Points have any leading axes, written `...`, against which times and context broadcast. Results
    are in the data's units, and differentiable in the parameters, the points, `t` and `context`.

    Args:
        field: A `cnf.MLP`, an `nn.Sequential`, any `field(t, z)` or `field(t, z, context)`, or a
            list of such blocks, each with its own part of the time span.
        dim: The number of coordinates, or an event shape.
        base: The distribution at t = 0; by default a standard normal. In a `space` it is
            wrapped or folded into the box, and by default uniform in all but the open coordinates.
        transform: A bijection from the flow's space to the data's.
        space: A box with periodic coordinates or walls, in the data's units; by default that of
            the fields. A transform then maps only the open coordinates.
        t1: The time at which the flow reaches the data.
        knots: The rising times between one block and the next; by default evenly spaced.
        solver: The method, the step control and the adjoint. It can be assigned later.
        trace: `"exact"`, or an estimator for the training pass alone. It can be assigned later.
        compile: Whether to compile closed-form fields, at the cost of a slow first call.
        memory_budget: About how many bytes one evaluation of the field may take: by default
            256 MiB, or a sixteenth of a GPU's memory. Larger batches go in chunks.

    Examples:
        >>> import cnf, torch
        >>> flow = cnf.CNF(cnf.MLP(2, (32, 32)), 2)
        >>> flow.derivatives(flow.sample(5)).log_prob_laplacian.shape
        torch.Size([5])
    """

    _anchor: Tensor
    # Older pickles lack these.
    _knots: tuple[float, ...] | None = None
    space: Box | None = None

    _builds_quickly = False  # Set where the toolkit, and not its user, chose to compile.

    def __init__(
        self,
        field: Callable | Sequence[Callable] | nn.ModuleList,
        dim: int | Sequence[int],
        *,
        base: Distribution | None = None,
        transform: Transform | None = None,
        space: Box | None = None,
        t1: float = 1.0,
        knots: Sequence[float] | None = None,
        solver: Solver = Solver(),  # noqa: B008 (frozen)
        trace: Trace = "exact",
        compile: bool = False,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        shape = dim if isinstance(dim, Sequence) and len(dim) else [dim]
        self.event_shape = tuple(whole_number("dim", size) for size in shape)
        several = isinstance(field, Sequence | nn.ModuleList)
        blocks: list[Any] = list(field) if several else [field]  # type: ignore[arg-type]
        if not blocks or not all(callable(block) for block in blocks):
            raise TypeError(f"field must be a module, a function or a list of them, got {field!r}.")
        self.field: Any = field
        if several:
            self.field = nn.ModuleList(
                b if isinstance(b, nn.Module) else _Function(b) for b in blocks
            )
        check_base(base, self.event_shape)
        check_transform(transform, self.event_shape)
        self.space = shared_space(space, blocks, math.prod(self.event_shape))
        self.base, self.transform = base, transform
        self.t1 = positive_number("t1", t1)
        self._knots = None if knots is None else checked_knots(knots, self.t1, len(blocks))
        self.solver, self.trace, self.compiled = solver, trace, bool(compile)
        self.memory_budget = (
            None if memory_budget is None else whole_number("memory_budget", memory_budget)
        )
        self._warned: set[str] = set()
        # Gives samples a dtype and a device when the flow has no other tensor.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def solver(self) -> Solver:
        """The solver of every call."""
        return self._solver

    @solver.setter
    def solver(self, solver: Solver) -> None:
        if not isinstance(solver, Solver):
            raise TypeError(
                f"solver must be a cnf.Solver, like cnf.Solver('tsit5'), got {solver!r}."
            )
        require_flow_tolerances(solver)
        self._solver = solver

    @property
    def trace(self) -> Trace:
        """The trace of the training pass."""
        return self._trace

    @trace.setter
    def trace(self, trace: Trace) -> None:
        if not isinstance(trace, Estimator) and trace != "exact":
            raise ValueError(
                f"trace must be 'exact', cnf.Hutchinson() or cnf.HutchPlusPlus(n), got {trace!r}."
            )
        self._trace = trace

    @property
    def blocks(self) -> list[Any]:
        """The fields in the order of their time spans."""
        fields = self.field if type(self.field) is nn.ModuleList else [self.field]
        return [field.function if isinstance(field, _Function) else field for field in fields]

    @property
    def knots(self) -> tuple[float, ...]:
        """The times between one block and the next. Each belongs to the earlier block."""
        return even_knots(self.t1, len(self.blocks)) if self._knots is None else self._knots

    @_in_any_mode
    def forward(
        self,
        x: Tensor,
        *,
        probe: Tensor | None = None,
        regularize: bool = True,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> TrainingPass:
        """Run the training pass: log p by the flow's `trace`, and the two regularisers.

        In a space, these and the probes measure angles in radians, and the way between walls as 2.

        Args:
            x: Points `(..., *event)`.
            probe: The estimator's random vectors, `x.shape` or `(probes, *x.shape)`; by default
                drawn. With the exact trace they serve only `jacobian_norm`, which without them is
                exact, at `dim` times the cost.
            regularize: Whether to integrate the regularisers.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
            generator: The source of the probes' randomness.
        """
        query = Query.of(self, x, t, context)
        estimator = self.trace if isinstance(self.trace, Estimator) else None
        if probe is not None:
            stacked = probe[None] if getattr(probe, "shape", None) == x.shape else probe
            query = query.with_vectors("probe, unless shaped like x,", stacked, [tuple(x.shape)])
            if estimator is not None:
                whole_number("The number of probes", len(stacked), least=estimator.fewest_probes)
        elif estimator is not None:
            query = replace(query, rows=(estimator.draw(query.x, generator),))
        bound = BoundFlow(self, query, "divergence" if estimator is None else "velocity")
        units = units_of(self.space) if self.space and (estimator or regularize) else ()
        return bound.training_pass(Density(estimator, bool(regularize), units))

    @_in_any_mode
    def log_prob(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return log p(x), `(...)`, by the exact trace. It is -inf outside the support.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, x, t, context, jet=True)
        if not isinstance(x, Jet):
            return BoundFlow(self, query, "divergence").log_prob()
        # This serves `cnf.laplacian` and its kin by one solve whose steps watch the derivatives.
        value, first, second, _ = BoundFlow(self, query, "derivatives").jets(x.frame)
        rows = second.movedim(-1, 0) if x.frame.order == 2 else None
        jet: Value = Jet(value, first.movedim(-1, 0), rows, x.frame)
        return jet

    @_in_any_mode
    def score(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return the score, the gradient of log p in x, `(..., *event)`.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, x, t, context)
        return query.points(BoundFlow(self, query, "derivatives").jets(Frame("none")).first)

    def derivatives(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Derivatives:
        """Return log p with its gradient, its Laplacian and its rate in time, from one solve.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        log_prob, first, second, rate = self.directional_derivatives(x, t=t, context=context)
        assert rate is not None
        return Derivatives(
            log_prob, first.unflatten(-1, self.event_shape), second.squeeze(-1), rate
        )

    @_in_any_mode
    def log_prob_hessian(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Tensor:
        """Return the Hessian of log p, `(..., dim, dim)`, with an event shape flattened.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, x, t, context)
        pairs = BoundFlow(self, query, "derivatives").jets(Frame("pairs")).second
        return symmetric(pairs.movedim(-1, 0), query.x.shape[1]).movedim((0, 1), (-2, -1))

    @_in_any_mode
    def log_prob_hessian_diagonal(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Tensor:
        """Return the second derivative of log p in each entry of x, `(..., *event)`.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, x, t, context)
        return query.points(BoundFlow(self, query, "derivatives").jets(Frame("each")).second)

    @_in_any_mode
    def log_prob_curvature(
        self, x: Tensor, directions: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Tensor:
        """Return the sum of v' H v over directions v, `(...)`, with H the Hessian of log p.

        Scaled axes give a weighted Laplacian, and k random directions of unit variance give k
        times an unbiased estimate of the Laplacian.

        Args:
            x: Points `(..., *event)`.
            directions: `(k, *event)` for all points, or `(k, *x.shape)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, x, t, context)
        query = query.with_vectors("directions", directions, [self.event_shape, tuple(x.shape)])
        return BoundFlow(self, query, "derivatives").jets(Frame("sum")).second.squeeze(-1)

    @_in_any_mode
    def directional_derivatives(
        self,
        x: Tensor,
        directions: Tensor | None = None,
        *,
        curvature: Literal["sum", "each", "pairs"] = "sum",
        t: Time = None,
        context: Tensor | None = None,
    ) -> DirectionalDerivatives:
        """Return log p with its first and second derivatives along directions, from one solve.

        Args:
            x: Points `(..., *event)`.
            directions: `(k, *event)` for all points, or `(k, *x.shape)`; by default the axes.
            curvature: Which second derivatives to carry, with H the Hessian of log p. `"sum"` is
                one row, the sum of v' H v. `"each"` is k rows, v' H v. `"pairs"` is v_i' H v_j for
                i <= j, in the order of `torch.triu_indices`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        if curvature not in ("sum", "each", "pairs"):
            raise ValueError(f"curvature must be 'sum', 'each' or 'pairs', got {curvature!r}.")
        query = Query.of(self, x, t, context)
        if directions is not None:
            query = query.with_vectors("directions", directions, [self.event_shape, tuple(x.shape)])
        return BoundFlow(self, query, "derivatives").jets(Frame(curvature), rate=directions is None)

    def sample(
        self,
        n: int,
        *,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return samples, `(n, *context.shape[:-1], *event)`, without gradients.

        Args:
            n: The number of samples for each context.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
            generator: The source of randomness.
        """
        with torch.no_grad():
            return self.rsample(n, t=t, context=context, generator=generator)

    def rsample(
        self,
        n: int,
        *,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return samples like `sample`'s, reparametrised so that they are differentiable.

        Args:
            n: The number of samples for each context.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
            generator: The source of randomness.
        """
        z = self.base_samples(n, context=context, generator=generator)
        return self.from_base(z, t=t, context=context)

    @_in_any_mode
    def rsample_and_log_prob(
        self,
        n: int,
        *,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return differentiable samples and their log-densities, from one solve.

        Args:
            n: The number of samples for each context.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
            generator: The source of randomness.
        """
        z = self.base_samples(n, context=context, generator=generator)
        query = Query.of(self, z, t, context)
        return BoundFlow(self, query, "divergence").from_base_with_log_prob()

    def base_samples(
        self, n: int, *, context: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return samples of the base, for `from_base` and `transport`, shaped like `sample`'s.

        They have the flow's dtype and device, and are differentiable in the base's parameters.

        Args:
            n: The number of samples for each context.
            context: A context, of which only the leading axes matter.
            generator: The source of randomness.
        """
        like = reference_tensor(self)
        if like is None:
            usable = isinstance(context, Tensor) and context.is_floating_point()
            like = context if usable and context is not None else self._anchor
        lead = () if context is None else checked_context(context, like).shape[:-1]
        n = whole_number("n", n, least=0)
        return base_sample(self.base, (n, *lead), self.event_shape, like, generator)

    @_in_any_mode
    def transport(
        self,
        z: Tensor,
        times: Sequence[float] | Tensor,
        *,
        hessian: bool = False,
        context: Tensor | None = None,
    ) -> Transport:
        """Carry base points to each of `times` in one solve, with the derivatives of log p there.

        Args:
            z: Points of the base, `(..., *event)`.
            times: Times in any order, at which the solve is interpolated. Or a matrix with one row
                of rising times within each block: fixed steps then land on them, and results run
                through the rows in turn.
            hessian: Whether to carry the Hessian too. The score's cost has no factor `dim`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, z, None, context)
        saved = checked_times(times, edges_of(self), query.x)
        return BoundFlow(self, query, "derivatives").transport(saved, hessian)

    @_in_any_mode
    def to_base(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return the base's points that the flow carries to x; NaN outside the support.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        return BoundFlow(self, Query.of(self, x, t, context), "velocity").to_base()

    @_in_any_mode
    def from_base(self, z: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return the points of the data's space that the flow carries z to.

        Args:
            z: Points of the base, `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        return BoundFlow(self, Query.of(self, z, t, context), "velocity").from_base()

    @_in_any_mode
    def velocity(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return dx/dt in the data's space, `(..., *event)`.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        return BoundFlow(self, Query.of(self, x, t, context), "velocity").velocity()

    @_in_any_mode
    def velocity_and_divergence(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return `velocity` and its exact divergence in x, `(...)`, without a solve.

        With the score s they give the continuity equation: d log p/dt = -divergence - velocity . s.

        Args:
            x: Points `(..., *event)`.
            t: One time, or one for each point; by default `t1`.
            context: The field's context, `(..., features)`.
        """
        query = Query.of(self, x, t, context)
        return BoundFlow(self, query, "divergence").velocity_and_divergence()

    def distribution(self, context: Tensor | None = None, t: Time = None) -> Distribution:
        """Return the density as a torch distribution, which shares the flow's parameters.

        Args:
            context: The field's context, whose leading axes are the batch shape.
            t: One time, or one for each of that batch; by default `t1`.
        """
        return FlowDistribution(self, context, t)

    def extra_repr(self) -> str:
        dim = self.event_shape[0] if len(self.event_shape) == 1 else self.event_shape
        knots = f", knots={list(self._knots)}" if self._knots else ""
        settings = f"{dim=}, t1={self.t1}{knots}, solver={self.solver}, trace={self.trace!r}"
        space = f", space={self.space}" if self.space else ""
        return f"{settings}{space}, {self._what_is_compiled()}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "space" and hasattr(self, "_anchor"):
            raise AttributeError("A flow's space is fixed; pass it to a new cnf.CNF as space=.")
        if self.space is not None and name == "transform":
            check_transform_in_box(value, self.space, self.event_shape)
        if self.space is not None and name == "base":
            if not (isinstance(value, BoxedBase) and value.box == self.space):
                value = BoxedBase(value, self.space, self.event_shape)
            # A base that is a module is among the flow's own, as it is without a space.
            self._base_module = value.inner if isinstance(value.inner, nn.Module) else None
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {key: picklable(state[key]) for key in ("base", "transform") if key in state}

    def _move_unregistered(self, move: Callable[[Tensor], Tensor]) -> None:
        for name in ("base", "transform"):
            if not isinstance(getattr(self, name), nn.Module):
                setattr(self, name, moved(getattr(self, name), move))

    def _what_is_compiled(self) -> str:
        with suppress(ValueError):  # A field of the wrong size is reported when it is called.
            if self.compiled and (how := backends.describe(self)):
                return f"compiled=True ({how})"
        return "compiled=False"
