"""A run's modelled and context columns, and the encoding of any table as its inputs."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from cnf.data.cells import find_label, label
from cnf.data.table import Table
from cnf.errors import InputError, counted, listing, notify, quoted, suggestion

_FAR_CONTEXT = 30


class ModelledColumn(BaseModel):
    """A column whose density is learned, with its optional bounds."""

    name: str
    lower: float | None = None
    upper: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            -math.inf if self.lower is None else self.lower,
            math.inf if self.upper is None else self.upper,
        )

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Return the rows that are not strictly inside the bounds."""
        lower, upper = self.bounds
        return np.flatnonzero((values <= lower) | (values >= upper))


class NumericContext(BaseModel):
    """A numeric context column, which is standardised."""

    kind: Literal["number"] = "number"
    name: str
    mean: float
    scale: float

    @property
    def width(self) -> int:
        return 1

    def encode(self, table: Table, column: int) -> np.ndarray:
        with np.errstate(over="ignore"):  # such a row gets no result, and is named
            return ((table.numbers(column) - self.mean) / self.scale)[:, None]

    def describe(self, encoded: np.ndarray) -> str:
        return f"{self.name} = {self.mean + self.scale * encoded[0]:.4g}"


class CategoricalContext(BaseModel):
    """A categorical context column, which is one-hot encoded."""

    kind: Literal["category"] = "category"
    name: str
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def encode(self, table: Table, column: int) -> np.ndarray:
        encoded, start = np.zeros((len(table), self.width)), 0
        for part in table.parts():
            cells = part.text(column)
            codes = {cell: self._code(cell, cells, part, column) for cell in dict.fromkeys(cells)}
            encoded[np.arange(start, start + len(part)), [codes[cell] for cell in cells]] = 1
            start += len(part)
        return encoded

    def _code(self, cell: str, cells: list[str], table: Table, column: int) -> int:
        found = find_label(cell, self.levels)
        if len(found) == 1:
            return found[0]
        if not label(cell):
            raise InputError(table.bad_cell(cells.index(cell), column) + ".")
        raise InputError(
            f"{table.place(cells.index(cell), column)}: {quoted(cell)} is not a category "
            f"that the run was trained on; {suggestion(label(cell), self.levels)}"
        )

    def describe(self, encoded: np.ndarray) -> str:
        return f"{self.name} = {self.levels[encoded.argmax()]}"


ContextColumn = Annotated[NumericContext | CategoricalContext, Field(discriminator="kind")]


class Columns(BaseModel):
    """A run's columns as run.json stores them. `source` names all of the training table's."""

    source: list[str]
    modelled: list[ModelledColumn]
    context: list[ContextColumn] = []

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.modelled]

    @property
    def context_names(self) -> list[str]:
        return [column.name for column in self.context]

    @property
    def numeric_names(self) -> list[str]:
        return self.names + [column.name for column in self.context if column.kind == "number"]

    @property
    def context_dim(self) -> int:
        return sum(column.width for column in self.context)

    def points(self, table: Table) -> np.ndarray:
        """Return the modelled columns as (rows, dim) in float64."""
        return _numbers(table, self.positions(table, self.names))

    def encode_context(self, table: Table) -> np.ndarray | None:
        """Return (rows, context_dim) in float64, or None for a run without context."""
        return self._encoded(table, self.positions(table, self.context_names))

    def context_as_written(self, table: Table) -> np.ndarray | None:
        """Return `encode_context` without standardising the numbers."""
        plain = {"mean": 0.0, "scale": 1.0}
        context = [c.model_copy(update=plain) if c.kind == "number" else c for c in self.context]
        return self.model_copy(update={"context": context}).encode_context(table)

    def check(self, table: Table) -> None:
        """Refuse a table with an unusable cell, before time is spent on the rows above it."""
        for position in self.positions(table, self.numeric_names):
            if not all(np.isfinite(part.parsed(position)).all() for part in table.parts()):
                table.numbers(position)
        self.check_context(table)

    def check_context(self, table: Table) -> None:
        """Refuse an unusable context, and name values at which the flow can only extrapolate."""
        for column, at in zip(self.context, self.positions(table, self.context_names), strict=True):
            far = [abs(column.encode(part, at)).max(1) > _FAR_CONTEXT for part in table.parts()]
            if len(rows := np.flatnonzero(np.concatenate(far))):
                notify(
                    f"{table.source}: context column {quoted(column.name)} is over {_FAR_CONTEXT} "
                    f"standard deviations from its mean in training ({table.row_names(rows)}), "
                    "where results are extrapolated; look there for a wrong value."
                )

    def parts(self, table: Table) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield the points and the encoded context of each of a table's parts."""
        modelled, given = (self.positions(table, n) for n in (self.names, self.context_names))
        for part in table.parts():
            yield _numbers(part, modelled), self._encoded(part, given)

    def positions(self, table: Table, names: list[str]) -> list[int]:
        """Return where the run's columns of these names are in a table."""
        return [self._locate(table, name) for name in names]

    def beside_samples(self, table: Table) -> list[int]:
        """Return the positions of a table of contexts' columns, but for those that are drawn."""
        names, given = self.names_in(table), self.positions(table, self.context_names)
        drawn = {index for name in self.names for index in find_label(name, names)}
        return [index for index in range(len(names)) if index in given or index not in drawn]

    def describe_context(self, encoded: np.ndarray) -> str:
        """Describe one encoded row of context in the table's own names and units."""
        parts = np.split(encoded, np.cumsum([column.width for column in self.context])[:-1])
        return listing((c.describe(part) for c, part in zip(self.context, parts, strict=True)), 4)

    def names_in(self, table: Table) -> list[str]:
        """Return a table's column names, taking them from training if it has no header."""
        if table.has_header:
            return table.names
        used = [name for name in self.source if name in self.names + self.context_names]
        # An empty first column may be one of the run's, which must not shift the others.
        for skipped in (len(table.margin), 0):
            for layout in (self.source, used, self.context_names):
                if len(layout) == skipped + len(table.names):
                    return layout[skipped:]
        raise InputError(
            f"{table.source} has {counted(len(table.names), 'column')} without names, and the run "
            f"needs {len(used)}; give it {listing(map(quoted, used))} in this order, or a header."
        )

    def _encoded(self, table: Table, positions: list[int]) -> np.ndarray | None:
        pieces = [c.encode(table, at) for c, at in zip(self.context, positions, strict=True)]
        return np.hstack(pieces) if pieces else None

    def _locate(self, table: Table, name: str) -> int:
        names = self.names_in(table)
        if not table.has_header and name in names:
            return names.index(name)
        if not table.has_header and table.margin:
            raise InputError(
                f"{table.source} begins with an empty column and lacks {quoted(name)}, which the "
                "run needs; fill it in, or give the table a header."
            )
        # A column that training knew by another name must never stand in by its letter case.
        others = {label(other) for other in self.source} - {label(name)}
        if all(label(names[index]) in others for index in find_label(name, names)):
            raise InputError(
                f"{table.source} has no column {quoted(name)}, which the run needs; add it, or "
                f"rename one of {listing(map(quoted, names))}."
            )
        return table.index(name, "the run needs")


def _numbers(table: Table, positions: list[int]) -> np.ndarray:
    points = np.empty((len(table), len(positions)))
    for axis, position in enumerate(positions):
        points[:, axis] = table.numbers(position)
    return points
