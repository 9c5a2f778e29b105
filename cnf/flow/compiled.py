"""Systems through `torch.compile`.

Two kernels are compiled for a system: its value, and its vector-Jacobian product, which computes
the value again. So an evaluation saves only its inputs, and a backward pass that is itself
differentiated can run the eager code instead. Kernels have a fixed batch size, since symbolic
ones take ten times longer to compile; other batches are tiled and padded to it.
"""

import math
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cnf._torch_compat import (
    autocast_disabled,
    compile_error,
    has_memory,
    is_forward_mode,
    is_intercepted,
    is_transformed,
)
from cnf.calculus.tape import Tape
from cnf.fields.route import Tensors
from cnf.flow.systems import PER_SAMPLE, State, System
from cnf.flow.tiling import Tiled
from solvers.trusted import TrustedFunction

Wanted = tuple[int, ...] | None
"""The inputs whose gradients a kernel gives, or `None` for the kernel of the value."""

# On a CPU, a tile's widest tensors take about this much, so that they stay in the cache.
_TILE_BYTES = 2**22
# A batch that needs more tiles than this of the kernel at hand gets a larger one.
_GROWTH = 4

_kernels: dict[Hashable, tuple[int, Callable]] = {}
_failed_devices: set[str] = set()


class CompiledSystem:
    """Stands in for a system during one solve, over which the shapes stay the same."""

    def __init__(self, system: System, width: int, parts: int, names: tuple[str, ...]) -> None:
        self.flat = _Flat(system, width, parts, names)
        self._plans: dict[Wanted, Callable[[State], State]] = {}

    def __call__(self, t: Tensor, state: State, tensors: Tensors) -> State:
        inputs = (t, *state, *tensors.values())
        watched = is_transformed() or is_forward_mode() or is_intercepted()
        if watched or not (len(state[0]) and has_memory(state[0])):
            return self.flat(*inputs)
        return _Evaluation.apply(self, *inputs) if torch.is_grad_enabled() else self.value(inputs)

    def value(self, inputs: State) -> State:
        return self._launch(None, inputs, ()) or self.flat(*inputs)

    def gradients(self, wanted: tuple[int, ...], inputs: State, cotangents: State) -> State:
        compilable = not torch.is_grad_enabled() and all(map(has_memory, cotangents))
        if compilable and (found := self._launch(wanted, inputs, cotangents)):
            return found
        with autocast_disabled(), Tape() as tape:
            watched = [tape.watch(x) if i in wanted else x for i, x in enumerate(inputs)]
            varied = [watched[i] for i in wanted]
            return tuple(tape.gradient(self.flat(*watched), varied, cotangents, last=True))

    def _launch(self, wanted: Wanted, inputs: State, cotangents: State) -> State | None:
        """Run a kernel, or return `None` if this device has no working compiler."""
        device = inputs[1].device.type
        if device in _failed_devices:
            return None
        if wanted not in self._plans:
            self._plans[wanted] = _plan(self.flat, wanted, inputs)
        try:
            with autocast_disabled():
                return self._plans[wanted](inputs + cotangents)
        except compile_error() as error:
            _failed_devices.add(device)
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"torch.compile failed ({reason}), so flows run eagerly; "
                "install a C++ compiler, or pass compile=False.",
                stacklevel=2,
            )
            return None


class _Evaluation(TrustedFunction):
    @staticmethod
    def forward(ctx: Any, system: CompiledSystem, *inputs: Tensor) -> State:
        ctx.system = system
        ctx.save_for_backward(*inputs)
        return system.value(inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        system, needed = ctx.system, ctx.needs_input_grad[1:]
        # Always including the state lets the first step share the others' kernel.
        wanted = tuple(i for i, need in enumerate(needed) if need or 1 <= i <= system.flat.parts)
        gradients = system.gradients(wanted, ctx.saved_tensors, cotangents)
        found = dict(zip(wanted, gradients, strict=True))
        return None, *(found[i] if need else None for i, need in enumerate(needed))


@dataclass(frozen=True)
class _Flat:
    """A system as a function of tensors alone: t, the state's parts, then the named tensors."""

    system: System
    width: int
    parts: int
    names: tuple[str, ...]

    def __call__(self, t: Tensor, *rest: Tensor) -> State:
        tensors = dict(zip(self.names, rest[self.parts :], strict=True))
        return self.system(t, rest[: self.parts], tensors)

    def batch_axes(self, inputs: Sequence[Tensor]) -> list[int | None]:
        batched = [inputs[0].ndim > 0, *[True] * self.parts, *(n in PER_SAMPLE for n in self.names)]
        return [int(x.ndim == 3) if has else None for x, has in zip(inputs, batched, strict=True)]

    def tile_size(self, inputs: Sequence[Tensor]) -> int:
        z = inputs[1]
        if z.device.type != "cpu":
            return len(z)
        rows = 1 + sum(len(x) for x in inputs[2 : 1 + self.parts // 2] if x.ndim == 3)
        most = max(_TILE_BYTES // (rows * self.width * z.element_size()), 1)
        return math.ceil(len(z) / math.ceil(len(z) / most))


def _plan(flat: _Flat, wanted: Wanted, inputs: State) -> Callable[[State], State]:
    """Return a function of the inputs, then any cotangents, that runs a kernel over their tiles."""
    z, axes = inputs[1], flat.batch_axes(inputs)
    shapes = tuple(
        tuple(x.shape) if axis is None else (*x.shape[:axis], *x.shape[axis + 1 :])
        for x, axis in zip(inputs, axes, strict=True)
    )
    key, size = (flat, wanted, shapes, z.dtype, z.device), flat.tile_size(inputs)
    if key not in _kernels or size > _GROWTH * _kernels[key][0]:
        _kernels[key] = size, _compile(flat, wanted, len(inputs))
    size, kernel = _kernels[key]
    of_state = axes[1 : flat.parts + 1]
    if wanted is None:
        return Tiled(kernel, size, len(z), axes, of_state)
    return Tiled(kernel, size, len(z), axes + of_state, [axes[i] for i in wanted], flat.parts)


def _compile(flat: _Flat, wanted: Wanted, count: int) -> Callable:
    def kernel(tensors: list[Tensor]) -> State:
        inputs, cotangents = tensors[:count], tuple(tensors[count:])
        if wanted is None:
            return flat(*inputs)

        def of_wanted(*varied: Tensor) -> State:
            chosen = dict(zip(wanted, varied, strict=True))
            return flat(*[chosen.get(i, x) for i, x in enumerate(inputs)])

        return torch.func.vjp(of_wanted, *[inputs[i] for i in wanted])[1](cotangents)

    # Torch limits how many variants one code object may have, so each kernel gets its own.
    own = types.FunctionType(kernel.__code__.replace(), globals(), closure=kernel.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)
