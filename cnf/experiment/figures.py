"""The figures that a run folder holds."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from matplotlib.figure import Figure

from cnf.data.files import atomic_write
from cnf.experiment import folder as layout
from cnf.experiment.density import RowDensity
from cnf.experiment.run import Run
from cnf.plots import curves, overview, solutions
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
    density = RowDensity(run._model.flow())
    flow = density.flow
    flow.solver = dataclasses.replace(flow.solver, rtol=_TOLERANCE, atol=_TOLERANCE)
    generator = torch.Generator(density.device).manual_seed(0)
    objective = run.config["objective"]
    if objective["kind"] != "likelihood":
        return _solution(density, objective, run.columns, generator)
    with layout.reading(run.folder / layout.DATA) as path:
        record = safetensors.numpy.load(path.read_bytes())
        data, context = record["points"], record.get("context")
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


def _solution(
    density: RowDensity, objective: dict[str, Any], names: list[str], generator: torch.Generator
) -> Figure:
    """Draw the density at several times if it evolves, the wave function, or the one density."""
    flow, wave = density.flow, objective["kind"] == "ground_state"
    evolves = objective["kind"] == "fokker_planck" and not objective["stationary"]
    times = [flow.t1 * share for share in ((0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1) if evolves else (1,))]
    samples = [flow.sample(2000, t=t, generator=generator).cpu().numpy() for t in times]
    title = "Wave function" if wave else "Density"
    captions = [f"t = {t:g}" if evolves else "" for t in times]
    grid = Grid.around(np.concatenate(samples)[:, :2])
    if len(names) > 2 and not wave:
        return solutions.clouds(grid, samples, captions, names)
    points = np.tile(samples[-1].mean(0), (len(grid.points), 1))
    points[:, :2] = grid.points
    logs = [density.log_prob(points, None, t).cpu().double().numpy() for t in times]
    if len(names) > 2:
        # A slice of a wave function in many dimensions can be too small for floating point.
        logs = [values - np.nanmax(values) for values in logs]
        title += " over its peak, other coordinates at their means"
    values = [np.exp(each / 2 if wave else each) for each in logs]
    return solutions.on_grid(grid, values, captions, names, title)
