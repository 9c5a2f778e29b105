"""The route of any module or function: jets by the table of rules, or else by autodiff."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from cnf._torch_compat import uncompiled
from cnf.calculus.algebra import reshape
from cnf.calculus.decompositions import decomposed
from cnf.calculus.diagnostics import DerivativeError, noticing, tally
from cnf.calculus.directions import as_jet, axes
from cnf.calculus.jet import Frame, Jet, Value, linear_map, plain
from cnf.calculus.propagation import propagate, push_forward, try_rules
from cnf.calculus.soundness import CUT_GRAPH
from cnf.calculus.tape import Tape, non_inference
from cnf.calculus.user_functions import isolated, needs_one_time, one_time_only
from cnf.fields.audit import audit, kinks_at, refuse_kinks
from cnf.fields.base import Block, Pullback, Weights
from cnf.fields.mlp import MLP

# Among jets, an operation without a rule costs about this many that have one. Where such
# operations would take most of the time, autodiff of the whole field is faster.
_FALLBACK_COST = 15


class _Caller(nn.Module):
    """Makes any of a module's methods callable with substituted parameters."""

    def __init__(self, owner: nn.Module | None) -> None:
        super().__init__()
        self.owner = owner

    def forward(self, method: Callable, *args: Any) -> Any:
        return method(*args)

    def tensors(self) -> dict[str, Tensor]:
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}


@dataclass(frozen=True, eq=False)
class General:
    """The route that calls a field as it is. Its weights are the module's own tensors."""

    field: Callable
    event: tuple[int, ...]
    takes_time: bool
    caller: _Caller
    names: tuple[str, ...]
    """The weights' names in `caller`."""
    traceable: bool = True
    """Whether the divergence comes from jets rather than from autodiff."""
    smooth_only: bool = False
    """Whether to refuse a kink that a solve meets, since derivatives of log p are being taken."""

    def velocity(self, t: Tensor, z: Value, weights: Weights, context: Tensor | None) -> Value:
        velocity = self._call(self.field, t, z, weights, context)
        expected = (z.shape[0], *self.event)
        if not isinstance(velocity, Tensor | Jet) or velocity.shape != expected:
            got = tuple(velocity.shape) if hasattr(velocity, "shape") else type(velocity).__name__
            raise ValueError(
                f"The field must return a velocity shaped like z, {expected}, not {got}."
            )
        return reshape(velocity, tuple(z.shape))

    def with_divergence(
        self, t: Tensor, z: Value, weights: Weights, context: Tensor | None
    ) -> tuple[Value, Value]:
        if not self.smooth_only:
            return self._with_divergence(t, z, weights, context)
        with noticing() as events:
            result = self._with_divergence(t, z, weights, context)
        # A field may take another path than at its audit. The jets' own rules are all smooth.
        by_jets = isinstance(z, Jet) if self.has_divergence else self.traceable
        if "autodiff" in events or not by_jets:
            owner = self.caller.owner
            refuse_kinks(kinks_at(lambda u: self.velocity(t, u, weights, context), plain(z), owner))
        return result

    @property
    def has_divergence(self) -> bool:
        return callable(getattr(self.field, "divergence", None))

    def _with_divergence(
        self, t: Tensor, z: Value, weights: Weights, context: Tensor | None
    ) -> tuple[Value, Value]:
        if self.has_divergence:
            methods = self.velocity, self._own_divergence
            velocity, divergence = propagate(
                lambda u: [method(t, u, weights, context) for method in methods], z, scalars=[1]
            )
            return velocity, divergence
        traced = self._traced(t, z, weights, context, axes(z)) if self.traceable else None
        if traced is not None:
            return traced.value, linear_map(_trace, traced.first, broadcasts=True)

        def by_rows(point: Tensor) -> list[Tensor]:
            velocity, pullback = self.with_pullback(t, point, weights, context)
            return [velocity, _trace(pullback(axes(point)))]

        velocity, divergence = push_forward(by_rows, [z], scalars=[1])
        return velocity, divergence

    def with_pullback(
        self, t: Tensor, z: Tensor, weights: Weights, context: Tensor | None
    ) -> tuple[Tensor, Pullback]:
        with Tape() as tape:
            z = tape.watch(z)
            with decomposed():
                velocity = self.velocity(t, z, weights, context)

        def pullback(vectors: Tensor) -> Tensor:
            rows = [tape.gradient([velocity], [z], [v], last=True)[0] for v in vectors]
            return tape.result(torch.stack(rows))

        return tape.result(velocity), pullback

    def _traced(
        self, t: Tensor, z: Value, weights: Weights, context: Tensor | None, directions: Tensor
    ) -> Jet | None:
        """Return the velocity's jet along the directions, or `None` if jets cannot follow."""
        seed = Jet(z, directions, None, Frame("none"))
        found = try_rules(lambda u: [self.velocity(t, u, weights, context)], seed)
        return None if found is None else as_jet(found[0], seed.frame, len(directions))

    def _own_divergence(
        self, t: Tensor, z: Value, weights: Weights, context: Tensor | None
    ) -> Value:
        field: Any = self.field
        divergence = self._call(field.divergence, t, z, weights, context)
        if tuple(divergence.shape) not in ((), (z.shape[0],), (z.shape[0], 1)):
            raise ValueError(
                f"The field's divergence must give one number a sample, ({z.shape[0]},), "
                f"but gave shape {tuple(divergence.shape)}."
            )
        return divergence.reshape(-1).expand(z.shape[0]) if z.shape[0] else z.sum(-1)

    def _call(
        self, method: Callable, t: Tensor, z: Value, weights: Weights, context: Tensor | None
    ) -> Any:
        z = reshape(z, (z.shape[0], *self.event))
        args = [t, z] if self.takes_time else [z]
        args += [] if context is None else [context]
        # An adjoint may hand us stand-ins, or call after `functional_call` has put others back.
        current, given = self.caller.tensors(), dict(zip(self.names, weights, strict=True))
        if all(current[name] is given[name] for name in current):
            return isolated(method, *args)
        return functional_call(self.caller, given, (isolated, method, *args))


def general_block(
    field: Callable,
    event: tuple[int, ...],
    times: tuple[Tensor, Tensor],
    z: Tensor,
    context: Tensor | None,
    *,
    divergence: bool,
    smooth_only: bool,
) -> Block:
    """Bind any field to the general route, and audit it on the points z at these times."""
    owner = field if isinstance(field, nn.Module) else getattr(field, "__self__", None)
    caller = _Caller(owner if isinstance(owner, nn.Module) else None)
    least, most = _arity(field)
    if least > 2 and context is None:
        raise ValueError("The field is field(t, z, context), but no context= was passed.")
    conditional = takes_context(field)
    context, tensors = context if conditional else None, caller.tensors()
    route = General(field, event, most > 1, caller, tuple(tensors))
    weights = tuple(map(non_inference, tensors.values()))
    velocity = partial(route.velocity, weights=weights, context=context)
    try:
        width, faults = audit(velocity, times, plain(z), caller.owner)
    except Exception as error:
        if needs_one_time(velocity, times[0], plain(z)):
            raise ValueError(f"The field {one_time_only(error)}") from error
        raise
    differentiates = divergence and not route.has_divergence
    if faults.cut and (differentiates or torch.is_grad_enabled()):
        raise DerivativeError(f"The field {CUT_GRAPH}")
    traceable = True
    if differentiates:
        width *= math.prod(event)
        with torch.no_grad(), tally() as numbers:
            traced = route._traced(times[0], z, weights, context, axes(z, range(1)))
        pays = numbers["by autodiff"] * _FALLBACK_COST <= numbers["by rule"]
        traceable = traced is not None and pays
    route = replace(route, traceable=traceable, smooth_only=smooth_only)
    return Block(route, weights, width, _unchanged if conditional else None, faults=faults)


def takes_context(field: Callable) -> bool:
    """Say whether a field is called as `field(t, z, context)`."""
    return field.context_dim > 0 if type(field) is MLP else _arity(field)[1] > 2


def _unchanged(context: Tensor | None) -> Tensor | None:
    return context


def _arity(field: Callable) -> tuple[int, float]:
    """Return the least and the most positional arguments that a field takes."""
    if isinstance(field, torch.jit.ScriptModule):
        arguments = field.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return sum(not argument.has_default_value() for argument in arguments), len(arguments)
    field = uncompiled(field)
    try:
        signature = inspect.signature(field.forward if isinstance(field, nn.Module) else field)
    except ValueError:
        return 0, math.inf
    named = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    open_ended = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    return sum(p.default is p.empty for p in named), math.inf if open_ended else len(named)


def _trace(jacobian: Tensor) -> Tensor:
    """Return the traces of Jacobians laid out as `(..., dim, batch, dim)`."""
    return jacobian.diagonal(0, -3, -1).sum(-1)
