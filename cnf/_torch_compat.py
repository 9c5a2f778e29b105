"""Every private name of torch that `cnf` uses.

Most would fail loudly if torch changed them. Those that are read off autograd's graph would not:
a renamed node would pass for a harmless one. `check_torch` tries these out at first use.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.distributions import ExpTransform, Transform, transforms
from torch.nn.modules import batchnorm, dropout
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm

from solvers._torch_compat import can_read as can_read
from solvers._torch_compat import has_memory as has_memory
from solvers._torch_compat import is_capturing as is_capturing
from solvers._torch_compat import is_forward_mode as is_forward_mode
from solvers._torch_compat import is_intercepted as is_intercepted
from solvers._torch_compat import is_transformed as is_transformed
from solvers._torch_compat import leaf_of as leaf_of
from solvers._torch_compat import pytree as pytree

# Modes of execution

autocast_disabled = torch._C._DisableAutocast
forward_grad_mode = forward_ad._set_fwd_grad_enabled
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled  # False within a custom Function


def compile_error() -> type[Exception]:
    """The class of `torch.compile`'s failures. Asking for it loads the compiler."""
    return torch._dynamo.exc.TorchDynamoException


def default_store() -> "torch.distributed.Store":
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


# Arithmetic on lists of tensors, in one call

foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_div = torch._foreach_div
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sqrt = torch._foreach_sqrt

# Modules

BatchNorm = batchnorm._BatchNorm
Dropout = dropout._DropoutNd

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs any hook: its own, or one that is set for all modules."""
    return any(
        getattr(module, hooks) or getattr(torch_module, "_global" + hooks) for hooks in _HOOKS
    )


def has_spectral_norm(module: nn.Module) -> bool:
    """Whether the module is that parametrisation, or carries the older hook."""
    parts = [module, *module._forward_pre_hooks.values()]
    return any(isinstance(part, parametrizations._SpectralNorm | SpectralNorm) for part in parts)


def uncompiled(fn: Callable) -> Callable:
    """The module that `torch.compile` has wrapped, or else `fn` itself."""
    return getattr(fn, "_orig_mod", fn)


def move_module(module: nn.Module, move: Callable[[Tensor], Tensor]) -> nn.Module:
    """Apply `move` to a module's tensors in place, as `Module.to` does."""
    return module._apply(move)


class MovableModule(nn.Module):
    """A module whose `to`, `double` and the like also reach tensors that are not registered."""

    def _move_unregistered(self, move: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move_unregistered(fn)
        return super()._apply(fn, recurse)


# Transforms of distributions

InverseTransform = transforms._InverseTransform
NO_TRANSFORM_CACHE = {"_cache_size": 0, "_inv": None}  # what `Transform.__init__` sets


def attributes_without_caches(value: Any) -> dict[str, Any]:
    """An object's attributes, less a transform's cached inverse and latest result."""
    attributes = dict(vars(value))
    if isinstance(value, Transform) and not isinstance(value, InverseTransform):
        attributes["_inv"] = None
    if "_cached_x_y" in attributes:
        attributes["_cached_x_y"] = None, None
    return attributes


# Autograd's graph

# Autograd's names for operations with a kink, each with the layers that call it.
KINKS: dict[str, tuple[type[nn.Module], ...]] = {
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
NORMS = ("LinalgVectorNorm", "Norm", "Dist", "Pdist", "Cdist")
FUSED_NORMALISATIONS = ("NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm", "CudnnBatchNorm")


def operation_name(node: Any) -> str:
    """Autograd's name for the operation that made a node, such as "Relu"."""
    return node.name().partition("Backward")[0]


def kink_name(node: Any) -> str | None:
    """A key of `KINKS` or the description of a norm, if the node's operation has a kink."""
    name = operation_name(node)
    if name not in NORMS:
        return name if name in KINKS else None
    order = getattr(node, "_saved_ord", getattr(node, "_saved_p", None))
    if order is not None and (order <= 0 or order % 2 != 0):
        return f"a {order:g}-norm"
    # Even norms bend only at the origin, which paths miss unless there is just one component.
    source, index = node.next_functions[0]
    if "Norm" not in name or source is None:
        return None
    before, after = source._input_metadata[index].shape, node._input_metadata[0].shape
    return "the norm of one number" if math.prod(before) == math.prod(after) > 0 else None


def softplus_threshold(node: Any) -> float | None:
    """The input beyond which a softplus is a straight line, or None for any other node."""
    return getattr(node, "_saved_threshold", None) if operation_name(node) == "Softplus" else None


def is_fused_normalisation(node: Any) -> bool:
    """Whether the node is a normalisation by its input's statistics, done in one kernel."""
    return node.name().startswith(FUSED_NORMALISATIONS) and getattr(node, "_saved_training", True)


def custom_function(node: Any) -> type[torch.autograd.Function] | None:
    """The `autograd.Function` that made the node, if any did."""
    return getattr(node, "_forward_cls", None)


def is_once_differentiable(backward: Callable) -> bool:
    """Whether `once_differentiable` is among the decorators of a backward pass."""
    code = getattr(backward, "__code__", None)
    if code is not None and code.co_qualname.startswith("once_differentiable."):
        return True
    return hasattr(backward, "__wrapped__") and is_once_differentiable(backward.__wrapped__)


def refuses_inference_tensor(error: RuntimeError) -> bool:
    """Whether this is autograd refusing to save a tensor that was made in inference mode."""
    return "Inference tensors cannot be saved" in str(error)


def lacks_graph(error: RuntimeError) -> bool:
    """Whether this is autograd refusing to differentiate what was not recorded."""
    return "does not require grad" in str(error)


@cache
def check_torch() -> None:
    """Raise a `RuntimeError` if this torch breaks an assumption that would fail silently."""
    # A new thread is free of the caller's modes, hooks and transforms.
    with ThreadPoolExecutor(1) as pool:
        assumptions = pool.submit(_try_assumptions).result()
    if broken := [assumption for assumption, holds in assumptions.items() if not holds]:
        raise RuntimeError(
            f"With torch {torch.__version__}, cnf-toolkit cannot recognise {' or '.join(broken)}, "
            "so derivatives could be wrong without an error; upgrade cnf-toolkit, or install an "
            "earlier torch."
        )


def _try_assumptions() -> dict[str, bool]:
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.saw_forward_grad = is_forward_grad_enabled()
            return x.clone()

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, cotangent: Tensor) -> Tensor:
            return cotangent

    x = torch.ones(2, device="cpu", requires_grad=True)
    custom = Probe.apply(x).grad_fn
    caching = ExpTransform(cache_size=1)
    caching(x)
    return {
        "ReLU as a kink": kink_name(x.relu().grad_fn) == "Relu",
        "a 1-norm as a kink": kink_name(torch.linalg.vector_norm(x, 1).grad_fn) == "a 1-norm",
        "a fused layer norm": is_fused_normalisation(torch.layer_norm(x, (2,)).grad_fn),
        "a custom autograd.Function": custom_function(custom) is Probe
        and not custom.saw_forward_grad,
        "once_differentiable": is_once_differentiable(Probe.backward),
        "a transform's cache": not any(
            leaf is x for leaf in pytree.tree_leaves(attributes_without_caches(caching))
        ),
    }
