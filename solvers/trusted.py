"""Cuts of the autograd graph that are declared to lose no derivative.

Whoever inspects a function for a careless `detach` or a doubtful `autograd.Function`, as
`cnf.calculus` does, can tell these from a user's and need not test them numerically.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_unary


def detach(x: Tensor) -> Tensor:
    """`x.detach()`, for values that only steer a computation, such as its error estimates.

    A `TorchFunctionMode` sees this function in place of `Tensor.detach`.
    """
    if has_torch_function_unary(x):
        return handle_torch_function(detach, (x,), x)
    return x.detach()


class TrustedFunction(torch.autograd.Function):
    """A function whose derivatives of every order are right or raise.

    A `TorchFunctionMode` sees it as one operation, and none of the work in its forward pass.
    """

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if has_torch_function(args):
            return handle_torch_function(cls.apply, args, *args)
        return super().apply(*args)
