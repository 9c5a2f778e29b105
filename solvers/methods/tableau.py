"""Butcher tableaus of Runge-Kutta methods, and the order conditions that they are held to."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from solvers.checks import whole_number

Row = tuple[float, ...]
Tree = tuple["Tree", ...]

_ROUNDING = 1e-10
_HIGHEST_CHECKED = 8
# Past the span's end, f is extrapolated from four times as far before it.
_LAST_NODE = 1.25


@dataclass(frozen=True, repr=False)
class Tableau:
    """A Runge-Kutta method, which `Solver` takes in place of a method's name.

    The first stage is the derivative at the step's start, and has no node or row here.
    `Tableau.from_butcher` takes the square matrix that books print.

    Args:
        order: The method's order. Its conditions are checked, up to order 8.
        nodes: The time of each later stage, as a fraction of the step.
        couplings: For each later stage, its weights on the stages before it.
        weights: The weights of all the stages in the step.
        error: The weights less those of an embedded method, with which steps can adapt. One more
            may follow, for the derivative at the step's end.
        dense: The interpolant: at the fraction x of a step, stage i + 2 has the weight sum over p
            of `dense[p][i]` x^(p + 2), and the first has what is left of x. Without it, each saved
            state costs a step.
        diagonal: Each later stage's weight on itself. Unless it is zero, the method is implicit.

    Examples:
        >>> Tableau(order=2, nodes=[1], couplings=[[1]], weights=[0.5, 0.5], error=[-0.5, 0.5])
        <Tableau of order 2 with 2 stages>
    """

    order: int
    nodes: Row
    couplings: tuple[Row, ...]
    weights: Row
    error: Row = ()
    dense: tuple[Row, ...] = ()
    diagonal: float = 0.0

    def __post_init__(self) -> None:
        tidy: dict[str, Any] = {}
        for name in ("nodes", "weights", "error"):
            tidy[name] = _row(name, getattr(self, name))
        for name in ("couplings", "dense"):
            tidy[name] = tuple(_row(name, row) for row in getattr(self, name))
        if len(tidy["error"]) == len(tidy["weights"]):
            tidy["error"] += (0.0,)
        tidy["diagonal"] = _row("diagonal", [self.diagonal])[0]
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        self._check_shapes()
        self._check_sums()
        if (found := order_of(self.matrix, self.weights, self.order)) < self.order:
            raise ValueError(
                f"The tableau meets the conditions of order {found}, not {self.order}."
            )

    def __repr__(self) -> str:
        return f"<Tableau of order {self.order} with {len(self.weights)} stages>"

    @classmethod
    def from_butcher(cls, a: Any, b: Any, embedded: Any = None) -> "Tableau":
        """The method with the matrix `a` and the weights `b`. Its nodes and order follow from them.

        Args:
            a: A lower triangular matrix. Its diagonal is one number, but may begin with zero.
            b: The weights of the step.
            embedded: The weights of a second method, with which steps can adapt.

        Examples:
            >>> Tableau.from_butcher([[0, 0], [2 / 3, 0]], [1 / 4, 3 / 4])
            <Tableau of order 2 with 2 stages>
        """
        rows, weights = [_row("a", row) for row in a], _row("b", b)
        others = weights if embedded is None else _row("embedded", embedded)
        if not weights or {len(rows), len(others), *map(len, rows)} != {len(weights)}:
            raise ValueError("a must be square, with a row for each entry of b and of embedded.")
        if embedded is not None and others == weights:
            raise ValueError("embedded must differ from b: their difference estimates the error.")
        matrix, vectors = np.array(rows), np.array([weights, np.subtract(weights, others)])
        if matrix[0, 0]:  # Here every method begins with an explicit stage, if an unused one.
            matrix, vectors = np.pad(matrix, (1, 0)), np.pad(vectors, ((0, 0), (1, 0)))
        if np.triu(matrix, 1).any() or len(set(matrix.diagonal()[1:])) > 1:
            raise ValueError(
                "a must be lower triangular with one number on its diagonal: "
                "for a fully implicit method, use 'scipy:Radau'."
            )
        return cls(
            order=max(1, order_of(matrix, vectors[0], _HIGHEST_CHECKED)),
            nodes=tuple(matrix.sum(1)[1:]),
            couplings=tuple(tuple(row[:index]) for index, row in enumerate(matrix) if index),
            weights=tuple(vectors[0]),
            error=() if embedded is None else tuple(vectors[1]),
            diagonal=matrix[-1, -1],
        )

    @property
    def matrix(self) -> np.ndarray:
        """The square matrix of all the stages' weights on one another."""
        matrix = np.zeros((len(self.weights),) * 2)
        for index, row in enumerate(self.couplings, 1):
            matrix[index, : index + 1] = (*row, self.diagonal)
        return matrix

    @property
    def interpolates(self) -> bool:
        """Whether states within a step come from a polynomial, and not from a step of their own."""
        return bool(self.dense) or (self.order == 1 and not self.diagonal)

    @property
    def ends_on_last_stage(self) -> bool:
        """Whether the last stage is the derivative at the step's end ("stiffly accurate")."""
        return bool(self.couplings) and (*self.couplings[-1], self.diagonal) == self.weights

    def _check_shapes(self) -> None:
        whole_number("order", self.order)
        stages = len(self.weights)
        if [len(self.nodes), *map(len, self.couplings)] != [stages - 1, *range(1, stages)]:
            raise ValueError(
                f"With {stages} weights, a tableau needs {stages - 1} nodes and as many rows of "
                "couplings, of lengths 1, 2 and so on. For a square matrix, use from_butcher."
            )
        if self.error and (len(self.error) != stages + 1 or not any(self.error)):
            raise ValueError(f"error needs {stages} or {stages + 1} weights, not all of them zero.")
        if any(len(row) != stages - (not self.error) for row in self.dense):
            raise ValueError(f"Each row of dense needs {stages - (not self.error)} weights.")
        if not all(-_ROUNDING <= node <= _LAST_NODE for node in self.nodes):
            raise ValueError(f"A tableau's nodes must lie between 0 and {_LAST_NODE}.")

    def _check_sums(self) -> None:
        rows = zip(self.couplings, self.nodes, strict=True)
        sums = [(sum(row) + self.diagonal, node) for row, node in rows]
        sums += [(sum(self.weights), 1.0), (sum(self.error), 0.0)]
        # At x = 1 the interpolant must give the step itself.
        at_end = [sum(column) for column in zip(*self.dense, strict=True)]
        sums += zip(at_end, (*self.weights[1:], 0.0), strict=False)
        for found, expected in sums:
            if not math.isclose(found, expected, abs_tol=_ROUNDING):
                raise ValueError(
                    f"A row of the tableau sums to {found} instead of {expected}: "
                    "check its entries, and give them to double precision."
                )


def order_of(matrix: np.ndarray, weights: Any, most: int) -> int:
    """The order of a method, up to `most`: Butcher's conditions, one for each rooted tree."""

    @functools.cache
    def elementary(tree: Tree) -> tuple[np.ndarray, int, int]:
        """The tree's value at each stage, its number of vertices and its density."""
        values, vertices, density = np.ones(len(matrix)), 1, 1
        for below, size, product in map(elementary, tree):
            values, vertices, density = (
                values * (matrix @ below),
                vertices + size,
                density * product,
            )
        return values, vertices, density * vertices

    trees: set[Tree] = {()}
    for order in range(min(most, _HIGHEST_CHECKED)):
        for values, _, density in map(elementary, trees):
            if abs(np.dot(weights, values) - 1 / density) > _ROUNDING:
                return order
        trees = {grown for tree in trees for grown in _with_a_leaf(tree)}
    return most


def _with_a_leaf(tree: Tree) -> Iterator[Tree]:
    yield ((), *tree)
    for index, branch in enumerate(tree):
        for grown in _with_a_leaf(branch):
            yield tuple(sorted((*tree[:index], grown, *tree[index + 1 :])))


def _row(name: str, values: Sequence[Any]) -> Row:
    try:
        row = tuple(map(float, values))
    except (TypeError, ValueError):
        row = (math.nan,)
    if not all(map(math.isfinite, row)):
        raise ValueError(f"A tableau's {name} must hold finite numbers, not {values!r}.")
    return row
