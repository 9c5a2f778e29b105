"""Reverse-mode derivatives inside a computation, whatever grad mode its caller is in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from solvers.host import is_transformed


class Tape:
    """A scope that records gradients. Its results keep their graph only if the caller records."""

    def __enter__(self) -> "Tape":
        self.recording = torch.is_grad_enabled()
        self._scope = ExitStack()
        self._scope.enter_context(outside_inference_mode())
        self._scope.enter_context(torch.enable_grad())
        self._leaves: list[Tensor] = []
        return self

    def __exit__(self, *exception: Any) -> None:
        self._scope.close()
        for leaf in self._leaves:
            leaf.requires_grad_(False)  # Ours alone: a later backward pass owes them nothing.

    def watch(self, x: Tensor) -> Tensor:
        """Return a new variable equal to x, so that derivatives in it are partial ones."""
        if self.recording and x.requires_grad:
            return x.clone()
        self._leaves.append(ordinary(x).detach().requires_grad_())
        return self._leaves[-1].clone()

    def gradient(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        *,
        last: bool = False,
    ) -> list[Tensor]:
        """Return the cotangents pulled back to each input, zero where nothing depends on it.

        `last` says that the result is not differentiated again within this scope.
        """
        pairs = [(y, u) for y, u in zip(outputs, cotangents, strict=True) if y.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if pairs:
            found = torch.autograd.grad(
                [y for y, _ in pairs],
                inputs,
                [ordinary(u) for _, u in pairs],
                retain_graph=True,
                create_graph=self.recording or not last,
                allow_unused=True,
            )
        return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]

    def result(self, y: Tensor) -> Tensor:
        return y if self.recording else y.detach()


def value_and_pullback(
    fn: Callable[[Tensor], Sequence[Tensor]], x: Tensor, cotangents: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Tensor]:
    """Return the outputs of `fn(x)`, and the cotangents pulled back through it."""
    # torch.func composes with the compiler and itself, but not with checkpointing.
    if torch.compiler.is_compiling() or is_transformed():
        outputs, pullback = torch.func.vjp(lambda point: tuple(fn(point)), x)[:2]
        return outputs, pullback(tuple(cotangents))[0]
    with Tape() as tape:
        x = tape.watch(x)
        outputs = fn(x)
        (gradient,) = tape.gradient(outputs, [x], cotangents, last=True)
    return [tape.result(y) for y in outputs], gradient


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Trade inference mode for `no_grad`, which can be lifted locally."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def ordinary(x: Tensor) -> Tensor:
    """Return x, or a copy that autograd may save if x was made in inference mode."""
    return x.clone() if x.is_inference() else x


def graph_nodes(outputs: Sequence[Tensor], source: Tensor) -> list[Node]:
    """Return the operations through which the outputs depend on a watched tensor."""
    users: dict[Node, list[Node]] = {}
    pending = [y.grad_fn for y in outputs if y.grad_fn is not None]
    while pending:
        node = pending.pop()
        for earlier, _ in () if node is source.grad_fn else node.next_functions:
            if earlier is not None:
                if earlier not in users:
                    pending.append(earlier)
                users.setdefault(earlier, []).append(node)
    reached: dict[Node, None] = {}
    pending = [] if source.grad_fn is None else list(users.get(source.grad_fn, ()))
    while pending:
        node = pending.pop()
        if node not in reached:
            reached[node] = None
            pending += users.get(node, ())
    return list(reached)
