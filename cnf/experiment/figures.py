"""The figures that a run folder holds."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from matplotlib.figure import Figure

from cnf.data.files import atomic_write
from cnf.experiment import folder as layout
from cnf.experiment.density import RowDensity
from cnf.experiment.run import Run
from cnf.plots import curves, overview
from cnf.plots.maps import Grid

# Fine enough for a picture, whose colours cannot show a part in a thousand.
_TOLERANCE = 1e-4


def draw_figures(run: Run) -> list[Path]:
    """Draw the fit and the course of training from the folder alone, and return their paths."""
    training = Figure(figsize=(6, 4), layout="constrained")
    curves.training_curves(run.history, ax=training.subplots())
    paths = [run.folder / layout.DENSITY_FIGURE, run.folder / layout.TRAINING_FIGURE]
    for path, figure in zip(paths, (_fit(run), training), strict=True):
        with atomic_write(path) as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # names in other scripts
            figure.savefig(scratch, dpi=110)
    return paths


def _fit(run: Run) -> Figure:
    with layout.reading(run.folder / layout.DATA) as path:
        record = safetensors.numpy.load(path.read_bytes())
        data, context = record["points"], record.get("context")
    density = RowDensity(run._flow_copy())
    flow = density.flow
    flow.solver = dataclasses.replace(flow.solver, rtol=_TOLERANCE, atol=_TOLERANCE)
    generator = torch.Generator(density.device).manual_seed(0)
    if context is None:
        samples = flow.sample(len(data), generator=generator).cpu().numpy()
    else:
        samples = (
            flow.sample(1, context=density.tensor(context), generator=generator)[0].cpu().numpy()
        )
    if data.shape[1] > 2:
        return overview.pairs(data, samples, run.columns)

    grid, given, caption = Grid.around(data), None, ""
    if context is not None:
        typical = context[np.square(context - np.median(context, 0)).sum(1).argmin()]
        given = np.tile(typical, (len(grid.points), 1))
        caption = "given " + run._manifest.columns.describe_context(typical)
    result = density.derivatives(grid.points, given)
    prob, laplacian = result.prob.cpu().numpy(), result.prob_laplacian.cpu().numpy()
    draw = overview.line if data.shape[1] == 1 else overview.plane
    return draw(data, samples, grid, prob, laplacian, run.columns, caption)
