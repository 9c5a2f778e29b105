"""A table as it was given, whose columns become numbers or categories only when asked."""

from collections import Counter
from functools import cached_property

import numpy as np
import pandas as pd

from cnf.data import cells as cell_text
from cnf.data.dialect import SAMPLE_RECORDS, setting
from cnf.errors import InputError, quoted, suggestion


class Table:
    """Cells by position, with the column names and line numbers that messages need.

    `names` is None for a table without a header, and `lines` for one that is not text.
    """

    def __init__(
        self,
        source: str,
        cells: pd.DataFrame,
        *,
        names: list[str] | None,
        lines: np.ndarray | None = None,
        decimal: str | None = None,
    ) -> None:
        self.source, self.cells, self.lines = source, cells, lines
        self.has_header = names is not None
        self.headings = names or [""] * cells.shape[1]
        self.names = [name.strip() or f"x{i + 1}" for i, name in enumerate(self.headings)]
        self._stated_decimal = decimal

    def __len__(self) -> int:
        return len(self.cells)

    def row_name(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def row_names(self, rows: np.ndarray, limit: int = 5) -> str:
        rest = f" and {len(rows) - limit:,} more" if len(rows) > limit else ""
        return ", ".join(map(self.row_name, rows[:limit])) + rest

    def missing(self, column: int) -> np.ndarray:
        return np.array([cell_text.is_missing(cell) for cell in self.text(column)])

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
            raise InputError(
                f"{self.source} has {len(found)} columns called {quoted(name)}; rename all but one."
            )
        return found[0]

    def text(self, column: int) -> list[str]:
        values = self.cells.iloc[:, column]
        if self.lines is not None:
            return values.tolist()
        return ["" if gap else str(v) for v, gap in zip(values, values.isna(), strict=True)]

    def is_text(self, column: int) -> bool:
        """Whether a column holds categories, and not numbers with a few mistakes among them."""
        if isinstance(self.cells.dtypes.iloc[column], pd.CategoricalDtype):
            return True
        if self._is_typed_number(column):
            return False
        present = [cell for cell in self.text(column) if not cell_text.is_missing(cell)]
        return 2 * sum(map(cell_text.is_number, present)) < len(present)

    def numbers(self, column: int, alternative: str = "") -> np.ndarray:
        """Return a column in float64, or name its first cell that is not a finite number."""
        if self._is_typed_number(column):
            values = self.cells.iloc[:, column].to_numpy(np.float64, na_value=np.nan)
        else:
            text = self.text(column)
            values = cell_text.parse_numbers(text, self._decimal_of(column, text))
        bad = np.flatnonzero(~np.isfinite(values))
        if len(bad):
            raise InputError(self._bad_cell(int(bad[0]), column, len(bad) - 1) + alternative + ".")
        return values

    @property
    def decimal(self) -> str:
        """The decimal mark of the table as a whole."""
        return self._stated_decimal or ("," if self._proven_decimals == {","} else ".")

    @cached_property
    def _proven_decimals(self) -> set[str]:
        sample = self.cells.head(SAMPLE_RECORDS).to_numpy().ravel()
        return set(cell_text.proven_decimals(cell for cell in sample if isinstance(cell, str)))

    def _is_typed_number(self, column: int) -> bool:
        return pd.api.types.is_any_real_numeric_dtype(self.cells.dtypes.iloc[column])

    def _decimal_of(self, column: int, text: list[str]) -> str:
        """Let the column's own cells settle its decimal mark, or else the other columns'."""
        if self._stated_decimal:
            return self._stated_decimal
        has_comma = any("," in cell for cell in text)
        if not has_comma and "," not in self._proven_decimals:
            return "."
        if marks := cell_text.proven_decimals(text):
            return Counter(marks).most_common(1)[0][0]
        if has_comma and len(self._proven_decimals) == 1:
            return self.decimal
        row = cell_text.first_ambiguous(text, "," if has_comma else ".")
        if row is None:
            return "."
        raise InputError(
            f"{self.place(row, column)}: the mark in {quoted(text[row])} could set off decimals "
            f"or thousands; set {setting('decimal')}, to point or comma."
        )

    def _bad_cell(self, row: int, column: int, others: int) -> str:
        cell = self.text(column)[row]
        remedy = "correct or delete such rows" if others else "correct or delete that row"
        if cell_text.is_missing(cell):
            fault = f"the value is missing ({quoted(cell)})" if cell else "the value is missing"
        elif cell.strip().lstrip("+-").casefold() in ("inf", "infinity"):
            fault = f"{quoted(cell)} is not finite"
        elif cell_text.is_number(cell):
            fault = f"{quoted(cell)} is too large, or has another decimal mark than its column"
        else:
            fault = f"{quoted(cell)} is not a number"
        if row == 0 and not others and self.lines is not None:
            if not self.has_header:
                remedy += " (if it names the columns, set data.header or pass --header)"
            elif not any(map(cell_text.is_number, self.cells.iloc[0])):
                remedy = "delete that row if it holds units or a second header"
        more = f" ({others:,} more in this column cannot be used either)" if others else ""
        return f"{self.place(row, column)}: {fault}{more}; {remedy}"
