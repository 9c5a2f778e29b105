"""A saved run: its flow, its records, and its density on tables."""

import json
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import yaml
from torch import Tensor
from torch.distributions import Distribution

from cnf.data.memory import require_memory
from cnf.data.reading import read_table
from cnf.data.table import BLOCK_ROWS, Table
from cnf.errors import InputError, listing, quoted
from cnf.experiment import folder as layout
from cnf.experiment.config_file import anchor_paths
from cnf.experiment.density import Result, RowDensity, summarise, watched
from cnf.experiment.model import Model, read_model
from cnf.experiment.summary import describe_run, held_out_score
from cnf.flow.model import CNF
from cnf.flow.results import Derivatives


class Run:
    """What `cnf.train` returns and `Run.open` reads back.

    A `table` is a path, a data frame, an array or a tensor. Its columns are matched by name, or by
    position if it has no names. The methods compute in float64, in the table's own units.
    """

    folder: Path
    flow: CNF
    config: dict[str, Any]
    metrics: dict[str, Any]
    history: pd.DataFrame
    _manifest: layout.Manifest
    _model: Model

    @classmethod
    def open(
        cls,
        folder: str | os.PathLike[str],
        device: str | torch.device = "cpu",
        *,
        base: Distribution | None = None,
    ) -> Self:
        """Read a run folder of this release or any earlier one. Nothing in it is executed."""
        run = cls()
        run.folder = Path(folder).expanduser()
        run._model = read_model(run.folder, device, base)
        run._manifest, run.flow = run._model.manifest, run._model.flow()
        with layout.reading(run.folder / layout.CONFIG) as path:
            run.config = anchor_paths(dict(yaml.safe_load(path.read_bytes())), run.folder.resolve())
        with layout.reading(run.folder / layout.METRICS) as path:
            run.metrics = dict(json.loads(path.read_bytes()))
        with layout.reading(run.folder / layout.LOG) as path:
            run.history = pd.read_csv(path)
        return run

    @property
    def columns(self) -> list[str]:
        """The modelled columns, in the order of the flow's coordinates."""
        return self._manifest.columns.names

    @property
    def context_columns(self) -> list[str]:
        return self._manifest.columns.context_names

    def encode(self, table: Any) -> tuple[Tensor, Tensor | None]:
        """Return `x` and `context` as `run.flow` takes them, in its dtype and on its device."""
        table, columns = read_table(table), self._manifest.columns
        points, context = columns.points(table), columns.encode_context(table)
        tensor = RowDensity(self.flow).tensor
        return tensor(points), None if context is None else tensor(context)

    def log_prob(self, table: Any, *, t: float | None = None) -> Tensor:
        """Return each row's log-density: -inf outside the bounds, NaN if the solver fails."""
        return torch.cat(list(self._solved(read_table(table), self._density.log_prob, t)))

    def derivatives(self, table: Any, *, t: float | None = None) -> Derivatives:
        """Return each row's log-density with its derivatives, or NaN if the solver fails."""
        parts = self._solved(read_table(table), self._density.derivatives, t)
        return Derivatives(*map(torch.cat, zip(*parts, strict=True)))

    def evaluate(self, table: Any = None) -> dict[str, Any]:
        """Return `mean_log_prob`, `standard_error` and `rows`, by default of the held-out rows.

        Without a table, a run that solves an equation gives the errors of its solution instead.
        """
        if table is None:
            if score := held_out_score(self.metrics):
                return score
            raise InputError(f"{self.folder} has no held-out figure; give a table to evaluate.")
        table, columns = read_table(table), self._manifest.columns
        parts = self._solved(table, self._density.log_prob, None)
        for column, at in zip(
            columns.modelled, columns.positions(table, self.columns), strict=True
        ):
            for part in () if column.lower is column.upper is None else table.parts():
                if len(outside := column.outside(part.numbers(at))):
                    raise InputError(
                        f"{table.source}, {part.row_name(outside[0])}: {quoted(column.name)} is "
                        f"outside {column.bounds}, where the density is zero and the mean would be "
                        "-inf; correct or delete such rows."
                    )
        return summarise(parts)

    def sample(
        self,
        n: int,
        *,
        t: float | None = None,
        context: Any = None,
        generator: torch.Generator | None = None,
    ) -> pd.DataFrame:
        """Draw `n` rows; with a `context` table, `n` for each of its rows in turn."""
        table = None if context is None else read_table(context)
        parts = self._sampled(n, table, t, generator)
        rows = int(n) * (1 if table is None else len(table))
        require_memory(16 * rows * len(self.columns), f"{rows:,} samples", "draw fewer at a time")
        return pd.DataFrame(torch.cat(list(parts)).cpu().numpy(), columns=self.columns)

    def __repr__(self) -> str:
        given = f", context_columns={self.context_columns}" if self.context_columns else ""
        return f"Run({str(self.folder)!r}, columns={self.columns}{given})"

    def __str__(self) -> str:
        return describe_run(self.folder, self._manifest, self.metrics)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # what a notebook shows

    @cached_property
    def _density(self) -> RowDensity:
        return RowDensity(self._model.flow("float64"))

    def _time(self, t: float | None) -> float | None:
        if t is not None and not 0 <= t <= self.flow.t1:
            raise InputError(
                f"The run spans the times 0 to {self.flow.t1:g}, not {t:g}; choose one."
            )
        return t

    def _solved(
        self, table: Table, solve: Callable[..., Result], t: float | None
    ) -> Iterator[Result]:
        """Check a table now, and return its results part by part as they are asked for."""
        t, columns = self._time(t), self._manifest.columns
        columns.check(table)
        self._density.expect(len(table), derivatives=solve == self._density.derivatives)
        parts = (solve(points, context, t) for points, context in columns.parts(table))
        return watched(parts, len(table), table.source, table.row_name)

    def _sampled(
        self, n: int, table: Table | None, t: float | None, generator: torch.Generator | None
    ) -> Iterator[Tensor]:
        """Check a request now, and return its samples in parts of `BLOCK_ROWS`."""
        if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
            raise InputError(f"Cannot draw {quoted(n)} samples; ask for a whole number above 0.")
        if self.context_columns and table is None:
            raise InputError(
                f"The run is conditional on {listing(map(quoted, self.context_columns))}; "
                "give a table of those columns as --context."
            )
        if table is not None and not self.context_columns:
            raise InputError("The run was trained without context columns; leave --context out.")
        t, total = self._time(t), int(n) * (1 if table is None else len(table))
        encoded = None if table is None else self._manifest.columns.encode_context(table)
        self._density.expect(total)

        def draw(start: int) -> Tensor:
            owners = np.arange(start, min(start + BLOCK_ROWS, total)) // n
            context = None if encoded is None else encoded[owners]
            return self._density.sample(len(owners), context, t, generator)

        parts = map(draw, range(0, total, BLOCK_ROWS))
        return watched(parts, total, "the samples", lambda row: f"number {row + 1}")


def load(
    folder: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    *,
    base: Distribution | None = None,
) -> CNF:
    """Return a run's flow, in the table's units, with a converged solver and the exact trace.

    `base` is needed only by a run that starts from the user's own distribution.
    """
    return read_model(folder, device, base).flow()
