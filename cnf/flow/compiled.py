"""Systems through `torch.compile`.

Two kernels are compiled for a system: its value, and its vector-Jacobian product, which computes
the value again. So an evaluation saves only its inputs, and a backward pass that is itself
differentiated can run the eager code instead.
"""

import hashlib
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cnf.calculus.gradients import Tape
from cnf.fields.route import Tensors
from cnf.flow.systems import State, System
from solvers.host import can_read, is_capturing, is_forward_mode, is_transformed

_kernels: dict[Hashable, Callable] = {}
_first_batch: dict[Hashable, int] = {}
_failed_devices: set[str] = set()


def run_compiled(system: System, t: Tensor, state: State, tensors: Tensors) -> State:
    """Return `system(t, state, tensors)`, from compiled code where that can run."""
    z = state[0]
    usable = _is_real(z) and not (is_transformed() or is_forward_mode())
    if not usable or not len(z) or z.device.type in _failed_devices:
        return system(t, state, tensors)
    flat = _Flat(system, len(state), tuple(tensors))
    return _Evaluation.apply(flat, t, *state, *tensors.values())


@dataclass(frozen=True)
class _Flat:
    """A system as a function of tensors alone."""

    system: System
    parts: int
    names: tuple[str, ...]

    def __call__(self, t: Tensor, *rest: Tensor) -> State:
        tensors = dict(zip(self.names, rest[self.parts :], strict=True))
        return self.system(t, rest[: self.parts], tensors)

    def batch_axes(self, inputs: Sequence[Tensor]) -> list[int | None]:
        """Return each input's batch axis, if it has one."""
        named = [name == "context" or name.startswith("(") for name in self.names]
        batched = [inputs[0].ndim > 0, *[True] * self.parts, *named]
        return [_batch_axis(x) if has else None for x, has in zip(inputs, batched, strict=True)]


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: _Flat, *inputs: Tensor) -> State:
        ctx.flat = flat
        ctx.save_for_backward(*inputs)
        return _launch(_value, flat, (), inputs, ())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        # Always including the state lets the first step share the others' kernel.
        wanted = tuple(i for i, need in enumerate(needed) if need or 1 <= i <= ctx.flat.parts)
        if torch.is_grad_enabled() or not all(map(_is_real, cotangents)):
            gradients = _eager_pullback(ctx.flat, wanted, inputs, cotangents)
        else:
            gradients = _launch(_pullback, ctx.flat, wanted, inputs, cotangents)
        found = dict(zip(wanted, gradients, strict=True))
        return None, *(found[i] if need else None for i, need in enumerate(needed))


def _value(flat: _Flat, wanted: tuple[int, ...], inputs: State, cotangents: State) -> State:
    return flat(*inputs)


def _pullback(flat: _Flat, wanted: tuple[int, ...], inputs: State, cotangents: State) -> State:
    def of_wanted(*varied: Tensor) -> State:
        chosen = dict(zip(wanted, varied, strict=True))
        return flat(*[chosen.get(i, x) for i, x in enumerate(inputs)])

    return torch.func.vjp(of_wanted, *[inputs[i] for i in wanted])[1](cotangents)


def _eager_pullback(
    flat: _Flat, wanted: tuple[int, ...], inputs: State, cotangents: State
) -> State:
    with Tape() as tape:
        watched = [tape.watch(x) if i in wanted else x for i, x in enumerate(inputs)]
        varied = [watched[i] for i in wanted]
        return tuple(tape.gradient(flat(*watched), varied, cotangents, last=True))


def _launch(
    job: Callable, flat: _Flat, wanted: tuple[int, ...], inputs: State, cotangents: State
) -> State:
    """Run a job in its kernel for this batch size: the first size seen has one to itself."""
    z = inputs[1]
    inputs, cotangents = (tuple(x.detach().contiguous() for x in xs) for xs in (inputs, cotangents))
    axes = flat.batch_axes(inputs)
    shapes = tuple(
        tuple(x.shape) if axis is None else (*x.shape[:axis], None, *x.shape[axis + 1 :])
        for x, axis in zip(inputs, axes, strict=True)
    )
    family = (job, flat, wanted, shapes, z.dtype, z.device)
    any_batch = _first_batch.setdefault(family, len(z)) != len(z)
    if any_batch:
        for x, axis in zip(inputs + cotangents, axes + axes[1 : flat.parts + 1], strict=True):
            if axis is not None:
                torch._dynamo.maybe_mark_dynamic(x, axis)
    if (family, any_batch) not in _kernels:
        _kernels[family, any_batch] = _compile(job, flat, wanted, repr((shapes, any_batch)))
    if z.device.type not in _failed_devices:
        try:
            with torch.autocast(z.device.type, enabled=False):
                return _kernels[family, any_batch](inputs, cotangents)
        except torch._dynamo.exc.TorchDynamoException as error:
            _failed_devices.add(z.device.type)
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"torch.compile failed ({reason}), so flows run eagerly; "
                "install a C++ compiler, or pass compile=False.",
                stacklevel=2,
            )
    return (_value if job is _value else _eager_pullback)(flat, wanted, inputs, cotangents)


def _compile(job: Callable, flat: _Flat, wanted: tuple[int, ...], label: str) -> Callable:
    def kernel(inputs: State, cotangents: State) -> State:
        return job(flat, wanted, inputs, cotangents)

    # Torch limits the variants of one code object, and widens shapes that vary under one name.
    name = job.__name__ + hashlib.sha256(label.encode()).hexdigest()[:12]
    code = kernel.__code__.replace(co_name=name)
    own = types.FunctionType(code, kernel.__globals__, name, None, kernel.__closure__)
    return torch.compile(own, fullgraph=True)


def _batch_axis(x: Tensor) -> int:
    return 1 if x.ndim == 3 else 0


def _is_real(x: Tensor) -> bool:
    """Say whether x has memory for a kernel to work on, unlike a fake or vmapped tensor."""
    return can_read(x) or is_capturing(x.device)
