"""The audit of a user's field: a trial for randomness, batch mixing, kinks and cut graphs."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cnf._torch_compat import (
    KINKS,
    BatchNorm,
    Dropout,
    can_read,
    has_spectral_norm,
    is_transformed,
    kink_name,
    softplus_threshold,
)
from cnf.calculus.decompositions import decomposed
from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.elementwise import Softplus
from cnf.calculus.memory import Widest
from cnf.calculus.soundness import (
    Cuts,
    Switches,
    custom_functions,
    is_cut,
    refuse_unsound_graph,
    require_differentiable_backward,
)
from cnf.calculus.tape import Tape, graph_nodes
from cnf.fields.base import Faults
from solvers.replay_state import RandomState

_Result = TypeVar("_Result")

_REPEATS = 16  # For a field that draws random numbers: two dropout masks often agree by chance.


def audit(
    velocity: Callable[[Tensor, Tensor], Tensor],
    times: tuple[Tensor, Tensor],
    z: Tensor,
    module: nn.Module | None,
) -> tuple[int, Faults]:
    """Refuse a field that is random or mixes samples; return its width and its faults.

    It runs at the first time. Finite differences, taken only on suspicion, use the second as well.
    """
    layers = _named_layers(module)
    for name, layer in layers:
        if (problem := _unrepeatable(layer)) is not None:
            raise ValueError(
                f"{name} ({type(layer).__name__}) makes a point's density depend on {problem}; "
                "call eval() on it, or remove it."
            )
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for _, layer in layers)
    at_times = [partial(velocity, t) for t in times]

    def examine(watched: Tensor) -> tuple[int, Faults]:
        with decomposed(), Widest(watched) as widest, Cuts() as cuts, Switches(watched) as switches:
            result = at_times[0](watched)
        refuse_unsound_graph([result], watched)
        for _ in range(_REPEATS if len(z) and can_read(result) else 0):
            random_state = RandomState(z.device)
            with decomposed():
                again = at_times[0](torch.cat([watched[:1], 1 - watched[1:] / 2]))
            if _differ(result[0].detach(), again[0].detach()):
                raise ValueError(
                    "The field gave two velocities for one point, so it depends on chance or on "
                    "the rest of the batch; remove its dropout, noise or batch statistics."
                )
            if not random_state.has_advanced():
                break
        if times[0].ndim and len(z) > 1 and can_read(result):
            _require_own_times(velocity, times[0], z, result.detach())
        functions = custom_functions(result, watched)
        suspect = cuts.found or scripted or bool(functions)
        cut = suspect and any(is_cut(at_time, z) for at_time in at_times)
        for at_time in at_times:
            require_differentiable_backward(at_time, z, functions)
        kinks = _kinks_between(result, watched, module)
        return widest.elements // max(len(z), 1), Faults(kinks, switches.found, cut)

    return _with_graph(examine, z)


def kinks_at(
    velocity: Callable[[Tensor], Tensor], z: Tensor, module: nn.Module | None
) -> list[str]:
    """Name the kinks of one evaluation, without reading on the host."""

    def examine(watched: Tensor) -> list[str]:
        with decomposed():
            return _kinks_between(velocity(watched), watched, module)

    return _with_graph(examine, z)


def refuse_kinks(kinks: Iterable[str]) -> None:
    """Raise a `DerivativeError` that names the kinks, if there are any."""
    if names := ", ".join(kinks):
        raise DerivativeError(
            f"The field has a kink in {names}, so the derivatives of log p would come out "
            "wrong; use a smooth activation such as SiLU or tanh."
        )


def _kinks_between(velocity: Tensor, z: Tensor, module: nn.Module | None) -> list[str]:
    """Name the kinks on the way from a watched z to the velocity, by their layers if possible."""
    found = {name for node in graph_nodes([velocity], z) if (name := _kink(node))}
    kinks = []
    for kink in sorted(found):
        types = KINKS.get(kink, ())
        named = [
            f"{n} ({type(m).__name__})" for n, m in _named_layers(module) if isinstance(m, types)
        ]
        kinks += named or [re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kink).lower()]
    return kinks


def _named_layers(module: nn.Module | None) -> list[tuple[str, nn.Module]]:
    return [] if module is None else list(module.named_modules(prefix="field"))


def _kink(node: Any) -> str | None:
    threshold = softplus_threshold(node)
    return None if threshold and Softplus(threshold=threshold).smooth else kink_name(node)


def _with_graph(examine: Callable[[Tensor], _Result], z: Tensor) -> _Result:
    """Call `examine` on a copy of z whose graph is recorded."""
    if not is_transformed():
        with Tape() as tape:
            return examine(tape.watch(z.detach()))
    # Within a torch.func transform, only another one may make a variable.
    results = []

    def record(point: Tensor) -> Tensor:
        results.append(examine(point.clone()))
        return point

    torch.func.vjp(record, z.detach())
    return results[0]


def _unrepeatable(layer: nn.Module) -> str | None:
    """Name what a layer's output depends on besides its input, if anything."""
    if isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None):
        return "the rest of its batch, as it does in training mode or without running statistics"
    if not layer.training:
        return None
    rate = layer.p if isinstance(layer, Dropout) else 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        rate = layer.dropout
    if rate > 0 or isinstance(layer, nn.RReLU):
        return "chance, as dropout does in training mode"
    if has_spectral_norm(layer):
        return "earlier calls, as spectral_norm does in training mode"
    return None


@torch.no_grad()
def _require_own_times(
    velocity: Callable[[Tensor, Tensor], Tensor], t: Tensor, z: Tensor, result: Tensor
) -> None:
    """Refuse a field that reads one point's time, or their mean, for all the points."""
    row = int((t - t[0]).abs().argmax())
    for each in (0, row) if row else ():
        with decomposed():
            again = velocity(t[each].expand_as(t), z)
        if _differ(result[each], again[each]):
            raise ValueError(
                "The field gives a point a velocity that depends on the other points' times, but "
                "here each has its own, shaped (batch, 1); use t as it is, or t.expand(batch, 1)."
            )


def _differ(first: Tensor, second: Tensor) -> bool:
    slack = 100 * torch.finfo(first.dtype).eps * first.abs().max()
    return bool(((first - second).abs() > slack).any())
