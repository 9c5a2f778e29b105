"""A table's columns, kept as they were given and converted to numbers or text on request."""

import copy
import re
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cnf.data import cells as cell_text
from cnf.data.options import decimal_named, to_set
from cnf.errors import InputError, listing, quoted, suggestion

BLOCK_ROWS = 1024
SAMPLE_RECORDS = 300
_ROWS_NAMED = 5
_MOST_BYTES_IN_MEMORY = 2**22


class ScratchFile(tempfile.SpooledTemporaryFile[bytes]):
    """A temporary file that stays in memory up to a few MB, and closes with its last user."""

    def __init__(self) -> None:
        super().__init__(_MOST_BYTES_IN_MEMORY)

    def __del__(self) -> None:
        self.close()


class StoredColumn:
    """A column that is kept in a scratch file, a block of rows at a time, and read by slicing.

    `decode` turns consecutive blocks into the values of a slice of their rows.
    """

    def __init__(self, file: ScratchFile, decode: Callable[[list[bytes], slice], Any]) -> None:
        self._file, self._decode = file, decode
        self._offsets, self._sizes, self._edges = array("q"), array("q"), array("q", [0])

    def __len__(self) -> int:
        return self._edges[-1]

    def append(self, rows: int, block: bytes) -> None:
        self._offsets.append(self._file.seek(0, 2))
        self._sizes.append(self._file.write(block))
        self._edges.append(len(self) + rows)

    def __getitem__(self, rows: slice) -> Any:
        first, blocks = bisect_right(self._edges, rows.start) - 1, []
        for index in range(first, bisect_left(self._edges, rows.stop)):
            self._file.seek(self._offsets[index])
            blocks.append(self._file.read(self._sizes[index]))
        above = self._edges[first]
        return self._decode(blocks, slice(rows.start - above, rows.stop - above))


class Table:
    """A table of cells as they were given, which become numbers or categories on request.

    Work on a whole column goes part by part, so that only its result grows with the table.

    Args:
        source: What messages call the table.
        columns: The cells, column by column.
        names: The header, or None without one.
        decimal: The decimal mark that the user stated. Otherwise it is detected for each column.
        margin: How many empty columns were left out before the first. They still count when
            columns go by their place.
        lines: Each row's number in its text file or sheet, where a header was looked for.
        unit: What messages call such a number: line or row.
    """

    def __init__(
        self,
        source: str,
        columns: Sequence[pd.Series | StoredColumn],
        *,
        names: list[str] | None,
        decimal: str | None = None,
        margin: int = 0,
        lines: Sequence[int] | StoredColumn | None = None,
        unit: str = "row",
    ) -> None:
        self.source, self.has_header = source, names is not None
        self.headings = names or [""] * len(columns)
        given = [""] * margin + self.headings
        defaults = cell_text.numbered_names(len(given))
        names = [name.strip() or default for name, default in zip(given, defaults, strict=True)]
        self.margin, self.names = names[:margin], names[margin:]
        self._columns = [c.iloc if isinstance(c, pd.Series) else c for c in columns]
        self._lines, self._unit = lines, unit
        self._stated_decimal = None if decimal is None else decimal_named(decimal)
        self._rows: range | np.ndarray = range(len(columns[0]))
        self._decimals: dict[int, str] = {}
        self._whole: Table | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: slice | np.ndarray) -> "Table":
        """Return a view of some rows, in rising order, with their names and decimal marks."""
        part = copy.copy(self)
        part._rows = self._rows[rows] if isinstance(rows, slice) else np.asarray(self._rows)[rows]
        part._whole = self._whole or self
        return part

    def parts(self) -> Iterator["Table"]:
        """Yield consecutive views of `BLOCK_ROWS` rows."""
        for start in range(0, len(self), BLOCK_ROWS):
            yield self.take(slice(start, start + BLOCK_ROWS))

    def row_name(self, row: int) -> str:
        at = int(self._rows[row])
        return f"{self._unit} {at + 1 if self._lines is None else self._lines[at : at + 1][0]}"

    def row_names(self, rows: np.ndarray) -> str:
        return listing(map(self.row_name, rows[:_ROWS_NAMED]), _ROWS_NAMED, len(rows))

    def place(self, row: int, column: int) -> str:
        return f"{self.source}, {self.row_name(row)}, column {quoted(self.names[column])}"

    def index(self, name: str, wanted_by: str) -> int:
        """Return the position of the one column called `name`."""
        found = cell_text.find_label(name, self.names)
        if not found:
            raise InputError(
                f"{self.source} has no column {quoted(name)}, which {wanted_by}; "
                + suggestion(name, self.names)
            )
        if len(found) > 1:
            raise repeated_name(self.source, name, len(found))
        return found[0]

    def values(self, column: int) -> list[str] | pd.Series:
        """Return a column as it was given: the text of a text file, or else typed values."""
        rows = self._rows
        values = self._columns[column][rows[0] : rows[-1] + 1]
        if len(values) == len(rows):
            return values
        return cell_text.pick(values, np.asarray(rows) - rows[0])

    def text(self, column: int) -> list[str]:
        """Return a column as text, with an empty string for a null."""
        try:
            return cell_text.as_text(self.values(column))
        except OverflowError:
            raise InputError(
                f"{self.source}: column {quoted(self.names[column])} has a date outside the years "
                "1 to 9999; correct it, or save the column as text."
            ) from None

    def check_dates(self, column: int) -> None:
        """Refuse a typed column with a date or a duration that Python cannot hold."""
        if re.search("date|time|duration", str(self._dtype(column))):
            for part in self.parts():
                part.text(column)

    def cell(self, row: int, column: int) -> str:
        return self.take(slice(row, row + 1)).text(column)[0]

    def missing(self, column: int, is_text: bool | None = None) -> np.ndarray:
        """Mark the cells without a value. Among text, NA or none is a category like any other."""
        if self._is_typed_number(column):
            return np.isnan(self.parsed(column))
        is_text = self.is_text(column) if is_text is None else is_text
        lacks = (lambda cell: not cell.strip()) if is_text else cell_text.is_missing
        cells = (cell for part in self.parts() for cell in part.text(column))
        return np.fromiter(map(lacks, cells), bool, len(self))

    def is_text(self, column: int) -> bool:
        """Whether a column holds categories, and not numbers with a few mistakes among them."""
        if isinstance(self._dtype(column), pd.CategoricalDtype):
            return True
        if self._is_typed_number(column):
            return False
        lead, unread = 0, len(self)
        for part in self.parts():
            lead += cell_text.lead_of_numbers(part.text(column))
            unread -= len(part)
            if abs(lead) > unread:  # the rest cannot turn the vote
                break
        return lead < 0

    def parsed(self, column: int) -> np.ndarray:
        """Return a column in float64, with NaN for each cell that is not a number."""
        if len(self) > BLOCK_ROWS:
            return np.concatenate([part.parsed(column) for part in self.parts()])
        given = self.values(column)
        if not isinstance(given, list) and pd.api.types.is_any_real_numeric_dtype(given.dtype):
            return given.to_numpy(np.float64, na_value=np.nan)
        values = cell_text.parse_numbers(cell_text.as_text(given), self._decimal_of(column))
        if not isinstance(given, list):  # a decimal mark applies to text, not to numbers among it
            for row, value in enumerate(given):
                if isinstance(value, float | np.floating | Decimal):
                    values[row] = value
        return values

    def numbers(self, column: int, alternative: str = "") -> np.ndarray:
        """Return a column in float64, or name its first cell that is not a finite number."""
        values = self.parsed(column)
        bad = np.flatnonzero(~np.isfinite(values))
        if 1 < len(bad) == len(self._whole or self) and self.missing(column).all():
            raise InputError(self.empty_column(column) + alternative + ".")
        if len(bad):
            raise InputError(self.bad_cell(int(bad[0]), column, len(bad) - 1) + alternative + ".")
        return values

    def empty_column(self, column: int) -> str:
        """Return the message for a column without any value, with the remedy."""
        name = quoted(self.names[column])
        return f"{self.source}: column {name} has no value in any row; fill it in"

    def bad_cell(self, row: int, column: int, others: int = 0) -> str:
        """Return the message for an unusable cell: its place, its fault and the remedy."""
        cell = self.cell(row, column)
        remedy = "correct or delete such rows" if others else "correct or delete that row"
        if cell_text.is_missing(cell):
            fault = f"the value is missing ({quoted(cell)})" if cell else "the value is missing"
            remedy = "fill it in, or " + to_set("missing", "to drop", "leave such rows out")
        elif cell.strip().lstrip("+-").casefold() in ("inf", "infinity"):
            fault = f"{quoted(cell)} is not finite"
        elif cell_text.is_number(cell):
            fault = f"{quoted(cell)} is too large, or has another decimal mark than its column"
        else:
            fault = f"{quoted(cell)} is not a number"
            if cell_text.is_accounting_negative(cell):
                remedy = "if such numbers are negative, save them with a minus sign in front"
        if self._rows[row] == 0 and not others and self._lines is not None:
            if not self.has_header:
                remedy += f" (if it names the columns, {to_set('header', 'to say so')})"
            elif not any(cell_text.is_number(self.cell(row, i)) for i in range(len(self.names))):
                remedy = "delete that row if it holds units or a second header"
        more = f" ({others:,} more in this column cannot be used either)" if others else ""
        return f"{self.place(row, column)}: {fault}{more}; {remedy}"

    @property
    def decimal(self) -> str:
        """The decimal mark of the table as a whole."""
        proven = (self._whole or self)._proven_decimals
        return self._stated_decimal or ("," if proven == {","} else ".")

    @cached_property
    def _proven_decimals(self) -> set[str]:
        sample = self.take(slice(SAMPLE_RECORDS))
        columns = (sample._strings(column) for column in range(len(self.names)))
        return {mark for cells in columns for mark in cell_text.proven_decimals(cells)}

    def _dtype(self, column: int) -> object:
        return getattr(self._columns[column][0:1], "dtype", str)

    def _is_typed_number(self, column: int) -> bool:
        return pd.api.types.is_any_real_numeric_dtype(self._dtype(column))

    def _strings(self, column: int) -> list[str]:
        values = self.values(column)
        if isinstance(values, list):
            return values
        if not (pd.api.types.is_string_dtype(values.dtype) or values.dtype == "category"):
            return [""] * len(values)
        return [value if isinstance(value, str) else "" for value in values]

    def _decimal_of(self, column: int) -> str:
        if column not in self._decimals:
            whole = self._whole or self
            self._decimals[column] = self._stated_decimal or whole._find_decimal(column)
        return self._decimals[column]

    def _find_decimal(self, column: int) -> str:
        """Infer a column's decimal mark from its own cells, or else from the other columns'."""
        has_comma = any("," in "".join(part._strings(column)) for part in self.parts())
        if not has_comma and "," not in self._proven_decimals:
            return "."
        for part in self.parts():
            if marks := cell_text.proven_decimals(part._strings(column)):
                return Counter(marks).most_common(1)[0][0]
        if has_comma and len(self._proven_decimals) == 1:
            return self.decimal
        for part in self.parts():
            row = cell_text.first_ambiguous(part._strings(column), "," if has_comma else ".")
            if row is not None:
                raise InputError(
                    f"{part.place(row, column)}: the mark in {quoted(part.cell(row, column))} "
                    f"could set off decimals or thousands; "
                    f"{to_set('decimal', 'to point or comma')}."
                )
        return "."


def repeated_name(source: str, name: str, count: int) -> InputError:
    """Return the error for several columns of one name."""
    return InputError(f"{source} has {count} columns called {quoted(name)}; rename all but one.")
