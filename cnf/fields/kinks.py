"""Finding the operations with a kink in a field's graph."""

import math
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from cnf.calculus.elementwise import Softplus
from cnf.calculus.errors import DerivativeError
from cnf.calculus.gradients import graph_nodes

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
    **dict.fromkeys(("Aminmax", "Cummin", "Kthvalue", "Nanmedian", "Frac", "Copysign"), ()),
    **dict.fromkeys(("HuberLoss", "SmoothL1Loss", "Renorm"), ()),
}
_NORMS = ("LinalgVectorNorm", "Norm", "Dist", "Pdist", "Cdist")


def kinks_between(velocity: Tensor, z: Tensor, module: nn.Module | None) -> list[str]:
    """Name the kinks on the way from a watched z to the velocity, by their layers if possible."""
    found = {name for node in graph_nodes([velocity], z) if (name := _kink(node))}
    kinks = []
    for kink in sorted(found):
        layers = [] if module is None else module.named_modules(prefix="field")
        types = _KINKS.get(kink, ())
        named = [f"{n} ({type(m).__name__})" for n, m in layers if isinstance(m, types)]
        kinks += named or [re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kink).lower()]
    return kinks


def refuse_kinks(kinks: Iterable[str]) -> None:
    if names := ", ".join(kinks):
        raise DerivativeError(
            f"The field has a kink in {names}, so the derivatives of log p would come out "
            "wrong; use a smooth activation such as SiLU or tanh."
        )


def _kink(node: Any) -> str | None:
    name = node.name().partition("Backward")[0]
    if name in _NORMS:
        return _norm_kink(node)
    if name == "Softplus" and Softplus(threshold=getattr(node, "_saved_threshold", 0)).smooth:
        return None
    return name if name in _KINKS else None


def _norm_kink(node: Any) -> str | None:
    """Even norms bend only at the origin, which paths miss unless there is just one component."""
    order = getattr(node, "_saved_ord", getattr(node, "_saved_p", None))
    if order is not None and (order <= 0 or order % 2 != 0):
        return f"a {order:g}-norm"
    source, index = node.next_functions[0]
    if "Norm" not in node.name() or source is None:
        return None
    before, after = source._input_metadata[index].shape, node._input_metadata[0].shape
    return "the norm of one number" if math.prod(before) == math.prod(after) > 0 else None
