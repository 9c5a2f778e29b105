"""What the commands do once their arguments are parsed. Each returns the text to print."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from cnf.calculus.memory import keep_freed_memory
from cnf.data.cells import pick
from cnf.data.options import TableFormat
from cnf.data.reading import read_table
from cnf.data.selection import without_missing
from cnf.data.table import Table
from cnf.data.writing import PassedColumns, Values, check_free, check_writable, write_table
from cnf.errors import InputError, counted, listing, notify, quoted
from cnf.flow.results import Derivatives
from cnf.runs import summary
from cnf.runs.format import DENSITY_FIGURE
from cnf.runs.run import Run, evaluator_of, saved_flow

_DERIVATIVES = (
    *("log_prob", "score", "log_prob_laplacian", "log_prob_dt"),
    *("prob", "prob_gradient", "prob_laplacian"),
)
_ONE_FOR_EACH_COLUMN = ("score", "prob_gradient")


def report_training(run: Run) -> str:
    lines = [*summary.describe_training(run.metrics), f"Run: {run.folder}"]
    figure = run.folder / DENSITY_FIGURE
    return "\n".join([*lines, f"Figure: {figure}"] if figure.exists() else lines)


def evaluate(run: Run, path: Path | None, form: TableFormat, *, as_json: bool) -> str:
    """Report a table's mean log-density, or without one the run's own result."""
    table = None if path is None else _read(run, path, form, run.columns + run.context_columns)
    result = run.evaluate(table)
    noisy = run.metrics.get("dequantized")
    if table is not None and noisy and isinstance(noisy, dict):
        notify(
            f"The rows were scored as written, so the figure differs in kind from the held-out "
            f"one, which has noise in {listing(map(quoted, noisy))}."
        )
    return json.dumps(result) if as_json else summary.describe_result(result)


def annotate(
    run: Run,
    path: Path,
    form: TableFormat,
    out: Path,
    *,
    t: float | None,
    derivatives: bool,
    overwrite: bool,
) -> str:
    """Write a table again with each row's log-density after it, and its derivatives if asked."""
    check_writable(out, overwrite=overwrite)
    table = _read(run, path, form, run.columns + run.context_columns)
    check_writable(out, overwrite=overwrite, rows=len(table))
    keep_freed_memory()
    evaluator = evaluator_of(run)
    if derivatives:
        names = [
            f"{name}_{column}" if column else name
            for name in _DERIVATIVES
            for column in (run.columns if name in _ONE_FOR_EACH_COLUMN else [""])
        ]
        results = map(_side_by_side, evaluator.stream_derivatives(table, t))
    else:
        names = ["log_prob"]
        results = map(_side_by_side, evaluator.stream_log_prob(table, t))
    headings = _headings(run, table)
    numeric = evaluator.columns.positions(table, evaluator.columns.numeric_names)
    passed = PassedColumns(table, range(len(headings)), numeric, out)
    parts = (
        [*passed.of(part), *result.T] for result, part in zip(results, table.parts(), strict=True)
    )
    write_table(out, headings, names, parts, decimal=table.decimal, overwrite=overwrite)
    return f"Wrote {counted(len(table), 'row')} to {out}."


def sample(
    run: Run,
    n: int,
    context: Path | None,
    form: TableFormat,
    out: Path,
    *,
    t: float | None,
    seed: int | None,
    quantize: bool,
    overwrite: bool,
) -> str:
    """Write `n` samples, or `n` beside each row of a table of contexts."""
    check_writable(out, overwrite=overwrite)
    table = None if context is None else _read(run, context, form, run.context_columns)
    rows = n * (1 if table is None else len(table))
    check_writable(out, overwrite=overwrite, rows=rows)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    evaluator = evaluator_of(run)
    columns, drawn = evaluator.columns, evaluator.stream_samples(n, table, t, generator)
    if quantize:
        evaluator.check_grids()
    samples = (columns.quantized(x) if quantize else list(x.T) for x in map(_side_by_side, drawn))
    if table is None:
        write_table(out, [], run.columns, samples, overwrite=overwrite)
    else:
        kept, given = columns.beside_samples(table), columns.positions(table, run.context_columns)
        numeric = [at for at, c in zip(given, columns.context, strict=True) if c.kind == "number"]
        parts = _beside_context(samples, n, table, PassedColumns(table, kept, numeric, out))
        headings = [_headings(run, table)[index] for index in kept]
        write_table(out, headings, run.columns, parts, decimal=table.decimal, overwrite=overwrite)
    return f"Wrote {counted(rows, 'row')} to {out}."


def plot(run: Run, columns: list[str], out: Path | None, *, overwrite: bool) -> str:
    """Draw both figures of a run again, or only its fit: over chosen columns, or into `out`."""
    from cnf.tasks.figures import FIGURES, draw_figures, draw_fit  # matplotlib is slow to import

    if columns or out is not None:
        if out is not None:
            check_free(out, overwrite=overwrite)
        path = run.folder / DENSITY_FIGURE if out is None else out
        draw_fit(run, path, columns)
        return f"Figure: {path}"
    drawn = draw_figures(run)
    text = "\n".join(f"Figure: {path}" for path in drawn)
    if missing := FIGURES.keys() - {path.name for path in drawn}:
        print(text, end="\n" if text else "")
        raise InputError(f"Could not draw {' or '.join(sorted(missing))}; see the note above.")
    return text


def _read(run: Run, path: Path, form: TableFormat, needed: list[str]) -> Table:
    table = read_table(path, form, shape=saved_flow(run).manifest.model.shape)
    if form.missing != "drop":
        return table
    columns = saved_flow(run).manifest.columns
    numeric = columns.positions(table, [name for name in needed if name in columns.numeric_names])
    return without_missing(table, columns.positions(table, needed), numeric)[0]


def _headings(run: Run, table: Table) -> list[str]:
    return table.headings if table.has_header else saved_flow(run).manifest.columns.names_in(table)


def _side_by_side(result: torch.Tensor | Derivatives) -> np.ndarray:
    if isinstance(result, Derivatives):
        return torch.column_stack([getattr(result, name) for name in _DERIVATIVES]).numpy()
    return result.reshape(len(result), -1).numpy()


def _beside_context(
    samples: Iterator[list[Values]], n: int, table: Table, passed: PassedColumns
) -> Iterator[list[Values]]:
    start = 0
    for part in samples:
        owners = np.arange(start, start + len(part[0])) // n
        given = passed.of(table.take(slice(owners[0], owners[-1] + 1)))
        yield [*(pick(values, owners - owners[0]) for values in given), *part]
        start += len(owners)
