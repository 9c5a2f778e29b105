"""Drawing the figures that a run folder holds."""

import dataclasses
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from cnf.data.files import atomic_write
from cnf.errors import notify
from cnf.flow.backends import Job, builds_quickly
from cnf.plots import training_curves
from cnf.runs import format as layout
from cnf.runs.run import Run, saved_flow
from cnf.tasks.base import TASKS
from solvers import SolverError

# Fine enough for a picture, whose colours cannot show a part in a thousand.
_TOLERANCE = 1e-4


def draw_figures(run: Run) -> list[Path]:
    """Draw the fit and the course of training from the folder alone, and return their paths."""
    figures = {}
    try:
        figures[run.folder / layout.DENSITY_FIGURE] = _fit(run)
    except SolverError as error:
        notify(f"{layout.DENSITY_FIGURE} was not drawn, as the solver failed there: {error}")
    training = figures[run.folder / layout.TRAINING_FIGURE] = Figure((6, 4), layout="constrained")
    training_curves(run, ax=training.subplots())
    for path, figure in figures.items():
        with atomic_write(path) as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # names in other scripts
            figure.savefig(scratch, dpi=110)
    return list(figures)


def _fit(run: Run) -> Figure:
    flow = saved_flow(run).flow()
    flow.solver = dataclasses.replace(flow.solver, rtol=_TOLERANCE, atol=_TOLERANCE)
    flow.compiled = run.config["train"]["compile"] is True and builds_quickly(flow, [Job("jets")])
    return TASKS[run.config["objective"]["kind"]].figure(run, flow)
