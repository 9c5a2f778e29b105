"""Diagonally implicit Runge-Kutta methods, for stiff problems.

Each stage solves k = f(t, base + h g k), where g is the tableau's diagonal. Newton's method finds
k outside autograd, with one small Jacobian J for each sample. By the implicit function theorem,
dk is (I - h g J)^-1 times the change of the right-hand side at a fixed k. So one more evaluation
of f, with its graph, gives the gradient in everything that f uses.

Adaptive steps need more. A change of a parameter shifts the time of a fast transition, and steps
that stay where they are then err by the tolerance times that shift over the transition's length.
But where f does not depend on t, a step takes a change along the slope to the same change along
its last slope. So that part of a derivative is carried exactly, around the step.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvers.methods.runge_kutta import Step
from solvers.methods.tableau import Row, Tableau
from solvers.problem import Problem
from solvers.state import State, combine, detached, is_recorded
from solvers.times import Progress
from solvers.trusted import LimitedOrder, TrustedFunction, detach

# fmt: off
_LAST = (0.13659751177640291, 0.0, -0.05496908796538376, -0.04118626728321046,
         0.62993304899016403, 0.06962479448202728)
_BEFORE_LAST = (0.13855640231268224, 0.0, -0.04245337201752043, 0.02446657898003141,
                0.61943039072480676)
IMPLICIT_TABLEAUS = {
    # Kvaerno's L-stable 5(4) pair. Its last two stages are the two solutions.
    "kvaerno5": Tableau(
        order=5,
        nodes=(0.52, 1.230333209967908, 0.8957659843500759, 0.43639360985864756, 1.0, 1.0),
        couplings=(
            (0.26,),
            (0.13, 0.84033320996790809),
            (0.22371961478320505, 0.47675532319799699, -0.06470895363112615),
            (0.16648564323248321, 0.10450018841591720, 0.03631482272098715, -0.13090704451073998),
            _BEFORE_LAST,
            _LAST,
        ),
        weights=(*_LAST, 0.26),
        error=(*(a - b for a, b in zip(_LAST, (*_BEFORE_LAST, 0.26), strict=True)), 0.26),
        diagonal=0.26,
    ),
}
# fmt: on

_FRACTION_OF_TOLERANCE = 0.03
_CHORD_ITERATIONS, _PERSISTENT_ITERATIONS = 8, 50
_UNSOLVED_RATIO = 100.0
# In tolerances a step. With less motion, the slope's direction is mostly error.
_LEAST_MOTION = 30
_FIRST_ONLY = (
    "An implicit method gives first derivatives only: use 'tsit5' to differentiate a gradient."
)

Slope = Callable[[Tensor], Tensor]


class Roots(NamedTuple):
    """A step's stages after the first, and `Step.unsolved`. An unsolved sample has its first.

    `phase`, if there is one, takes a change of the state to its multiple of the first slope.
    """

    stages: list[State]
    unsolved: Tensor
    phase: Tensor | None


@dataclass(frozen=True)
class _Rows:
    """States as matrices, with a row for each system of equations: a sample, or else everything."""

    shapes: list[torch.Size]
    count: int

    @classmethod
    def of(cls, problem: Problem, y: State) -> "_Rows":
        return cls([part.shape for part in y], 1 if problem.coupled else len(y[0]))

    def join(self, state: State) -> Tensor:
        pieces = [part.reshape(self.count, -1) for part in state]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)

    def split(self, matrix: Tensor) -> State:
        if len(self.shapes) == 1:
            return (matrix.reshape(self.shapes[0]),)
        pieces = matrix.split([shape.numel() // self.count for shape in self.shapes], dim=1)
        return tuple(piece.reshape(s) for piece, s in zip(pieces, self.shapes, strict=True))


@torch.no_grad()
def find_roots(
    problem: Problem,
    tableau: Tableau,
    start: Progress,
    end: Progress,
    y: State,
    slope: State,
    *,
    retry: bool,
    phased: bool,
) -> Roots:
    """Solve for a step's stages. If there is no `retry` with a shorter step, it tries harder."""
    rows, size = _Rows.of(problem, y), problem.size(start, end)

    def at_node(node: float) -> Slope:
        evaluate = problem.at_node(start, end, node)
        return lambda z: rows.join(evaluate(rows.split(z)))

    y0, stages = rows.join(detached(y)), [(rows.join(detached(slope)),)]
    scale, value = rows.join(problem.tolerance.scale(y)), at_node(0.0)(y0)
    newton = _Newton(y0, scale, size * tableau.diagonal, retry)
    newton.linearise(at_node(0.0), y0, value)
    for node, couplings, guess in zip(
        tableau.nodes, tableau.couplings, _predictors(tableau), strict=True
    ):
        (base,), (k,) = combine((y0,), stages, couplings, size), combine(None, stages, guess, 1.0)
        k, solved = newton.iterate(at_node(node), base, k, newton.unsolved == 0)
        if not retry and (missing := ~solved & (newton.unsolved == 0)).any():
            (at_rest,) = combine(None, stages, couplings, -1 / tableau.diagonal)
            k = torch.where(missing, at_rest, k)
            k, found = newton.iterate(at_node(node), base, k, missing, relinearise=True)
            solved |= found
        stages.append((newton.accept(k, solved, stages[0][0]),))
    failed = newton.unsolved != 0
    later = [rows.split(torch.where(failed, stages[0][0], k)) for (k,) in stages[1:]]
    if not (phased and tableau.ends_on_last_stage and not tableau.dense):
        return Roots(later, newton.unsolved, None)
    # Time may enter f through a term that vanishes at one of the step's ends.
    (y1,) = combine((y0,), stages, tableau.weights, size)
    early, late = (at_node(node)(y1) for node in (0.4, 1.0))
    steady = torch.cat([at_node(1.0)(y0) == value, early == late], dim=1)
    direction = stages[0][0] / scale
    speed = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
    usable = steady.all(dim=1, keepdim=True) & (speed * abs(size) > _LEAST_MOTION) & ~failed
    return Roots(later, newton.unsolved, torch.where(usable, direction / speed / speed / scale, 0))


class _Newton:
    """Newton's method for k = slope(base + size * k), each row on its own."""

    def __init__(self, y: Tensor, scale: Tensor, size: float | Tensor, retry: bool) -> None:
        self._size = size if isinstance(size, Tensor) else y.new_full((), size)
        self._scale, self._retry, self._eps = scale, retry, torch.finfo(y.dtype).eps
        allowed = _FRACTION_OF_TOLERANCE * scale + 8 * self._eps * y.abs()
        self._weights = self._size / (allowed * math.sqrt(y.shape[1]))
        self._inverse = y.new_empty(0)
        self.unsolved = y.new_zeros(len(y), 1)

    def linearise(self, slope: Slope, z: Tensor, value: Tensor) -> None:
        """Invert I - size * J. Differences serve for J: any f has them, and it only steers."""
        # The second term keeps a difference above the rounding of a large slope.
        travel = (self._size * value / self._scale).abs().amax(1, keepdim=True)
        shifts = math.sqrt(self._eps) * (z.abs() + self._scale)
        shifts = shifts.maximum(1000 * self._eps * travel.clamp(max=1 / self._eps) * self._scale)
        shifts = (z + shifts) - z
        identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
        columns = torch.stack([slope(z.addcmul(shifts, axis)) - value for axis in identity], dim=2)
        jacobian = (columns * (self._size / shifts)[:, None]).nan_to_num(0.0, 0.0, 0.0)
        self._inverse = torch.linalg.inv_ex(identity - jacobian).inverse.mT

    def iterate(
        self, slope: Slope, base: Tensor, k: Tensor, pending: Tensor, *, relinearise: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Improve the `pending` rows of k, and say which of them have converged.

        With no retry, it goes on to the rounding, so that fixed steps owe nothing to tolerances.
        """
        solved, previous = torch.zeros_like(pending), None
        for _ in range(_CHORD_ITERATIONS if self._retry else _PERSISTENT_ITERATIONS):
            z = base.addcmul(self._size, k)
            value = slope(z)
            if relinearise:
                self.linearise(slope, z, value)
            change = torch.bmm((value - k)[:, None], self._inverse)[:, 0]
            k = torch.where(pending, k + change, k)
            size = torch.linalg.vector_norm(change * self._weights, dim=1, keepdim=True)
            close = size <= 1
            if previous is None:
                going = size > (1 if self._retry else 0)
            elif self._retry:
                # At the rate size / previous, what is left is size^2 / (previous - size).
                close |= size.addcmul(size, size) <= previous
                going = (size < previous) & ~close
            else:
                going = size < previous / 2
                going |= size > 1 if relinearise else False
            solved, previous = torch.where(pending, close, solved), size
            if not (pending := pending & going).any():
                break
        return k, solved

    def accept(self, k: Tensor, solved: Tensor, stand_in: Tensor) -> Tensor:
        """Note the rows that have failed, and keep them from spreading NaN to later stages."""
        if solved.all():
            return k
        penalty = _UNSOLVED_RATIO + (0 * k).sum(1, keepdim=True)
        self.unsolved = torch.where(solved | (self.unsolved != 0), self.unsolved, penalty)
        return torch.where(solved, k, stand_in)


@functools.lru_cache(maxsize=64)
def _predictors(tableau: Tableau) -> list[Row]:
    """For each stage, a first guess: the polynomial through the three nearest earlier ones."""
    nodes, rows = (0.0, *tableau.nodes), []
    for stage, node in enumerate(tableau.nodes, 1):
        latest = {round(nodes[index], 6): index for index in range(stage)}
        nearest = sorted(latest.values(), key=lambda index: abs(nodes[index] - node))[:3]
        row = [0.0] * stage
        for i in nearest:
            row[i] = math.prod((node - nodes[j]) / (nodes[i] - nodes[j]) for j in nearest if j != i)
        rows.append(tuple(row))
    return rows


def take_implicit_step(
    problem: Problem,
    tableau: Tableau,
    start: Progress,
    end: Progress,
    y: State,
    slope: State | None,
    *,
    end_slope: bool,
    roots: Roots,
) -> Step:
    """The step that has these roots for its stages, with its graph if one is being recorded."""
    size = problem.size(start, end)
    if isinstance(size, Tensor):  # An unsolved sample stays, so that its graph holds no NaN.
        end = torch.where(roots.unsolved == 0, end, start)
        size = problem.size(start, end)
    assert slope is not None
    rows, before, shift = _Rows.of(problem, y), y, None
    if roots.phase is not None and is_recorded(y):
        # The shift is zero, and holds the derivative's part along the slope.
        shift = (roots.phase * rows.join(_changes(y))).sum(dim=1, keepdim=True)
        y = combine(y, [detached(slope)], [-1.0], shift)
        slope = combine(detached(slope), [_changes(problem.evaluate(start, y))], [1.0], 1.0)
    stages = [slope]
    for node, couplings, root in zip(tableau.nodes, tableau.couplings, roots.stages, strict=True):
        if torch.is_grad_enabled():
            z = combine(y, [*stages, root], (*couplings, tableau.diagonal), size)
            evaluate = problem.at_node(start, end, node)
            root = _attached(root, evaluate, z, rows, size * tableau.diagonal)
        stages.append(root)
    after = combine(y, stages, tableau.weights, size)
    if shift is not None:
        after = combine(after, [roots.stages[-1]], [1.0], shift)
    if end_slope:
        stages.append(stages[-1] if tableau.ends_on_last_stage else problem.evaluate(end, after))
    return Step(tableau, start, end, size, before, after, stages, roots.unsolved)


def _changes(state: State) -> State:
    """Zeros that have the state's derivatives."""
    return tuple(part - detach(part) for part in state)


def _attached(
    root: State, evaluate: Callable[[State], State], z: State, rows: _Rows, size: float | Tensor
) -> State:
    """The root, with the gradient that the implicit function theorem gives it."""
    if not any(x.requires_grad for x in z) and not any(k.requires_grad for k in evaluate(z)):
        return root
    z = tuple(x if x.requires_grad else detach(x).requires_grad_() for x in z)
    return _Root.apply(rows, size, root, *z, *evaluate(z))


class _Root(TrustedFunction):
    """A stage. Its inputs are the parts of its state z, and then those of f(z)."""

    @staticmethod
    def forward(ctx: Any, rows: _Rows, size: float | Tensor, root: State, *both: Tensor) -> State:
        ctx.rows, ctx.size = rows, detach(size)[..., None] if isinstance(size, Tensor) else size
        ctx.save_for_backward(*both)
        return tuple(part.clone() for part in root)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        rows, both, parts = ctx.rows, ctx.saved_tensors, len(cotangents)
        with torch.no_grad():
            jacobian = _jacobian(both[parts:], both[:parts], rows)
            identity = torch.eye(jacobian.shape[1], dtype=jacobian.dtype, device=jacobian.device)
            wanted = rows.join(cotangents)[..., None]
            found = torch.linalg.solve_ex((identity - ctx.size * jacobian).mT, wanted).result
        gradients = rows.split(found[..., 0])
        if torch.is_grad_enabled():
            causes = (*both, *cotangents)
            gradients = tuple(LimitedOrder.apply(0, _FIRST_ONLY, g, *causes) for g in gradients)
        return (None, None, None, *[None] * parts, *gradients)


def _jacobian(values: State, z: State, rows: _Rows) -> Tensor:
    """Each row's exact Jacobian, from the graph that leads from z to the values."""
    width = sum(part.numel() for part in z) // rows.count
    live = [index for index, part in enumerate(values) if part.requires_grad]
    if not live:
        return z[0].new_zeros(rows.count, width, width)
    found = []
    for axis in torch.eye(width, dtype=z[0].dtype, device=z[0].device):
        picks = rows.split(axis.expand(rows.count, width))
        outputs, cotangents = [values[i] for i in live], [picks[i] for i in live]
        row = torch.autograd.grad(outputs, z, cotangents, retain_graph=True, materialize_grads=True)
        found.append(rows.join(row))
    return torch.stack(found, dim=1)
