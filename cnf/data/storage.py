"""Where a table's cells are kept: in a data frame, or block by block in a scratch file."""

import tempfile
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pandas as pd

BLOCK_ROWS = 1024
_MOST_BYTES_IN_MEMORY = 2**22


class Cells(Protocol):
    width: int
    header_was_sought: bool

    @property
    def rows(self) -> int: ...

    def read(self, column: int, start: int, stop: int) -> list[str] | pd.Series: ...

    def row_name(self, row: int) -> str: ...


class FrameCells:
    """`numbers` gives each row's number on its sheet, if that is not its position."""

    def __init__(self, frame: pd.DataFrame, numbers: Sequence[int] | None = None) -> None:
        self.rows, self.width = frame.shape
        self._columns = [frame.iloc[:, index] for index in range(self.width)]
        self._numbers, self.header_was_sought = numbers, numbers is not None

    def read(self, column: int, start: int, stop: int) -> pd.Series:
        return self._columns[column].iloc[start:stop]

    def row_name(self, row: int) -> str:
        return f"row {row + 1 if self._numbers is None else self._numbers[row]}"


class Blocks:
    """Blocks of rows, each in pieces of bytes, which go to disk once they outgrow a few MB."""

    def __init__(self) -> None:
        self.rows = 0
        self._first_rows: list[int] = []
        self._offsets: list[np.ndarray] = []
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, rows: int, pieces: Sequence[bytes]) -> None:
        self._offsets.append(np.cumsum([self._file.seek(0, 2), *map(len, pieces)]))
        self._file.write(b"".join(pieces))
        self._first_rows.append(self.rows)
        self.rows += rows

    def read(self, piece: int, start: int, stop: int) -> tuple[list[bytes], slice]:
        """Return a piece of each block that these rows touch, and their place among its rows."""
        first, found = bisect_right(self._first_rows, start) - 1, []
        for offsets in self._offsets[first : bisect_left(self._first_rows, stop)]:
            self._file.seek(offsets[piece])
            found.append(self._file.read(offsets[piece + 1] - offsets[piece]))
        return found, slice(start - self._first_rows[first], stop - self._first_rows[first])


class TextCells:
    """The exact text of a file's cells."""

    header_was_sought = True

    def __init__(self, width: int) -> None:
        self.width, self._blocks = width, Blocks()
        self._kept = range(1, width + 1)  # the line numbers come first

    @property
    def rows(self) -> int:
        return self._blocks.rows

    def append(self, lines: Sequence[int], columns: Sequence[Sequence[str]]) -> None:
        """Add a block of rows. No cell holds a null character."""
        pieces = ["\0".join(cells).encode() for cells in (map(str, lines), *columns)]
        self._blocks.append(len(lines), pieces)

    def keep_columns(self, start: int, stop: int) -> None:
        self._kept, self.width = self._kept[start:stop], stop - start

    def read(self, column: int, start: int, stop: int) -> list[str]:
        return self._read(self._kept[column], start, stop)

    def row_name(self, row: int) -> str:
        return f"line {self._read(0, row, row + 1)[0]}"

    def _read(self, piece: int, start: int, stop: int) -> list[str]:
        pieces, wanted = self._blocks.read(piece, start, stop)
        return b"\0".join(pieces).decode().split("\0")[wanted]
