"""The continuous normalizing flow."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from cnf._torch_compat import MovableModule, autocast_disabled
from cnf.calculus.diagnostics import JetUnsupportedError
from cnf.calculus.directions import axes, symmetric
from cnf.calculus.jet import Curvature, Frame, Jet, Value
from cnf.calculus.tape import outside_inference_mode
from cnf.checks import positive_number, whole_number
from cnf.fields.perceptron import has_closed_form
from cnf.flow import fused
from cnf.flow.bases import base_sample, check_base
from cnf.flow.call import Call
from cnf.flow.data_space import check_transform
from cnf.flow.distribution import FlowDistribution
from cnf.flow.estimators import Estimator
from cnf.flow.placement import moved, picklable, tensors_in
from cnf.flow.query import Query, checked_context, checked_times
from cnf.flow.results import Derivatives, DirectionalDerivatives, TrainingPass, Transport
from cnf.flow.systems import State
from solvers import Solver
from solvers.methods.runge_kutta import TABLEAUS

Time = float | Tensor | None
Trace = Literal["exact"] | Estimator

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _in_any_mode(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a method ignore autocast, and work in inference mode as it does under `no_grad`."""

    @wraps(method)
    def wrapped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with ExitStack() as scope:
            scope.enter_context(outside_inference_mode())
            scope.enter_context(autocast_disabled())
            return method(*args, **kwargs)

    return wrapped


class _Function(nn.Module):
    """Holds a plain function among a flow's blocks."""

    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function


class CNF(MovableModule):
    """The density that dz/dt = field(t, z) makes of a base distribution, from t = 0 to `t1`.

        log p_t(x) = log p_0(z(0)) - integral from 0 to t of div field,  where z(t) = x.

    `field` is a `cnf.MLP`, an `nn.Sequential`, any `field(t, z)` or `field(t, z, context)`, or a
    list of such blocks that share the time span. `dim` is an integer or an event shape. `transform`
    maps the flow's space to the data's. `trace` acts on the training pass alone. `memory_budget`
    is about how many bytes one evaluation of the field may take; larger batches go in chunks.

    Points `x` have any leading axes. `t` is a number or one time a sample, and `context`
    broadcasts against the leading axes.

    >>> import cnf, torch
    >>> flow = cnf.CNF(cnf.MLP(2, (32, 32)), 2)
    >>> flow.derivatives(flow.sample(5)).log_prob_laplacian.shape
    torch.Size([5])
    """

    _anchor: Tensor

    def __init__(
        self,
        field: Callable | Sequence[Callable] | nn.ModuleList,
        dim: int | Sequence[int],
        *,
        base: Distribution | None = None,
        transform: Transform | None = None,
        t1: float = 1.0,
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
        self.base, self.transform = base, transform
        self.t1 = positive_number("t1", t1)
        self.solver, self.trace, self.compiled = solver, trace, bool(compile)
        self.memory_budget = (
            None if memory_budget is None else whole_number("memory_budget", memory_budget)
        )
        self._warned: set[str] = set()
        # Gives samples a dtype and a device when the flow has no other tensor.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def solver(self) -> Solver:
        return self._solver

    @solver.setter
    def solver(self, solver: Solver) -> None:
        if not isinstance(solver, Solver):
            raise TypeError(
                f"solver must be a cnf.Solver, like cnf.Solver('tsit5'), got {solver!r}."
            )
        self._solver = solver

    @property
    def trace(self) -> Trace:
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
        """The training pass: log p by the flow's `trace`, and the two regularisers.

        `probe` is shaped `x.shape` or `(probes, *x.shape)`. With the exact trace it serves only
        `jacobian_norm`, which without one is exact, at `dim` times the cost.
        """
        query = self._query(x, t, context)
        estimator = self.trace if isinstance(self.trace, Estimator) else None
        probes = None
        if probe is not None:
            stacked = probe[None] if getattr(probe, "shape", None) == x.shape else probe
            probes = query.vectors("probe, unless shaped like x,", stacked, [tuple(x.shape)])
            if estimator is not None:
                whole_number("The number of probes", len(probes), least=estimator.fewest_probes)
        elif estimator is not None:
            probes = estimator.draw(query.x, generator)
        call = Call(self, query, divergence=estimator is None)
        call.require_whole_graph()
        call.warn_of_kinks()
        log_prob, *penalties = call.run(
            lambda densities, chunk, place: densities.log_prob(
                chunk, estimator, None if probes is None else probes[:, place], regularize
            ),
            rows=len(probes) if probes is not None else query.x.shape[1] if regularize else 1,
        )
        kinetic, jacobian_norm = map(query.scalars, penalties) if regularize else (None, None)
        return TrainingPass(query.scalars(log_prob), kinetic, jacobian_norm)

    @_in_any_mode
    def log_prob(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return log p(x), by the exact trace."""
        if isinstance(x, Jet):
            return self._log_prob_jet(x, t, context)
        query = self._query(x, t, context)
        call = Call(self, query, divergence=True)
        (log_prob,) = call.run(lambda densities, chunk, _: densities.log_prob(chunk))
        return query.scalars(call.warn_when_differentiated(log_prob))

    @_in_any_mode
    def score(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return the gradient of log p in x."""
        query = self._query(x, t, context)
        return query.points(self._along_axes(query, "none")[1])

    @_in_any_mode
    def derivatives(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Derivatives:
        """Return log p with its gradient, its Laplacian and its rate in time, from one solve."""
        query = self._query(x, t, context)
        log_prob, score, laplacian, rate = self._along_axes(query, "sum", rate=True)
        scalars = query.scalars
        return Derivatives(
            scalars(log_prob), query.points(score), scalars(laplacian), scalars(rate)
        )

    @_in_any_mode
    def log_prob_hessian(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Tensor:
        """Return the Hessian of log p, `(..., dim, dim)`, with an event shape flattened."""
        query = self._query(x, t, context)
        pairs, dim = self._along_axes(query, "pairs")[2], query.x.shape[1]
        return symmetric(pairs.T, dim).permute(2, 0, 1).reshape((*query.lead, dim, dim))

    @_in_any_mode
    def log_prob_hessian_diagonal(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Tensor:
        """Return the second derivative of log p in each entry of x."""
        query = self._query(x, t, context)
        return query.points(self._along_axes(query, "each")[2])

    @_in_any_mode
    def log_prob_curvature(
        self, x: Tensor, directions: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> Tensor:
        """Return the sum of v' H v over directions v, `(k, *event)` or `(k, *x.shape)`.

        H is the Hessian of log p. Scaled axes give a weighted Laplacian, and k random directions
        of unit variance give k times an unbiased estimate of the Laplacian.
        """
        query = self._query(x, t, context)
        first = query.vectors("directions", directions, [self.event_shape, tuple(x.shape)])
        seed = Jet(query.x, first, None, Frame("sum"))
        return query.scalars(Call(self, query, divergence=True).jets(seed, unit=False)[2])

    @_in_any_mode
    def directional_derivatives(
        self,
        x: Tensor,
        directions: Tensor | None = None,
        *,
        curvature: Curvature = "sum",
        t: Time = None,
        context: Tensor | None = None,
    ) -> DirectionalDerivatives:
        """Return log p with its first and second derivatives along directions, from one solve."""
        query = self._query(x, t, context)
        if directions is None:
            log_prob, *rows, rate = self._along_axes(query, curvature, rate=True)
            log_prob_dt = query.scalars(rate)
        else:
            first = query.vectors("directions", directions, [self.event_shape, tuple(x.shape)])
            seed = Jet(query.x, first, None, Frame(curvature))
            log_prob, *rows = Call(self, query, divergence=True).jets(seed, unit=False)
            log_prob_dt = None
        first, second = (row.reshape(*query.lead, row.shape[1]) for row in rows)
        return DirectionalDerivatives(query.scalars(log_prob), first, second, log_prob_dt)

    def base_samples(
        self, n: int, *, context: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return samples of the base, differentiable in its parameters."""
        return self._draw(n, context, generator)

    def sample(
        self,
        n: int,
        *,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return `(n, *context.shape[:-1], *event)` samples, without gradients."""
        with torch.no_grad():
            return self.from_base(self._draw(n, context, generator), t=t, context=context)

    def rsample(
        self,
        n: int,
        *,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return samples that are differentiable in the parameters."""
        return self.from_base(self._draw(n, context, generator), t=t, context=context)

    @_in_any_mode
    def rsample_and_log_prob(
        self,
        n: int,
        *,
        t: Time = None,
        context: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return differentiable samples and their log-densities, from one solve."""
        query = self._query(self._draw(n, context, generator), t, context)
        call = Call(self, query, divergence=True)
        x, log_prob = call.run(lambda densities, chunk, _: densities.from_base_with_log_prob(chunk))
        return query.points(x), query.scalars(call.warn_when_differentiated(log_prob))

    @_in_any_mode
    def transport(
        self,
        z: Tensor,
        times: Sequence[float] | Tensor,
        *,
        hessian: bool = False,
        context: Tensor | None = None,
    ) -> Transport:
        """Carry base points z to each of `times` in one solve, with the derivatives of log p there.

        The score's cost has no factor `dim`. The Hessian is `(times, ..., dim, dim)`.
        """
        query = self._query(z, None, context)
        saved, dim = checked_times(times, self.t1, len(self.blocks), query.x), query.x.shape[1]
        x, log_prob, score, *second = Call(self, query, divergence=True).transport(saved, hessian)

        def time_first(part: Tensor, *shape: int) -> Tensor:
            return part.transpose(0, 1).reshape((part.shape[1], *query.lead, *shape))

        return Transport(
            time_first(x, *query.event),
            time_first(log_prob),
            time_first(score, *query.event),
            time_first(second[0], dim, dim) if hessian else None,
        )

    def to_base(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return the base's point that the flow carries to x; NaN outside the support."""
        return self._map("to_base", x, t, context)

    def from_base(self, z: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return the point of the data's space that the flow carries z to."""
        return self._map("from_base", z, t, context)

    def velocity(self, x: Tensor, *, t: Time = None, context: Tensor | None = None) -> Tensor:
        """Return dx/dt in the data's space."""
        return self._map("velocity", x, t, context)

    @_in_any_mode
    def velocity_and_divergence(
        self, x: Tensor, *, t: Time = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return dx/dt in the data's space, and its exact divergence there."""
        query = self._query(x, t, context)
        velocity, divergence = Call(self, query, divergence=True).run(
            lambda densities, chunk, _: densities.velocity_and_divergence(chunk)
        )
        return query.points(velocity), query.scalars(divergence)

    def distribution(self, context: Tensor | None = None, t: Time = None) -> Distribution:
        """Return the density as a torch distribution, which shares the flow's parameters."""
        return FlowDistribution(self, context, t)

    def extra_repr(self) -> str:
        dim = self.event_shape[0] if len(self.event_shape) == 1 else self.event_shape
        settings = f"{dim=}, t1={self.t1}, solver={self.solver}, trace={self.trace!r}"
        return f"{settings}, {self._what_is_compiled()}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {key: picklable(state[key]) for key in ("base", "transform") if key in state}

    def _move_unregistered(self, move: Callable[[Tensor], Tensor]) -> None:
        for name in ("base", "transform"):
            if not isinstance(getattr(self, name), nn.Module):
                setattr(self, name, moved(getattr(self, name), move))

    def _what_is_compiled(self) -> str:
        known = [
            i for i, block in enumerate(self.blocks) if has_closed_form(block, self.event_shape)
        ]
        weight = self._weight()
        if not (self.compiled and known and weight is not None):
            return "compiled=False"
        how = "the field by torch.compile"
        if self.solver.method in TABLEAUS and fused.usable(weight.device, weight.dtype):
            how = f"whole solves by the fused kernel where it applies, else {how}"
        which = "" if len(known) == len(self.blocks) else f"blocks {known} only: "
        return f"compiled=True ({which}{how})"

    def _weight(self) -> Tensor | None:
        """Return a tensor that has the flow's dtype and device, if anything fixes them."""
        owners = [getattr(block, "__self__", block) for block in self.blocks]
        tensors = tensors_in([*owners, self.transform, self.base])
        return next((tensor for tensor in tensors if tensor.is_floating_point()), None)

    def _query(self, x: Value, t: Time, context: Tensor | None, *, jet: bool = False) -> Query:
        if isinstance(x, Jet) and not jet:
            raise JetUnsupportedError("of a flow's methods, only log_prob takes jets")
        if not isinstance(x, Tensor | Jet):
            raise TypeError(
                f"The points must be a tensor, got {type(x).__name__}; use torch.as_tensor."
            )
        weight = self._weight()
        if weight is None and not x.is_floating_point():
            raise ValueError(f"The points are {x.dtype}; pass x.float() or x.double().")
        if weight is not None and (x.dtype, x.device) != (weight.dtype, weight.device):
            raise ValueError(
                f"The points are {x.dtype} on {x.device}, but the flow is {weight.dtype} on "
                f"{weight.device}; move one to the other with .to(...)."
            )
        return Query.of(x, t, context, self.event_shape, self.t1)

    def _draw(self, n: int, context: Tensor | None, generator: torch.Generator | None) -> Tensor:
        like = self._weight()
        if like is None:
            usable = isinstance(context, Tensor) and context.is_floating_point()
            like = context if usable and context is not None else self._anchor
        lead = () if context is None else checked_context(context, like).shape[:-1]
        n = whole_number("n", n, least=0)
        return base_sample(self.base, (n, *lead), self.event_shape, like, generator)

    @_in_any_mode
    def _map(self, job: str, x: Tensor, t: Time, context: Tensor | None) -> Tensor:
        query = self._query(x, t, context)
        call = Call(self, query, divergence=False)
        return query.points(call.run(lambda densities, chunk, _: getattr(densities, job)(chunk))[0])

    def _along_axes(self, query: Query, curvature: Curvature, *, rate: bool = False) -> State:
        seed = Jet(query.x, axes(query.x), None, Frame(curvature))
        return Call(self, query, divergence=True).jets(seed, unit=True, rate=rate)

    def _log_prob_jet(self, x: Jet, t: Time, context: Tensor | None) -> Value:
        """Serve `cnf.laplacian` and its kin by one solve whose steps watch the derivatives."""
        if any(isinstance(part, Jet) for part in (x.value, *x.rows())):
            raise JetUnsupportedError("it nests two differentiations of a flow")
        query = self._query(x, t, context, jet=True)
        assert isinstance(query.x, Jet)
        call = Call(self, replace(query, x=query.x.value), divergence=True)
        value, first, *second = call.jets(query.x, unit=False)
        return query.scalars(Jet(value, first.T, second[0].T if second else None, x.frame))
