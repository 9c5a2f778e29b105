"""`cnf.Run` and `cnf.load`: a saved run's flow, its records, and its density on tables."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import safetensors.numpy
import torch
import yaml
from torch import Tensor, nn
from torch.distributions import Distribution

from cnf.config.loading import anchor_paths
from cnf.config.root import find_device
from cnf.data.memory import require_memory
from cnf.data.reading import read_table
from cnf.data.table import Table
from cnf.errors import InputError, notify, option, quoted
from cnf.flow.model import CNF
from cnf.flow.results import Derivatives
from cnf.runs import format as layout
from cnf.runs.evaluation import TableEvaluator, summarise
from cnf.runs.reader import read_flow
from cnf.runs.saved_flow import SavedFlow
from cnf.runs.summary import describe_run, held_out_result, is_well_formed

Record = TypeVar("Record")
Field = nn.Module | Callable[..., nn.Module] | str | None


class Run:
    """A trained flow with its records. `cnf.train` returns one, and `Run.open` reads one back.

    A `table` is a path, a data frame, an array, a tensor, or a dict of columns or of one row's
    values. Its columns are matched by name, or by position if it has no names. The methods give
    float64, in the table's own units and on the flow's device.

    Attributes:
        folder: Where the run is saved.
        flow: The flow in the table's units, with a converged solver and the exact trace.
        config: The content of `config.yaml`, with every key filled in.
        metrics: The content of `metrics.json`.
        history: The content of `log.csv`: one row for each validation.
    """

    def __init__(
        self,
        folder: Path,
        saved: SavedFlow,
        config: dict[str, Any],
        metrics: dict[str, Any],
        history: pd.DataFrame,
        solves_on: torch.device | None = None,
    ) -> None:
        self.folder, self.config, self.metrics, self.history = folder, config, metrics, history
        self.flow: CNF = saved.flow()
        self._device, self._columns = saved.device, saved.manifest.columns
        self._saved = saved if solves_on in (None, saved.device) else saved.on(solves_on)

    @classmethod
    def open(
        cls,
        folder: str | os.PathLike[str],
        device: str | torch.device = "cpu",
        *,
        base: Distribution | str | None = None,
        field: Field = None,
    ) -> Self:
        """Read a run folder of this release or any earlier one. Nothing in it is executed.

        A config, metrics or log that cannot be read gives a notice, and is left empty.

        Args:
            folder: The folder that `cnf.train` wrote.
            device: `cpu`, `cuda` or `cuda:N`, where the flow and the results are put. With `auto`
                they are on the CPU, and tables are solved on CUDA if there is any.
            base: The user's own base distribution, or its `file.py:name`, for a run that has one.
            field: The user's own field, for a run that has one: a module, whose copy gets the
                weights, or its class or `file.py:name`, which is built as it was in training.

        Raises:
            InputError: If the folder is no run, or its manifest or weights are missing or damaged.
        """
        folder = Path(folder).expanduser()
        saved = read_flow(folder, "cpu" if device == "auto" else device, base, field)
        config = _record(folder / layout.CONFIG, _read_config, dict[str, Any])
        metrics = _record(folder / layout.METRICS, _read_metrics, dict[str, Any])
        history = _record(folder / layout.LOG, _read_log, pd.DataFrame)
        solves_on = find_device(device) if device == "auto" else None
        return cls(folder, saved, config, metrics, history, solves_on)

    @property
    def columns(self) -> list[str]:
        """The modelled columns, in the order of the flow's coordinates."""
        return self._columns.names

    @property
    def context_columns(self) -> list[str]:
        """The columns that the density is conditional on."""
        return self._columns.context_names

    def encode(self, table: Any) -> tuple[Tensor, Tensor | None]:
        """Return `x` and `context` as `run.flow` takes them, in its dtype and on its device.

        Args:
            table: Rows with the run's columns and context columns.
        """
        table, columns = self._read(table), self._columns
        points, context = columns.points(table), columns.encode_context(table)
        like = TableEvaluator(self.flow, columns)
        return like.points(points), None if context is None else like.tensor(context)

    def log_prob(self, table: Any, *, t: float | None = None) -> Tensor:
        """Return each row's log-density: -inf outside the bounds, NaN if the solver fails.

        Args:
            table: Rows with the run's columns and context columns.
            t: The flow's time; by default its end.
        """
        return self._joined(self._evaluator.stream_log_prob(self._read(table), t))

    def derivatives(self, table: Any, *, t: float | None = None) -> Derivatives:
        """Return each row's log-density with its derivatives, or NaN if the solver fails.

        Args:
            table: Rows with the run's columns and context columns.
            t: The flow's time; by default its end.
        """
        parts = self._evaluator.stream_derivatives(self._read(table), t)
        return Derivatives(*map(self._joined, zip(*parts, strict=True)))

    def evaluate(self, table: Any = None) -> dict[str, Any]:
        """Return `mean_log_prob`, `standard_error` and `rows`, by default of the held-out rows.

        Rows are weighted as in training, if the table has that column. Without a table, a run that
        solves an equation gives the errors of its solution instead.

        Args:
            table: Rows with the run's columns and context columns.
        """
        if table is None:
            if not is_well_formed(self.metrics):
                raise layout.unusable(self.folder / layout.METRICS)
            if result := held_out_result(self.metrics):
                return result
            if self.config.get("data", True) is None:
                raise InputError(
                    f"{self.folder} did not finish, so its solution was not measured; "
                    f"train it again with {option('resume', True)}."
                )
            raise InputError(f"{self.folder} has no held-out figure; give a table to evaluate.")
        table, columns = self._read(table), self._columns
        parts = self._evaluator.stream_log_prob(table)
        columns.check_bounds(table)
        weights = columns.weights_in(table)
        if weights is None and columns.weights is not None:
            notify(
                f"{table.source} has no {quoted(columns.weights.name)}, so its rows count alike."
            )
        result = summarise(parts, table.source, table.row_name, weights)
        return result | self._evaluator.bits(result)

    def sample(
        self,
        n: int,
        *,
        t: float | None = None,
        context: Any = None,
        generator: torch.Generator | None = None,
        quantize: bool = False,
    ) -> pd.DataFrame:
        """Draw new rows, as a data frame: the columns of any `context`, then the modelled ones.

        Args:
            n: How many; with a `context`, how many for each of its rows in turn.
            t: The flow's time; by default its end.
            context: A table with a conditional run's context columns, or one row of them.
            generator: The source of randomness.
            quantize: Whether dequantised columns go back to the grid that they had in the table.
        """
        if quantize:
            self._evaluator.check_grids()
        table = None if context is None else self._read(context)
        parts = self._evaluator.stream_samples(n, table, t, generator)
        rows = int(n) * (1 if table is None else len(table))
        require_memory(16 * rows * len(self.columns), f"{rows:,} samples", "draw fewer at a time")
        points = torch.cat(list(parts)).numpy()
        drawn = pd.DataFrame(points, columns=self.columns)
        if quantize:
            drawn = pd.DataFrame(
                dict(zip(self.columns, self._columns.quantized(points), strict=True))
            )
        if table is None:
            return drawn
        given = self._context_frame(table).iloc[np.arange(rows) // n]
        return pd.concat([given.reset_index(drop=True), drawn], axis=1)

    def _joined(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat(list(parts)).to(self._device)

    def _context_frame(self, table: Table) -> pd.DataFrame:
        """Return the columns that go beside samples, with numbers for a numeric context's text."""
        columns, parts = self._columns, []
        numeric = columns.positions(table, [c.name for c in columns.context if c.kind == "number"])
        for index in columns.beside_samples(table):
            values = pd.Series(table.values(index)).reset_index(drop=True)
            if index in numeric and not pd.api.types.is_numeric_dtype(values):
                values = pd.Series(table.numbers(index))
            parts.append(values.rename(columns.names_in(table)[index]))
        return pd.concat(parts, axis=1)

    def _read(self, table: Any) -> Table:
        """Read a table. A series is one row if it is indexed by names, and otherwise a column."""
        if isinstance(table, pd.Series) and {*table.index} & {*self.columns, *self.context_columns}:
            table = table.to_frame().T.infer_objects()
        return read_table(table, shape=self._saved.manifest.model.shape)

    def __repr__(self) -> str:
        given = f", context_columns={self.context_columns}" if self.context_columns else ""
        return f"Run({str(self.folder)!r}, columns={self.columns}{given})"

    def __str__(self) -> str:
        return describe_run(self.folder, self._saved.manifest, self.metrics)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # what a notebook shows

    @cached_property
    def _evaluator(self) -> TableEvaluator:
        return evaluator_of(self)


def _record(path: Path, read: Callable[[Path], Record], empty: Callable[[], Record]) -> Record:
    """Read one of the files that the density does not need."""
    try:
        with layout.reading(path):
            return read(path)
    except (InputError, OSError):
        notify(f"{layout.unusable(path)} The density does not need it.")
        return empty()


def _read_config(path: Path) -> dict[str, Any]:
    return anchor_paths(dict(yaml.safe_load(path.read_bytes())), path.parent.resolve())


def _read_metrics(path: Path) -> dict[str, Any]:
    if not is_well_formed(metrics := dict(json.loads(path.read_bytes()))):
        notify(f"{layout.unusable(path)} The density does not need it.")
    return metrics


def _read_log(path: Path) -> pd.DataFrame:
    return pd.read_csv(path).astype({"step": int, "training_loss": float, "validation_loss": float})


def saved_flow(run: Run) -> SavedFlow:
    """Return a run's manifest and saved weights, on the device where it solves.

    Changes to `run.flow` do not reach them.
    """
    return run._saved


def saved_arrays(run: Run) -> dict[str, np.ndarray]:
    """Return the arrays that a run keeps for its figure."""
    with layout.reading(run.folder / layout.DATA) as path:
        return safetensors.numpy.load(layout.verified_bytes(path, run._saved.manifest))


def evaluator_of(run: Run) -> TableEvaluator:
    """Return a new evaluator of a run's saved weights, in float64.

    A run that was trained in float32 moves its samples in that, to within 1e-3 of their spread.
    """
    saved, sampler = run._saved, None
    if saved.manifest.dtype == "float32":
        sampler = saved.flow(fused=True)
        sampler.transform, solver = None, sampler.solver
        sampler.solver = replace(solver, rtol=10 * solver.rtol, atol=10 * solver.atol)
    return TableEvaluator(saved.flow("float64", fused=True), run._columns, sampler)


def load(
    folder: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    base: Distribution | str | None = None,
    field: Field = None,
) -> CNF:
    """Return a run's flow, in the table's units, with a converged solver and the exact trace.

    Args:
        folder: The folder that `cnf.train` wrote.
        device: Where the flow is put: `cpu`, `cuda`, `cuda:N` or `auto`.
        base: The user's own base distribution, or its `file.py:name`, for a run that has one.
        field: The user's own field, for a run that has one: a module, whose copy gets the weights,
            or its class or `file.py:name`, which is built as it was in training.

    Raises:
        InputError: If the folder is no run, or its manifest or weights are missing or damaged.
    """
    return read_flow(folder, device, base, field).flow()
