"""The figures that a run folder holds."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from matplotlib.figure import Figure

from cnf.data.files import atomic_write
from cnf.errors import notify
from cnf.experiment import folder as layout
from cnf.experiment.run import Run
from cnf.flow.backends.cpu_kernel import library as fused
from cnf.plots import overview, training_curves
from solvers import SolverError

# Fine enough for a picture, whose colours cannot show a part in a thousand.
_TOLERANCE = 1e-4
_SHARES_OF_THE_SPAN = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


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
    flow, objective = run._model.flow(), run.config["objective"]
    flow.solver = dataclasses.replace(flow.solver, rtol=_TOLERANCE, atol=_TOLERANCE)
    weight, compiled = next(flow.parameters()), run.config["train"]["compile"] is True
    flow.compiled = compiled and fused.usable(weight.device, weight.dtype)
    if objective["kind"] == "ground_state":
        return overview.wave_function(flow, run.columns)
    if run.config.get("data") is None:
        evolves = objective["kind"] == "fokker_planck" and not objective["stationary"]
        times = [flow.t1 * share for share in (_SHARES_OF_THE_SPAN if evolves else (1,))]
        return overview.evolution(flow, times, run.columns)

    with layout.reading(run.folder / layout.DATA) as path:
        record = safetensors.numpy.load(path.read_bytes())
        data, context = record["points"], record.get("context")
    generator = torch.Generator(weight.device).manual_seed(0)
    if context is None:
        samples = flow.sample(len(data), generator=generator)
        return overview.fit(flow, data, samples.cpu().numpy(), run.columns)
    given = weight.new_tensor(context)
    samples = flow.sample(1, context=given, generator=generator)[0]
    typical = np.square(context - np.median(context, 0)).sum(1).argmin()
    caption = "given " + run._manifest.columns.describe_context(context[typical])
    return overview.fit(flow, data, samples.cpu().numpy(), run.columns, given[typical], caption)
