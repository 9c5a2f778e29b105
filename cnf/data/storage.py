"""Where a table's cells are kept: typed, in a data frame, or as the exact text of a file."""

import tempfile
import weakref
from collections.abc import Sequence

import numpy as np
import pandas as pd

BLOCK_ROWS = 1024
_MOST_BYTES_IN_MEMORY = 2**22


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


class TextCells:
    """Blocks of rows, column by column, in a scratch file once they outgrow a few megabytes."""

    header_was_sought = True

    def __init__(self, width: int) -> None:
        self.rows, self.width = 0, width
        self._kept = range(1, width + 1)  # the line numbers come first
        self._offsets: list[np.ndarray] = []
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, lines: Sequence[int], columns: Sequence[Sequence[str]]) -> None:
        """Add `BLOCK_ROWS` rows, or the last few. No cell holds a null character."""
        pieces = ["\0".join(cells).encode() for cells in (map(str, lines), *columns)]
        self._offsets.append(np.cumsum([self._file.seek(0, 2), *map(len, pieces)]))
        self._file.write(b"".join(pieces))
        self.rows += len(lines)

    def keep_columns(self, start: int, stop: int) -> None:
        self._kept, self.width = self._kept[start:stop], stop - start

    def read(self, column: int, start: int, stop: int) -> list[str]:
        return self._read(self._kept[column], start, stop)

    def row_name(self, row: int) -> str:
        return f"line {self._read(0, row, row + 1)[0]}"

    def _read(self, piece: int, start: int, stop: int) -> list[str]:
        first, cells = start // BLOCK_ROWS, []
        for offsets in self._offsets[first : -(-stop // BLOCK_ROWS)]:
            self._file.seek(offsets[piece])
            cells += self._file.read(offsets[piece + 1] - offsets[piece]).decode().split("\0")
        return cells[start - first * BLOCK_ROWS : stop - first * BLOCK_ROWS]
