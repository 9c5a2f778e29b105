"""Other libraries' methods behind the same call as the built-in ones.

The back end NAME is the module `with_NAME`, which has an `integrate` like this one's, and is
imported when first used.
"""

from dataclasses import replace
from importlib import import_module

from solvers import stepping
from solvers.methods import METHODS
from solvers.options import Solver
from solvers.state import State
from solvers.stepping import Stepper
from solvers.times import SaveTimes


def integrate(
    stepper: Stepper, y0: State, solver: Solver, saves: SaveTimes
) -> tuple[State, list[State]]:
    """The final state and the state at each save time, by the method's back end."""
    backend = METHODS[solver.method].backend
    if not backend:
        return stepping.integrate(stepper, y0, solver, saves)
    if not any(part.numel() for part in y0):
        one_step = replace(solver, method="euler", steps=1, max_step_size=None)
        return stepping.integrate(stepper, y0, one_step, saves)
    return import_module(f"{__name__}.with_{backend}").integrate(stepper, y0, solver, saves)
