"""torchdiffeq's methods, run in progress with our norm, first step, limits and errors."""

from typing import Any

import torch
import torchdiffeq
from torch import Tensor

from solvers.control import Controller
from solvers.failures import require_finite, require_plain_autograd, require_values
from solvers.probes import JumpWatch
from solvers.settings import Stepping
from solvers.state import State, flatten, is_recorded, unflatten
from solvers.stepper import Outcome, Stepper
from solvers.times import SaveTimes, clipped
from solvers.trusted import detach


def integrate(stepper: Stepper, y0: State, solver: Stepping, saves: SaveTimes) -> Outcome:
    """The final state, and the state at each save time."""
    like, name = y0[0], f"method={solver.method!r}"
    require_values(like, f"{name} reads tensors", "use 'rk4' or 'tsit5' with steps")
    if solver.steps is None:
        require_plain_autograd(f"{name} does not work", "use 'tsit5' with adjoint='direct'")
    wanted = [0.0, 1.0, *saves.shared_progress(str(solver.method))]
    stops, rows = torch.tensor(wanted, dtype=like.dtype).unique(return_inverse=True)
    stops = stops.to(like.device)
    system = _EqualSystem(stepper, y0) if solver.steps else _AdaptiveSystem(stepper, y0, solver)
    rtol, atol = solver.rtol, solver.atol
    if isinstance(rtol, dict | tuple) or isinstance(atol, dict | tuple):
        rtol, atol = map(flatten, stepper.problem.tolerance.spread(y0))
    states = torchdiffeq.odeint(
        system,
        flatten(y0),
        stops,
        rtol=rtol,
        atol=atol,
        method=solver.scheme.name,
        options=system.options(solver, stops),
    )
    y1, *saved = (unflatten(states[int(row)], y0) for row in rows[1:])
    if isinstance(system, _AdaptiveSystem):
        require_finite(stepper.problem, 1.0, y1)
        system.watch.report()
    return Outcome(y1, saved)


class _System:
    """The problem on one flat tensor. torchdiffeq finds the callbacks by their names."""

    def __init__(self, stepper: Stepper, y0: State) -> None:
        self.stepper, self.problem, self.like = stepper, stepper.problem, y0
        self.latest: State = ()

    def __call__(self, progress: Tensor, flat: Tensor) -> Tensor:
        inside = clipped(progress.item())  # its stage times are rounded sums
        self.latest = self.stepper.slope(inside, unflatten(flat, self.like))
        return flatten(self.latest) * self.problem.span.factor


class _EqualSystem(_System):
    """The problem with the options and callbacks of equal steps."""

    def options(self, solver: Stepping, stops: Tensor) -> dict[str, Any]:
        assert solver.steps is not None
        # Its own grid, made from a step size, has one step too many for some counts.
        grid = torch.linspace(0, 1, solver.steps + 1, dtype=stops.dtype, device=stops.device)
        return {
            "grid_constructor": lambda *_: grid,
            "interp": "cubic" if len(stops) > 2 else "linear",
            # It counts one more than the order, which by default is too high to be stable.
            **({"max_order": solver.scheme.order + 1} if "adams" in solver.scheme.name else {}),
        }

    def callback_step(self, progress: Tensor, flat: Tensor, size: Tensor) -> None:
        self.problem.stats.accepted += 1


class _AdaptiveSystem(_System):
    """The problem with the options and callbacks that put our controller in charge."""

    def __init__(self, stepper: Stepper, y0: State, solver: Stepping) -> None:
        super().__init__(stepper, y0)
        self.controller = Controller(self.problem, solver, solver.scheme.order, y0)
        self.size, self.watch = 0.0, JumpWatch(self.problem.norm)
        self.at_start: State = ()

    def options(self, solver: Stepping, stops: Tensor) -> dict[str, Any]:
        self.at_start = slope = self.stepper.slope(0.0, self.like)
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
        self.watch.accept(self.size, self.at_start, self.latest)
        self.at_start = self.latest

    def callback_reject_step(self, progress: Tensor, flat: Tensor, size: Tensor) -> None:
        self.problem.stats.rejected += 1
        if self.stepper.differentiated or is_recorded(self.latest):
            self.watch.alert()
