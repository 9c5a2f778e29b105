"""Other libraries' methods behind the same call as the built-in ones.

The back end NAME is the module `with_NAME`, which has an `integrate` like this one's, and is
imported when first used.
"""

from importlib import import_module

from solvers import sample_stepping, stepping
from solvers.settings import Stepping
from solvers.state import State
from solvers.stepper import Outcome, Stepper, Stops
from solvers.times import SaveTimes


def integrate(
    stepper: Stepper, y0: State, solver: Stepping, saves: SaveTimes, stops: Stops | None = None
) -> Outcome:
    """The final state and the state at each save time, by the loop or back end that suits."""
    backend, empty = solver.scheme.backend, not any(part.numel() for part in y0)
    if empty and (stops or not solver.scheme.explicit):
        solver, backend = Stepping("euler", steps=1), ""
    if backend:
        return import_module(f"{__name__}.with_{backend}").integrate(stepper, y0, solver, saves)
    if stops is None:
        return stepping.integrate(stepper, y0, solver, saves)
    return sample_stepping.integrate(stepper, y0, solver, saves, stops)
