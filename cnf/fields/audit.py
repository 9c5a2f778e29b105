"""A trial of a user's field, for what would make its densities or their derivatives wrong."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from cnf._torch_compat import BatchNorm, Dropout, can_read, has_spectral_norm, is_transformed
from cnf.calculus.decompositions import decomposed
from cnf.calculus.memory import Widest
from cnf.calculus.soundness import (
    Cuts,
    Switches,
    custom_functions,
    is_cut,
    refuse_unsound_graph,
    require_differentiable_backward,
)
from cnf.calculus.tape import Tape
from cnf.fields.kinks import kinks_between

_Result = TypeVar("_Result")


class Findings(NamedTuple):
    width: int
    kinks: list[str]
    switches: bool
    cut: bool


def audit(
    velocity: Callable[[Tensor, Tensor], Tensor],
    times: tuple[Tensor, Tensor],
    z: Tensor,
    module: nn.Module | None,
) -> Findings:
    """Refuse a field that is random or mixes samples; return its size and its faults on z's path.

    It runs at the first time. Finite differences, taken only on suspicion, use the second as well.
    """
    layers = [] if module is None else list(module.named_modules(prefix="field"))
    for name, layer in layers:
        if (problem := _unrepeatable(layer)) is not None:
            raise ValueError(
                f"{name} ({type(layer).__name__}) makes a point's density depend on {problem}; "
                "call eval() on it, or remove it."
            )
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for _, layer in layers)
    at_times = [partial(velocity, t) for t in times]

    def examine(watched: Tensor) -> Findings:
        with decomposed(), Widest(watched) as widest, Cuts() as cuts, Switches(watched) as switches:
            result = at_times[0](watched)
        refuse_unsound_graph([result], watched)
        if len(z) and can_read(result):
            with decomposed():
                again = at_times[0](torch.cat([watched[:1], 1 - watched[1:] / 2]))
            _require_same(result[0].detach(), again[0].detach())
        functions = custom_functions(result, watched)
        suspect = cuts.found or scripted or bool(functions)
        cut = suspect and any(is_cut(at_time, z) for at_time in at_times)
        for at_time in at_times:
            require_differentiable_backward(at_time, z, functions)
        kinks = kinks_between(result, watched, module)
        return Findings(widest.elements // max(len(z), 1), kinks, switches.found, cut)

    return _with_graph(examine, z)


def kinks_at(
    velocity: Callable[[Tensor], Tensor], z: Tensor, module: nn.Module | None
) -> list[str]:
    """Name the kinks of one evaluation, without reading on the host."""

    def examine(watched: Tensor) -> list[str]:
        with decomposed():
            return kinks_between(velocity(watched), watched, module)

    return _with_graph(examine, z)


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


def _require_same(first: Tensor, second: Tensor) -> None:
    slack = 100 * torch.finfo(first.dtype).eps * first.abs().max()
    if ((first - second).abs() > slack).any():
        raise ValueError(
            "The field gave two velocities for one point, so it depends on chance or on the rest "
            "of the batch; remove its dropout, noise or batch statistics."
        )
