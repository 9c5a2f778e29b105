"""Vector fields, and the routes by which a flow gets their velocity, divergence and jets."""

from typing import Any

from torch import nn

from cnf._torch_compat import has_hooks
from cnf.fields.base import Block
from cnf.fields.mlp_closed_form import sequential_block


def own_block(field: Any, event: tuple[int, ...], *, divergence: bool) -> Block | None:
    """Bind a field to a route of its own, or return `None` if it must go the general way.

    A module offers a route by a method `_bind_route(event, *, divergence)`, which may also return
    `None`. A route stands in for `forward`, so a subclass does not inherit it, and a hook or a
    patched layer rules it out. `divergence` says that the exact one will be needed.
    """
    kind = type(field)
    bind = sequential_block if kind is nn.Sequential else vars(kind).get("_bind_route")
    if bind is None or any("forward" in vars(part) or has_hooks(part) for part in field.modules()):
        return None
    return bind(field, event, divergence=divergence)
