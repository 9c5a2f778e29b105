"""What Python may learn about a tensor in the present mode of execution."""

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad


def can_read(tensor: Tensor) -> bool:
    """Whether the tensor's values can be brought to the host for an optional check.

    Not for meta or fake tensors, inside `torch.func` transforms, or while a graph is being
    traced or captured.
    """
    return has_values(tensor) and not _functorch.is_functorch_wrapped_tensor(tensor)


def has_values(tensor: Tensor) -> bool:
    """Whether `item` works: as `can_read`, but `torch.func.grad` and `jvp` do not prevent it."""
    if torch.compiler.is_compiling() or is_capturing(tensor.device):
        return False
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)
    return not (tensor.is_meta or is_fake(tensor) or _functorch.is_legacy_batchedtensor(tensor))


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Whether a `torch.func` transform surrounds the caller."""
    return torch._C._are_functorch_transforms_active()


def is_forward_mode() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether something records each tensor operation, and would miss a kernel's work."""
    return torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def version(tensor: Tensor) -> int:
    """A count that rises when the tensor is changed in place, or zero where none is kept."""
    return 0 if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version
