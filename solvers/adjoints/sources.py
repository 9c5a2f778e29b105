"""The tensors inside `f` that get the continuous adjoint's gradients, and their pullback."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from solvers._torch_compat import pytree
from solvers.adjoints.closure_check import ClosureCheck
from solvers.callee import Callee
from solvers.problem import Field
from solvers.replay_state import ReplayState, modules_of
from solvers.state import State, as_real
from solvers.trusted import detach

_UNDECLARED = (
    "f uses {} that needs a gradient, which adjoint='backsolve' would miss: "
    "pass it in args or params, or use adjoint='checkpoint'."
)


class Sources:
    """The module parameters, `args` and `params` that need gradients, each once.

    The adjoint needs partial derivatives, since autograd goes on to pass each source's gradient
    to those it was computed from. So `f` is given stand-ins that have no history, and where it
    closes over a source itself, the gradient is stopped there.
    """

    def __init__(self, field: Field, params: Sequence[Tensor], device: torch.device) -> None:
        self._field = field
        f, args = field.callee.get()
        self._replay_state = ReplayState(modules_of(f, args), device)
        found = [*self._replay_state.tensors(), *pytree.tree_leaves(args), *params]
        needed = {id(x): x for x in found if isinstance(x, Tensor) and x.requires_grad}
        self.tensors = list(needed.values())
        self._closed_over: set[int] = set()

    @contextlib.contextmanager
    def checked(self) -> Iterator[ClosureCheck]:
        """The field without gradients, refusing any tensor that is not a source."""
        with self._replaced([detach(tensor) for tensor in self.tensors]) as field:
            checked = ClosureCheck(field, self.tensors, _UNDECLARED)
            yield checked
        self._closed_over |= checked.reached

    @contextlib.contextmanager
    def differentiable(self) -> Iterator["Pullback"]:
        """The field, with the means to find its partial derivatives."""
        stand_ins = [detach(tensor).requires_grad_() for tensor in self.tensors]
        originals = {index: self.tensors[index] for index in sorted(self._closed_over)}
        with self._replaced(stand_ins) as field, contextlib.ExitStack() as stack:
            for tensor in originals.values():
                stack.enter_context(_gradient_stopped_at(tensor))
            yield Pullback(field, stand_ins, originals)

    @contextlib.contextmanager
    def _replaced(self, stand_ins: list[Tensor]) -> Iterator[Field]:
        table = dict(zip(map(id, self.tensors), stand_ins, strict=True))

        def substitute(value: Any) -> Any:
            return table.get(id(value), value)

        # Containers that hold no source are passed on as they are, not rebuilt.
        f, args = self._field.callee.get()
        args = tuple(
            pytree.tree_map(substitute, arg)
            if any(id(x) in table for x in pytree.tree_leaves(arg))
            else arg
            for arg in args
        )
        with self._replay_state.restored(substitute):
            yield replace(self._field, callee=Callee(f, args))


class Pullback:
    """Vector-Jacobian products of the field, in the state and in the sources."""

    def __init__(self, field: Field, stand_ins: list[Tensor], originals: dict[int, Tensor]) -> None:
        self.field = field
        self.used: set[int] = set()
        self._stand_ins, self._originals = stand_ins, originals
        # The history of a source is the outer backward pass's to free.
        self._retain = any(tensor.grad_fn is not None for tensor in originals.values())

    def __call__(self, outputs: State, y: State, cotangents: State) -> tuple[State, Tensor]:
        """The gradient in `y`, and those in all the sources as one flat tensor."""
        inputs = [*y, *self._stand_ins, *self._originals.values()]
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if live:
            found = torch.autograd.grad(
                [outputs[index] for index in live],
                inputs,
                [cotangents[index] for index in live],
                allow_unused=True,
                retain_graph=self._retain,
            )
        in_state = tuple(
            torch.zeros_like(x) if g is None else g for x, g in zip(y, found, strict=False)
        )
        totals: dict[int, Tensor] = {}
        owners = [*range(len(self._stand_ins)), *self._originals]
        for owner, gradient in zip(owners, found[len(y) :], strict=True):
            if gradient is not None:
                flat = as_real(gradient.to_dense()).to(y[0]).reshape(-1)
                totals[owner] = totals[owner] + flat if owner in totals else flat
        self.used.update(totals)
        pieces = [
            totals[index] if index in totals else y[0].new_zeros(real_size(source))
            for index, source in enumerate(self._stand_ins)
        ]
        return in_state, torch.cat(pieces) if pieces else y[0].new_zeros(0)


def real_size(tensor: Tensor) -> int:
    """How many real numbers a tensor holds."""
    return tensor.numel() * (1 + tensor.is_complex())


def shaped_like(flat: Tensor, source: Tensor) -> Tensor:
    """A source's gradient, from its share of the flat one."""
    if source.is_complex():
        flat = torch.complex(flat[::2], flat[1::2])
    return flat.reshape(source.shape).to(source)


@contextlib.contextmanager
def _gradient_stopped_at(tensor: Tensor) -> Iterator[None]:
    """Let autograd report the tensor's gradient, but pass none of it to the tensor's history."""

    def stop(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(
            torch.zeros_like(g) if index == tensor.output_nr and g is not None else g
            for index, g in enumerate(gradients)
        )

    if tensor.grad_fn is None:
        yield
        return
    with tensor.grad_fn.register_prehook(stop):
        yield
