"""The back end that runs each evaluation of a system through `torch.compile`.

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
from cnf.flow.backends.base import Backend, Declined, Request, Result, Workload, integrate
from cnf.flow.dynamics import Parts, System
from solvers.trusted import TrustedFunction

Wanted = tuple[int, ...] | None
"""The inputs whose gradients a kernel gives, or `None` for the kernel of the value."""

Axes = Sequence[int | None]
"""Each tensor's batch axis, or `None` for a tensor that all samples share."""

# On a CPU, a tile's widest tensors take about this much, so that they stay in the cache.
_TILE_BYTES = 2**22
# A batch gets a new kernel if it is this many times larger, or smaller, than those at hand.
_GROWTH = 4

_kernels: dict[Hashable, dict[int, Callable]] = {}
"""For each system and its shapes, the kernels by their batch sizes."""

_failed_devices: set[str] = set()


class TorchCompile(Backend):
    """The back end that compiles the right-hand side, and leaves the steps to the solver layer."""

    description = "the field by torch.compile"
    build_seconds = 60.0

    def check(self, workload: Workload) -> None:
        if not workload.block.compilable:
            raise Declined("the field's route cannot be traced")
        if workload.device.type in _failed_devices:
            raise Declined("compiling has failed on this device")

    def solve(self, request: Request) -> Result:
        return integrate(request, _CompiledSystem(request.system, request.block.width))


class _CompiledSystem:
    """A system's compiled stand-in for one solve, over which the shapes stay the same."""

    def __init__(self, system: System, width: int) -> None:
        self.system, self.width, self.parts = system, width, len(system.state.batch_axes)
        self._plans: dict[Wanted, _Tiled] = {}

    def __call__(self, *inputs: Tensor) -> Parts:
        z, watched = inputs[1], is_transformed() or is_forward_mode() or is_intercepted()
        if watched or not (len(z) and has_memory(z)):
            return self.system(*inputs)
        return _Evaluation.apply(self, *inputs) if torch.is_grad_enabled() else self.value(inputs)

    def value(self, inputs: Parts) -> Parts:
        return self._launch(None, inputs, ()) or self.system(*inputs)

    def gradients(self, wanted: tuple[int, ...], inputs: Parts, cotangents: Parts) -> Parts:
        compilable = not torch.is_grad_enabled() and all(map(has_memory, cotangents))
        if compilable and (found := self._launch(wanted, inputs, cotangents)):
            return found
        with autocast_disabled(), Tape() as tape:
            watched = [tape.watch(x) if i in wanted else x for i, x in enumerate(inputs)]
            varied = [watched[i] for i in wanted]
            return tuple(tape.gradient(self.system(*watched), varied, cotangents, last=True))

    def _launch(self, wanted: Wanted, inputs: Parts, cotangents: Parts) -> Parts | None:
        """Run a kernel, or return `None` if this device has no working compiler."""
        device = inputs[1].device.type
        if device in _failed_devices:
            return None
        if wanted not in self._plans:
            self._plans[wanted] = self._plan(wanted, inputs)
        try:
            with autocast_disabled():
                return self._plans[wanted](inputs + cotangents)
        except compile_error() as error:
            _failed_devices.add(device)
            reason = str(error).strip().partition("\n")[0]
            tools = "a C++ compiler" if device == "cpu" else "Triton and a C compiler"
            warnings.warn(
                f"torch.compile failed ({reason}), so flows on {device} run eagerly; it needs "
                f"{tools} there. Install what is missing, or pass compile=False.",
                stacklevel=2,
            )
            return None

    def _plan(self, wanted: Wanted, inputs: Parts) -> "_Tiled":
        """Return a function of the inputs, then any cotangents, that runs a kernel on them."""
        system, t, z = self.system, inputs[0], inputs[1]
        of_state = system.state.batch_axes
        axes = (0 if t.ndim else None, *of_state, *system.inputs.batch_axes)
        shapes = tuple(
            tuple(x.shape) if axis is None else (*x.shape[:axis], *x.shape[axis + 1 :])
            for x, axis in zip(inputs, axes, strict=True)
        )
        key = (system, self.width, wanted, shapes, z.dtype, z.device)
        kernels = _kernels.setdefault(key, {})
        small = self._small_tile(system.state.fill(inputs[1:]))
        ideal = math.ceil(len(z) / math.ceil(len(z) / small)) if z.is_cpu else len(z)
        # Padding to a small tile costs less than compiling.
        usable = [n for n in kernels if ideal / _GROWTH <= n <= max(ideal * _GROWTH, small)]
        size = min(usable, key=lambda n: (n < ideal, abs(n - ideal)), default=ideal)
        if size not in kernels:
            kernels[size] = _compile(system, wanted, len(inputs))
        kernel = kernels[size]
        if wanted is None:
            return _Tiled(kernel, size, len(z), axes, of_state)
        return _Tiled(kernel, size, len(z), axes + of_state, [axes[i] for i in wanted], self.parts)

    def _small_tile(self, state: Any) -> int:
        rows = 1 + sum(map(len, getattr(state, "z_rows", ())))
        return max(_TILE_BYTES // (rows * self.width * state.z.element_size()), 1)


class _Evaluation(TrustedFunction):
    """One compiled evaluation, which saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, system: _CompiledSystem, *inputs: Tensor) -> Parts:
        ctx.system = system
        ctx.save_for_backward(*inputs)
        return system.value(inputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        system, needed = ctx.system, ctx.needs_input_grad[1:]
        # Always including the state lets the first step share the others' kernel.
        wanted = tuple(i for i, need in enumerate(needed) if need or 1 <= i <= system.parts)
        gradients = system.gradients(wanted, ctx.saved_tensors, cotangents)
        found = dict(zip(wanted, gradients, strict=True))
        return None, *(found[i] if need else None for i, need in enumerate(needed))


@dataclass(frozen=True)
class _Tiled:
    """A kernel of one fixed batch size, run over the tiles of a batch of any size.

    Outputs are joined along the batch, or else summed. A short tile is padded with copies of its
    last sample, but the last `cotangents` inputs with zeros, so that those add nothing to a sum.
    """

    kernel: Callable[[list[Tensor]], Sequence[Tensor]]
    size: int
    batch: int
    input_axes: Axes
    output_axes: Axes
    cotangents: int = 0

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.batch == self.size:
            return tuple(self.kernel([_dense(x) for x in inputs]))
        results = [self.kernel(self._tile(inputs, i)) for i in range(0, self.batch, self.size)]
        return tuple(
            sum(pieces[1:], pieces[0])
            if axis is None
            else torch.cat(pieces, axis).narrow(axis, 0, self.batch)
            for pieces, axis in zip(zip(*results, strict=True), self.output_axes, strict=True)
        )

    def _tile(self, inputs: Sequence[Tensor], start: int) -> list[Tensor]:
        count, tile = min(self.size, self.batch - start), []
        for index, (x, axis) in enumerate(zip(inputs, self.input_axes, strict=True)):
            if axis is not None:
                x = x.narrow(axis, start, count)
                if count < self.size:
                    zeros = index >= len(inputs) - self.cotangents
                    filler = x.new_zeros(()) if zeros else x.narrow(axis, -1, 1)
                    shape = (*x.shape[:axis], self.size - count, *x.shape[axis + 1 :])
                    x = torch.cat([x, filler.expand(shape)], axis)
            tile.append(_dense(x))
        return tile


def _compile(system: System, wanted: Wanted, count: int) -> Callable:
    def kernel(tensors: list[Tensor]) -> Parts:
        inputs, cotangents = tensors[:count], tuple(tensors[count:])
        if wanted is None:
            return system(*inputs)

        def of_wanted(*varied: Tensor) -> Parts:
            chosen = dict(zip(wanted, varied, strict=True))
            return system(*[chosen.get(i, x) for i, x in enumerate(inputs)])

        return torch.func.vjp(of_wanted, *[inputs[i] for i in wanted])[1](cotangents)

    # Torch limits how many variants one code object may have, so each kernel gets its own.
    own = types.FunctionType(kernel.__code__.replace(), globals(), closure=kernel.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)


def _dense(x: Tensor) -> Tensor:
    """Return a plain tensor with the standard strides, also on axes of length 1.

    Anything else about a tensor would be a reason to compile anew.
    """
    x = x.detach().contiguous()
    return x.view(-1).view(x.shape) if 1 in x.shape else x
