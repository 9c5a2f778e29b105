"""The discrete adjoints, `direct` and `checkpoint`: autograd differentiates the steps."""

from collections.abc import Callable

import torch
from torch import Tensor

from solvers import backends
from solvers._torch_compat import is_forward_mode, is_transformed
from solvers.adjoints.closure_check import ClosureCheck
from solvers.checkpoint import Checkpoints
from solvers.errors import AdjointError
from solvers.methods import METHODS
from solvers.methods.runge_kutta import TABLEAUS
from solvers.options import Solver
from solvers.problem import Field, Problem, Stats
from solvers.replay_state import modules_of
from solvers.state import SampleNorm, State, batch_size, stack
from solvers.stepping import Stepper
from solvers.times import SaveTimes, Span

_NOT_THROUGH_SCIPY = (
    "No derivative passes through SciPy's steps, but the solve depends on {} that needs one: "
    "use adjoint='backsolve', or solve under torch.no_grad()."
)


def integrate(
    field: Field,
    y0: State,
    span: Span,
    solver: Solver,
    saves: SaveTimes,
    stats: Stats,
    backward_stats: Stats,
) -> tuple[State, State]:
    """The final state and the stacked saved states, with whatever graph autograd records."""
    backend, norm = METHODS[solver.method].backend, SampleNorm(batch_size(y0))
    function: Callable[[Tensor, State], State] = field
    checkpoints = None
    if backend == "scipy":
        function = _refusing_gradients(field, [*y0, span.length, *saves.progress])
    elif solver.adjoint == "checkpoint":
        checkpoints = Checkpoints.if_useful(modules_of(field.f, field.args), y0[0].device)

    def stepper_over(span: Span) -> Stepper:
        return Stepper(Problem.of(function, span, norm, stats), checkpoints, backward_stats)

    y1, saved = backends.integrate(stepper_over(span), y0, solver, saves)
    for index, progress in enumerate(saves.progress):
        if backend and isinstance(progress, Tensor) and y0[0].numel():
            # The back end saved at a number. A step of length zero, from that number to the
            # tensor, changes no value and supplies the derivatives in time to fourth order.
            gap = Span(span.at(saves.bounds[index][0]), span.at(progress, clip=False), y0[0])
            step = stepper_over(gap).step(
                TABLEAUS["rk4"], 0.0, 1.0, saved[index], None, end_slope=False
            )
            saved[index] = step.after
    return y1, stack(saved, y0)


def _refusing_gradients(
    field: Field, inputs: list[Tensor | float]
) -> Callable[[Tensor, State], State]:
    """The field for a back end without gradients, which raises if anything needs one."""
    if is_transformed() or is_forward_mode():
        raise AdjointError(
            "SciPy's methods do not work under torch.func transforms or in forward mode: "
            "use 'tsit5' with adjoint='direct'."
        )
    if not torch.is_grad_enabled():
        return field
    if any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise AdjointError(_NOT_THROUGH_SCIPY.format("an initial state or a time"))
    return ClosureCheck(field, (), _NOT_THROUGH_SCIPY)
