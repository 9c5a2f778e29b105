"""Finding the tensors that need gradients among those that a function reaches.

A solve that records no graph would drop their gradients without a word, so it watches the graph of
every evaluation instead. An evaluation that reaches none builds no graph and costs nothing more.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from solvers.errors import AdjointError
from solvers.state import State, detached

Edge = tuple[Any, int]


class Watched:
    """A field that returns detached values, and raises if it reaches an undeclared tensor.

    `reached` collects the positions in `declared` of the tensors that it did reach.
    """

    def __init__(
        self, field: Callable[[Tensor, State], State], declared: Sequence[Tensor], refusal: str
    ) -> None:
        self._field, self._refusal = field, refusal
        self._declared = {edge_of(tensor): index for index, tensor in enumerate(declared)}
        self.reached: set[int] = set()

    def __call__(self, t: Tensor, y: State) -> State:
        values, suspects = self._evaluate(t, y)
        if any(suspect() is not None for suspect in suspects):
            self._confirm(t, y)
        return values

    def _graph(self, t: Tensor, y: State) -> State:
        with torch.enable_grad():
            return self._field(t.detach(), detached(y))

    def _evaluate(self, t: Tensor, y: State) -> tuple[State, list[Callable[[], object]]]:
        """The values, and references to what may have come from outside.

        A leaf that the function made for its own differentiation dies with the graph.
        """
        first = torch.autograd._get_sequence_nr()
        values = self._graph(t, y)
        made_here = range(first, torch.autograd._get_sequence_nr())
        suspects: list[Callable[[], object]] = []
        for node in self._undeclared_nodes(values):
            if _is_leaf(node):
                suspects.append(weakref.ref(node.variable))
            elif node._sequence_nr() not in made_here:
                suspects.append(lambda: True)
        return detached(values), suspects

    def _confirm(self, t: Tensor, y: State) -> None:
        """Whatever two evaluations have in common was there before either."""
        once = set(self._undeclared_nodes(self._graph(t, y)))
        for node in self._undeclared_nodes(self._graph(t, y)):
            if node in once:
                found = (
                    f"a tensor of shape {tuple(node.variable.shape)}"
                    if _is_leaf(node)
                    else f"a tensor computed by {node.name()}"
                )
                raise AdjointError(self._refusal.format(found))

    def _undeclared_nodes(self, outputs: State) -> Iterator[Any]:
        edges = [edge_of(output) for output in outputs if output.requires_grad]
        seen = {None}
        while edges:
            edge = edges.pop()
            if edge in self._declared:
                self.reached.add(self._declared[edge])
            elif edge[0] not in seen:
                seen.add(edge[0])
                yield edge[0]
                edges += edge[0].next_functions


def edge_of(tensor: Tensor) -> Edge:
    """The node that receives the tensor's gradient, and which of its inputs does."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _is_leaf(node: Any) -> bool:
    return node.name() == "torch::autograd::AccumulateGrad"
