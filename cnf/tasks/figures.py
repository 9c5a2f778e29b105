"""Drawing the figures that a run folder holds."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from cnf.data.cells import find_label
from cnf.data.files import atomic_write
from cnf.errors import InputError, listing, notify, quoted, suggestion
from cnf.plots import training_curves
from cnf.plots.axes import new_figure
from cnf.plots.overview import Shown
from cnf.plots.tables import MOST_PAIRED_COLUMNS
from cnf.runs import format as layout
from cnf.runs.run import Run, saved_flow
from cnf.tasks.base import task_class
from solvers import SolverError

# Fine enough for a picture, whose colours cannot show a part in a thousand.
_TOLERANCE = 1e-4


def draw_figures(run: Run) -> list[Path]:
    """Draw the fit and the course of training from the folder alone, and return their paths.

    A figure that fails, for any reason, gives a notice and is left out.
    """
    drawn = []
    for name, draw in FIGURES.items():
        try:
            _save(partial(draw, run), run.folder / name)
            drawn.append(run.folder / name)
        except Exception as error:
            cause = error if isinstance(error, InputError | SolverError) else quoted(error, 200)
            notify(f"{name} was not drawn: {cause}")
    return drawn


def draw_fit(run: Run, path: Path, columns: Sequence[str]) -> None:
    """Draw the fit into a file, over the named columns, or without any as in the run's folder."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"Cannot draw into {path}; use .png, .pdf or .svg.")
    shown = [_position(run, name) for name in columns]
    if len(set(shown)) < len(shown):
        raise InputError(f"A column is named twice in {listing(map(quoted, columns))}; drop one.")
    table = run.config.get("data", True) is not None
    most = MOST_PAIRED_COLUMNS if table else 2
    if len(shown) > most:
        raise InputError(
            f"The figure of {'a table' if table else 'an equation'} shows at most {most} columns, "
            f"got {len(shown)}; choose fewer."
        )
    _save(partial(_fit, run, shown or None), path)


def _position(run: Run, name: str) -> int:
    if len(found := find_label(name, run.columns)) == 1:
        return found[0]
    if find_label(name, run.context_columns):
        raise InputError(
            f"The run is conditional on {quoted(name)}, and has no density over it; "
            f"use one of {listing(map(quoted, run.columns))}."
        )
    if len(parts := name.split(",")) > 1 and all(find_label(u, run.columns) for u in parts):
        raise InputError(f"The run has no column {quoted(name)}; give each its own --column.")
    raise InputError(f"The run has no column {quoted(name)}; {suggestion(name, run.columns)}")


def _save(draw: Callable[[], Figure], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # names in other scripts
        figure = draw()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as scratch:
            figure.savefig(scratch, dpi=110)


def _fit(run: Run, shown: Shown = None) -> Figure:
    with layout.reading(run.folder / layout.CONFIG):
        task = task_class(run.config["objective"]["kind"], data=run.config["data"] is not None)
    flow = saved_flow(run).flow(fused=True)
    flow.solver = dataclasses.replace(flow.solver, rtol=_TOLERANCE, atol=_TOLERANCE)
    return task.figure(run, flow) if shown is None else task.figure_over(run, flow, shown)


def _training(run: Run) -> Figure:
    if run.history.empty:
        raise layout.unusable(run.folder / layout.LOG)
    figure = new_figure(6, 4)
    training_curves(run, ax=figure.subplots())
    return figure


FIGURES: dict[str, Callable[[Run], Figure]] = {
    layout.DENSITY_FIGURE: _fit,
    layout.TRAINING_FIGURE: _training,
}
