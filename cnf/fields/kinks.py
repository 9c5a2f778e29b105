"""Finding the operations with a kink in a field's graph."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from cnf._torch_compat import KINKS, kink_name, softplus_threshold
from cnf.calculus.diagnostics import DerivativeError
from cnf.calculus.elementwise import Softplus
from cnf.calculus.tape import graph_nodes


def kinks_between(velocity: Tensor, z: Tensor, module: nn.Module | None) -> list[str]:
    """Name the kinks on the way from a watched z to the velocity, by their layers if possible."""
    found = {name for node in graph_nodes([velocity], z) if (name := _kink(node))}
    kinks = []
    for kink in sorted(found):
        layers = [] if module is None else module.named_modules(prefix="field")
        types = KINKS.get(kink, ())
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
    threshold = softplus_threshold(node)
    return None if threshold and Softplus(threshold=threshold).smooth else kink_name(node)
