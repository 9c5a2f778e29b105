"""The discrete adjoints, `direct` and `checkpoint`: autograd differentiates the steps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from solvers import backends
from solvers.adjoints.base import Adjoint, Piece
from solvers.adjoints.closure_check import ClosureCheck
from solvers.checkpoint import Checkpoints
from solvers.compiler import StepCompiler
from solvers.errors import AdjointError
from solvers.failures import require_plain_autograd
from solvers.methods.runge_kutta import TABLEAUS
from solvers.problem import Field
from solvers.replay_state import modules_of
from solvers.state import State, stack
from solvers.stepper import Ending, Stepper
from solvers.times import Span

_NOT_THROUGH_SCIPY = (
    "No derivative passes through SciPy's steps, but the solve depends on {} that needs one: "
    "use adjoint='backsolve', or solve under torch.no_grad()."
)


@dataclass(frozen=True)
class Direct(Adjoint):
    """The adjoint `"direct"`: autograd keeps everything. It is the fastest."""

    def integrate(self, piece: Piece) -> tuple[State, State, Ending | None]:
        return _integrate(piece, None)


@dataclass(frozen=True)
class Checkpoint(Adjoint):
    """The adjoint `"checkpoint"`: a step keeps only its state, and is run again for gradients."""

    def integrate(self, piece: Piece) -> tuple[State, State, Ending | None]:
        if piece.solver.scheme.backend == "scipy":
            return _integrate(piece, None)
        modules = modules_of(*piece.field.callee.get())
        return _integrate(piece, Checkpoints.if_useful(modules, piece.span.device))


def _integrate(piece: Piece, checkpoints: Checkpoints | None) -> tuple[State, State, Ending | None]:
    y0, span, saves, backend = piece.y0, piece.span, piece.saves, piece.solver.scheme.backend
    function: Callable[[Tensor, State], State] = piece.field
    if backend == "scipy":
        function = _refusing_gradients(piece.field, [*y0, span.length, *saves.progress])

    compiler = None
    if piece.compiled and piece.solver.scheme.explicit and checkpoints is None:
        compiler = StepCompiler(piece.field.callee.get()[0], piece.stats)

    def stepper_over(span: Span) -> Stepper:
        problem, adaptive = piece.problem(function, span), piece.solver.adaptive
        stats = piece.backward_stats
        return Stepper(problem, checkpoints, stats, adaptive=adaptive, compiler=compiler)

    y1, saved, ending = backends.integrate(stepper_over(span), y0, piece.solver, saves, piece.stops)
    for index, progress in enumerate(saves.progress):
        if backend and isinstance(progress, Tensor) and y0[0].numel():
            # The back end saved at a number. A step of length zero, from that number to the
            # tensor, changes no value and supplies the derivatives in time to fourth order.
            gap = span.part(span.at(saves.bounds[index][0]), span.at(progress, clip=False))
            step = stepper_over(gap).step(
                TABLEAUS["rk4"], 0.0, 1.0, saved[index], None, end_slope=False
            )
            saved[index] = step.after
    return y1, stack(saved, y0), ending


def _refusing_gradients(
    field: Field, inputs: list[Tensor | float]
) -> Callable[[Tensor, State], State]:
    """The field for a back end without gradients, which raises if anything needs one."""
    require_plain_autograd("SciPy's methods do not work", "use 'tsit5' with adjoint='direct'")
    if not torch.is_grad_enabled():
        return field
    if any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise AdjointError(_NOT_THROUGH_SCIPY.format("an initial state or a time"))
    return ClosureCheck(field, (), _NOT_THROUGH_SCIPY)
