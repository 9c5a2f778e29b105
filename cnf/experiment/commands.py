"""What the commands do once their arguments are parsed. Each returns the text to print."""

import json
from pathlib import Path
from typing import Any

import torch

from cnf.data.cells import find_label
from cnf.data.dialect import TableFormat
from cnf.data.reading import read_table
from cnf.data.table import Table
from cnf.data.writing import Column, check_writable, write_table
from cnf.errors import counted
from cnf.experiment.folder import DENSITY_FIGURE
from cnf.experiment.run import Run
from cnf.experiment.solution import describe_solution


def describe_training(run: Run) -> str:
    metrics = run.metrics
    lines = [
        f"Trained for {counted(metrics['steps'], 'step')} in {metrics['seconds']:.0f} s, "
        f"and kept the weights of step {metrics['best_step']:,}."
    ]
    if any(metrics.get(key) for key in ("test", "validation", "solution")):
        lines.append(_describe_score(run.evaluate()))
    return "\n".join([*lines, f"Run: {run.folder}", f"Figure: {run.folder / DENSITY_FIGURE}"])


def evaluate(folder: Path, path: Path | None, form: TableFormat, *, as_json: bool) -> str:
    score = Run.open(folder).evaluate(None if path is None else read_table(path, form))
    return json.dumps(score) if as_json else _describe_score(score)


def annotate(
    folder: Path,
    path: Path,
    form: TableFormat,
    out: Path,
    *,
    t: float | None,
    derivatives: bool,
    overwrite: bool,
) -> str:
    """Write a table again with each row's log-density after it, and its derivatives if asked."""
    run = Run.open(folder)
    check_writable(out, overwrite=overwrite)
    table = read_table(path, form)
    results = (
        _derivative_columns(run, table, t)
        if derivatives
        else {"log_prob": run.log_prob(table, t=t)}
    )
    columns = [(name, values.numpy()) for name, values in results.items()]
    write_table(out, _given(run, table), columns, decimal=table.decimal, overwrite=overwrite)
    return f"Wrote {counted(len(table), 'row')} to {out}."


def sample(
    folder: Path,
    n: int,
    context: Path | None,
    form: TableFormat,
    out: Path,
    *,
    t: float | None,
    seed: int | None,
    overwrite: bool,
) -> str:
    run = Run.open(folder)
    check_writable(out, overwrite=overwrite)
    table = None if context is None else read_table(context, form)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    samples = run.sample(n, t=t, context=table, generator=generator)
    given: list[Column] = []
    if table is not None:
        names = run._manifest.columns.names_in(table)
        replaced = {index for name in run.columns for index in find_label(name, names)}
        for index, (name, cells) in enumerate(_given(run, table)):
            if index not in replaced or names[index] in run.context_columns:
                given.append((name, [cell for cell in cells for _ in range(n)]))
    columns = [(name, samples[name].to_numpy()) for name in run.columns]
    decimal = "." if table is None else table.decimal
    write_table(out, given, columns, decimal=decimal, overwrite=overwrite)
    return f"Wrote {counted(len(samples), 'row')} to {out}."


def _given(run: Run, table: Table) -> list[Column]:
    names = table.headings if table.has_header else run._manifest.columns.names_in(table)
    return [(name, table.text(index)) for index, name in enumerate(names)]


def _derivative_columns(run: Run, table: Table, t: float | None) -> dict[str, torch.Tensor]:
    result, columns = run.derivatives(table, t=t), {}
    for name in (
        *("log_prob", "score", "log_prob_laplacian", "log_prob_dt"),
        *("prob", "prob_gradient", "prob_laplacian"),
    ):
        values = getattr(result, name)
        if values.ndim == 1:
            columns[name] = values
        else:
            columns |= {f"{name}_{c}": values[:, i] for i, c in enumerate(run.columns)}
    return columns


def _describe_score(score: dict[str, Any]) -> str:
    if "mean_log_prob" not in score:
        return describe_solution(score)
    if score["mean_log_prob"] is None:
        return "No row has a result."
    rows = counted(score["rows"], f"{score.get('split', '')} row".strip())
    error = "" if score["standard_error"] is None else f" +/- {score['standard_error']:.4f}"
    text = f"Mean log-density over {rows}: {score['mean_log_prob']:.4f}{error}"
    if score.get("gaussian_mean_log_prob") is not None:
        text += f" (a full-covariance Gaussian: {score['gaussian_mean_log_prob']:.4f})"
    return text
