"""Watching one evaluation of a function for what its autograd graph does not show."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cnf.calculus.memory import tensors_among

# Results that owe nothing to their argument's values, or that differ only at isolated points.
_UNRELATED = {
    *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"),
    *("new_empty", "isfinite", "isnan", "isinf", "eq", "ne", "__eq__", "__ne__"),
}
# The arguments whose values are read, where others lend only a shape or a dtype.
_READ = {
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as", "to"), slice(1)),
    "new_tensor": slice(1, None),
}
_RELAYS = ("__torch_function__", "handle_torch_function")


class Cuts(TorchFunctionMode):
    """A scope that notes whether any values leave the autograd graph, which may be harmless."""

    found = False

    def __torch_function__(
        self, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.found or getattr(result, "requires_grad", False):
            return result
        inputs, outputs = _flow_of_values(op, args, kwargs, result)
        if any(x.requires_grad for x in inputs) and (
            isinstance(result, np.ndarray | float)
            or op is Tensor.tolist
            or any(_is_continuous(y) and not y.requires_grad for y in outputs)
        ):
            self.found = not is_ours(_calling_module())  # A solve detaches to choose its steps.
        return result


class Switches(TorchFunctionMode):
    """A scope that notes whether a comparison of values computed from `x` enters the arithmetic.

    Any other discrete choice, such as an `argmax`, counts too.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.found = False
        self._varying = {id(x): x}  # Holding the tensors keeps their ids from being used again.

    def __torch_function__(
        self, op: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = _flow_of_values(op, args, kwargs, result)
        if varying := [x for x in inputs if id(x) in self._varying]:
            discrete = not all(map(_is_continuous, varying))
            self.found |= discrete and any(map(_is_continuous, outputs))
            self._varying.update((id(y), y) for y in outputs)
        return result


def _flow_of_values(
    op: Callable, args: tuple, kwargs: dict | None, result: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors whose values an operation read, and those that it wrote."""
    name = getattr(op, "__name__", "")
    if name in _UNRELATED:
        return [], []
    read = [*args, *(kwargs or {}).values()][_READ.get(name, slice(None))]
    return tensors_among(read), tensors_among([args[0] if name == "__setitem__" else result])


def _is_continuous(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def is_ours(module: str) -> bool:
    return module.startswith(("cnf.", "solvers."))


def _calling_module() -> str:
    """Name the module whose code asked for the operation that is being intercepted."""
    frame = inspect.currentframe()
    while frame is not None and (
        frame.f_globals is globals() or frame.f_code.co_name.endswith(_RELAYS)
    ):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals.get("__name__", "")
