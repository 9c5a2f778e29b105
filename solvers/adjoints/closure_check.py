"""A check that `f` closes over no undeclared tensor that needs a gradient.

A solve that records no graph would silently drop the gradient of a tensor that `f` closes over, so
it inspects the graph of every evaluation. An evaluation that reaches no such tensor builds no
graph, and costs nothing more.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from solvers._torch_compat import (
    leaf_of,
    next_sequence_number,
    on_this_thread,
    sequence_number,
)
from solvers.errors import AdjointError
from solvers.state import State, detached
from solvers.trusted import detach

Edge = tuple[Any, int]


class ClosureCheck:
    """A field that returns detached values, and raises if it reaches an undeclared tensor.

    `reached` collects the positions in `declared` of the tensors that it did reach.
    """

    def __init__(
        self, field: Callable[[Tensor, State], State], declared: Sequence[Tensor], refusal: str
    ) -> None:
        self._field, self._refusal = field, refusal
        self._declared = {_edge_of(tensor): index for index, tensor in enumerate(declared)}
        self.reached: set[int] = set()

    def __call__(self, t: Tensor, y: State) -> State:
        values, suspects = self._evaluate(t, y)
        if any(suspect() is not None for suspect in suspects):
            self._confirm(t, y)
        return values

    def _graph(self, t: Tensor, y: State) -> State:
        with torch.enable_grad(), on_this_thread():
            return self._field(detach(t), detached(y))

    def _evaluate(self, t: Tensor, y: State) -> tuple[State, list[Callable[[], object]]]:
        """The detached values, and weak references to the tensors that may be undeclared.

        A leaf that the function made for its own differentiation dies with the graph.
        """
        first = next_sequence_number()
        values = self._graph(t, y)
        made_here = range(first, next_sequence_number())
        suspects: list[Callable[[], object]] = []
        for node in self._undeclared_nodes(values):
            if (leaf := leaf_of(node)) is not None:
                suspects.append(weakref.ref(leaf))
            elif sequence_number(node) not in made_here:
                suspects.append(lambda: True)
        return detached(values), suspects

    def _confirm(self, t: Tensor, y: State) -> None:
        """Raise if two evaluations share an undeclared node, which then existed before both."""
        once = set(self._undeclared_nodes(self._graph(t, y)))
        for node in self._undeclared_nodes(self._graph(t, y)):
            if node in once:
                found = (
                    f"a tensor of shape {tuple(leaf.shape)}"
                    if (leaf := leaf_of(node)) is not None
                    else f"a tensor computed by {node.name()}"
                )
                raise AdjointError(self._refusal.format(found))

    def _undeclared_nodes(self, outputs: State) -> Iterator[Any]:
        edges = [_edge_of(output) for output in outputs if output.requires_grad]
        seen = {None}
        while edges:
            edge = edges.pop()
            if edge in self._declared:
                self.reached.add(self._declared[edge])
            elif edge[0] not in seen:
                seen.add(edge[0])
                yield edge[0]
                edges += edge[0].next_functions


def _edge_of(tensor: Tensor) -> Edge:
    """The node that receives the tensor's gradient, and which of its inputs does."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr
