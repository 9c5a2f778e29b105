"""torchdiffeq's methods, run in progress with our norm, first step, limits and errors."""

from typing import Any

import torch
import torchdiffeq
from torch import Tensor

from solvers._torch_compat import has_values, is_forward_mode, is_transformed
from solvers.control import Controller, require_finite
from solvers.errors import AdjointError
from solvers.methods import METHODS
from solvers.options import Solver
from solvers.state import State, flatten, unflatten
from solvers.stepping import Stepper
from solvers.times import SaveTimes
from solvers.trusted import detach


def integrate(
    stepper: Stepper, y0: State, solver: Solver, saves: SaveTimes
) -> tuple[State, list[State]]:
    """The final state, and the state at each save time."""
    like = y0[0]
    if not has_values(like):
        raise ValueError(
            f"method={solver.method!r} reads tensors on the host, which cannot be done under "
            "vmap, on meta tensors or while a graph is captured: use 'rk4' or 'tsit5' with steps."
        )
    if solver.steps is None and (is_transformed() or is_forward_mode()):
        raise AdjointError(
            f"method={solver.method!r} does not work under torch.func transforms or in forward "
            "mode: use 'tsit5' with adjoint='direct'."
        )
    dtype = torch.promote_types(like.dtype, torch.float32)
    wanted = [0.0, 1.0, *saves.shared_progress(solver.method)]
    stops, rows = torch.tensor(wanted, dtype=dtype).unique(return_inverse=True)
    stops = stops.to(like.device)
    system = _EqualSystem(stepper, y0) if solver.steps else _AdaptiveSystem(stepper, y0, solver)
    states = torchdiffeq.odeint(
        system,
        flatten(y0),
        stops,
        rtol=solver.rtol,
        atol=solver.atol,
        method=METHODS[solver.method].name,
        options=system.options(solver, stops),
    )
    y1, *saved = (unflatten(states[int(row)], y0) for row in rows[1:])
    if solver.steps is None:
        require_finite(stepper.problem, 1.0, y1)
    return y1, saved


class _System:
    """The problem on one flat tensor. torchdiffeq finds the callbacks by their names."""

    def __init__(self, stepper: Stepper, y0: State) -> None:
        self.stepper, self.problem, self.like = stepper, stepper.problem, y0

    def __call__(self, progress: Tensor, flat: Tensor) -> Tensor:
        inside = min(1.0, max(0.0, progress.item()))  # its stage times are rounded sums
        slope = self.stepper.slope(inside, unflatten(flat, self.like))
        return flatten(slope) * self.problem.span.factor


class _EqualSystem(_System):
    """The problem with the options and callbacks of equal steps."""

    def options(self, solver: Solver, stops: Tensor) -> dict[str, Any]:
        assert solver.steps is not None
        # Its own grid, made from a step size, has one step too many for some counts.
        grid = torch.linspace(0, 1, solver.steps + 1, dtype=stops.dtype, device=stops.device)
        return {
            "grid_constructor": lambda *_: grid,
            "interp": "cubic" if len(stops) > 2 else "linear",
        }

    def callback_step(self, progress: Tensor, flat: Tensor, size: Tensor) -> None:
        self.problem.stats.accepted += 1


class _AdaptiveSystem(_System):
    """The problem with the options and callbacks that put our controller in charge."""

    def __init__(self, stepper: Stepper, y0: State, solver: Solver) -> None:
        super().__init__(stepper, y0)
        self.controller = Controller(self.problem, solver, METHODS[solver.method].order, y0)
        self.size = 0.0

    def options(self, solver: Solver, stops: Tensor) -> dict[str, Any]:
        slope = self.stepper.slope(0.0, self.like)
        # The eighth-order method has a fourth-order interpolant, which would miss the tolerance.
        landings = stops[1:] if self.controller.order > 5 else stops[-1:]
        return {
            "first_step": self.controller.first_size(self.like, slope),
            "max_step": self.controller.largest_size(self.like, slope),
            "step_t": landings,
            "norm": self.norm,
            "dtype": stops.dtype,
        }

    def norm(self, errors: Tensor) -> Tensor:
        """The error ratio as a constant, so that the controller is not differentiated."""
        ratio = self.controller.worst_ratio(unflatten(detach(errors), self.like))
        # f may meet its first tensor that needs a gradient part of the way through the span.
        excess = self.size / self.controller.largest_size((errors,))
        if excess > 1.01:
            ratio = max(ratio, excess**self.controller.order)
        return errors.new_full((), min(ratio, torch.finfo(errors.dtype).max))

    def callback_step(self, progress: Tensor, flat: Tensor, size: Tensor) -> None:
        self.size = size.item()
        if not flat.isfinite().all():
            require_finite(self.problem, progress.item(), unflatten(flat, self.like))
        stalled = not progress + size > progress
        self.controller.begin_attempt(progress.item(), self.size, stalled=stalled)

    def callback_accept_step(self, progress: Tensor, flat: Tensor, size: Tensor) -> None:
        self.problem.stats.accepted += 1

    def callback_reject_step(self, progress: Tensor, flat: Tensor, size: Tensor) -> None:
        self.problem.stats.rejected += 1
