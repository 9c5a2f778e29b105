"""A trial of a user's field, for what would make its densities or their derivatives wrong."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from cnf.calculus.autodiff import refuse_unsound_graph
from cnf.calculus.elementwise import Softplus
from cnf.calculus.gradients import Tape, graph_nodes
from cnf.calculus.memory import Widest
from cnf.calculus.spelling import spelt_out
from solvers.host import can_read

# Autograd's names for operations with a kink, each with the layers that call it.
_KINKS: dict[str, tuple[type[nn.Module], ...]] = {
    "Relu": (nn.ReLU,),
    "LeakyRelu": (nn.LeakyReLU,),
    "PreluKernel": (nn.PReLU,),
    "RreluWithNoise": (nn.RReLU,),
    "Elu": (nn.ELU, nn.SELU),
    "Celu": (nn.CELU,),
    "Hardtanh": (nn.Hardtanh,),
    "Hardswish": (nn.Hardswish,),
    "Hardsigmoid": (nn.Hardsigmoid,),
    "Hardshrink": (nn.Hardshrink,),
    "Softshrink": (nn.Softshrink,),
    "Softplus": (nn.Softplus,),
    "Threshold": (nn.Threshold,),
    "Abs": (nn.Softsign,),
    "MaxPool2DWithIndices": (nn.MaxPool1d, nn.MaxPool2d),
    "MaxPool3DWithIndices": (nn.MaxPool3d,),
    "AdaptiveMaxPool2D": (nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
    "AdaptiveMaxPool3D": (nn.AdaptiveMaxPool3d,),
    **dict.fromkeys(("Clamp", "ClampMin", "ClampMax", "Maximum", "Minimum", "Fmax", "Fmin"), ()),
    **dict.fromkeys(("Max", "Min", "Amax", "Amin", "Sort", "Topk", "Median", "Cummax"), ()),
    **dict.fromkeys(("Sign", "Sgn", "Floor", "Ceil", "Round", "Trunc", "Remainder", "Fmod"), ()),
}


class Findings(NamedTuple):
    width: int
    kinks: list[str]


def audit(velocity: Callable[[Tensor], Tensor], z: Tensor, module: nn.Module | None) -> Findings:
    """Refuse a field that is random or mixes samples; return its size and the kinks on z's path."""
    layers = [] if module is None else list(module.named_modules(prefix="field"))
    for name, layer in layers:
        if (problem := _unrepeatable(layer)) is not None:
            raise ValueError(
                f"{name} ({type(layer).__name__}) makes a point's density depend on {problem}; "
                "call eval() on it, or remove it."
            )
    with Tape() as tape:
        watched = tape.watch(z.detach())
        with spelt_out(), Widest(watched) as widest:
            result = velocity(watched)
        refuse_unsound_graph([result], watched)
        found = {name for node in graph_nodes([result], watched) if (name := _kink(node))}
        if len(z) and can_read(result):
            with spelt_out():
                again = velocity(tape.watch(torch.cat([z[:1], 1 - z[1:] / 2]).detach()))
            _require_same(result[0].detach(), again[0].detach())
    kinks = []
    for kink in sorted(found):
        named = [f"{n} ({type(m).__name__})" for n, m in layers if isinstance(m, _KINKS[kink])]
        kinks += named or [re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kink).lower()]
    return Findings(widest.elements // max(len(z), 1), kinks)


def _unrepeatable(layer: nn.Module) -> str | None:
    if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
        return "the rest of its batch, as it does in training mode or without running statistics"
    rate = layer.p if isinstance(layer, _DropoutNd) else 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        rate = layer.dropout
    if layer.training and (rate > 0 or isinstance(layer, nn.RReLU)):
        return "chance, as dropout does in training mode"
    return None


def _kink(node: Node) -> str | None:
    name = node.name().partition("Backward")[0]
    if name == "Softplus" and Softplus(threshold=getattr(node, "_saved_threshold", 0)).smooth:
        return None
    return name if name in _KINKS else None


def _require_same(first: Tensor, second: Tensor) -> None:
    slack = 100 * torch.finfo(first.dtype).eps * first.abs().max()
    if ((first - second).abs() > slack).any():
        raise ValueError(
            "The field gave two velocities for one point, so it depends on chance or on the rest "
            "of the batch; remove its dropout, noise or batch statistics."
        )
