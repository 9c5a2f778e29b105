"""Other libraries' methods behind the same call as ours. Each is imported when first used."""

from dataclasses import replace

from solvers import stepping
from solvers.methods import METHODS
from solvers.options import Solver
from solvers.state import State
from solvers.stepping import Stepper
from solvers.times import SaveTimes


def integrate(
    stepper: Stepper, y0: State, solver: Solver, saves: SaveTimes
) -> tuple[State, list[State]]:
    """The final state and the state at each save time, by whoever owns the method."""
    backend = METHODS[solver.method].backend
    if not backend:
        return stepping.integrate(stepper, y0, solver, saves)
    if not any(part.numel() for part in y0):
        one_step = replace(solver, method="euler", steps=1, max_step_size=None)
        return stepping.integrate(stepper, y0, one_step, saves)
    if backend == "scipy":
        from solvers.backends import with_scipy

        return with_scipy.integrate(stepper.problem, y0, solver, saves)
    from solvers.backends import with_torchdiffeq

    return with_torchdiffeq.integrate(stepper, y0, solver, saves)
