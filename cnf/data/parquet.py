"""Parquet files, through the extra `parquet`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd

from cnf.data.cells import as_text
from cnf.data.storage import BLOCK_ROWS, Blocks
from cnf.data.table import Table
from cnf.errors import InputError, import_extra, quoted

_GROUP_BYTES = 2**23
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(file: IO[bytes], name: str, watch: Callable[[int], None]) -> Table:
    """Read a batch at a time. `watch` hears how many cells there are before any is read."""
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {name}")
    import pyarrow as pa

    try:
        source = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16)
        names = [n for n in source.schema_arrow.names if not _PANDAS_INDEX.fullmatch(n)]
        shape = source.metadata.num_rows, len(names)
        if not all(shape):
            raise InputError(f"{name} is empty, with shape {shape}; give it rows and columns.")
        ((column, count),) = Counter(names).most_common(1)
        if count > 1:
            raise InputError(
                f"{name} has {count} columns called {quoted(column)}; rename all but one."
            )
        watch(shape[0] * shape[1])
        return Table(name, _ParquetCells(source, names), names=names)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the system's own failure, such as a full disk
            raise
        raise InputError(f"{name} is a damaged Parquet file; save it again.") from error


class _ParquetCells:
    """Columns in their Arrow types. Categories stay in memory, or each block would repeat them."""

    header_was_sought = False

    def __init__(self, source: Any, names: list[str]) -> None:
        import pyarrow as pa

        self.rows, self.width = source.metadata.num_rows, len(names)
        self._schemas = [pa.schema([field]) for field in map(source.schema_arrow.field, names)]
        self._coded: dict[int, pd.Series] = {}
        for index, (name, schema) in enumerate(zip(names, self._schemas, strict=True)):
            if "dictionary<" in str(schema.types[0]):
                groups = (source.read_row_group(i, [name]) for i in range(source.num_row_groups))
                self._coded[index] = _as_series(pa.concat_tables(groups)[name])
        plain = {index: name for index, name in enumerate(names) if index not in self._coded}
        self._blocks = Blocks()
        for batch in source.iter_batches(BLOCK_ROWS, columns=[*plain.values()], use_threads=False):
            pieces = [
                batch.select([plain[i]]).serialize() if i in plain else b""
                for i in range(self.width)
            ]
            self._blocks.append(len(batch), pieces)

    def read(self, column: int, start: int, stop: int) -> pd.Series:
        import pyarrow as pa

        if column in self._coded:
            return self._coded[column].iloc[start:stop]
        (pieces, wanted), schema = self._blocks.read(column, start, stop), self._schemas[column]
        chunks = [pa.ipc.read_record_batch(piece, schema).column(0) for piece in pieces]
        return _as_series(pa.chunked_array(chunks, schema.types[0])[wanted])

    def row_name(self, row: int) -> str:
        return f"row {row + 1}"


def _as_series(values: Any) -> pd.Series:
    import pyarrow as pa

    if pa.types.is_dictionary(values.type):
        return values.to_pandas()
    return pd.Series(pd.arrays.ArrowExtensionArray(values))


def write_parquet(path: Path, names: list[str], parts: Iterable[Sequence[Any]]) -> None:
    """Write parts, each a list of columns. NaN becomes null."""
    import pyarrow as pa
    from pyarrow import parquet

    def array(values: Any) -> Any:
        if isinstance(values, list) or values.dtype == object:
            return pa.array([cell or None for cell in as_text(values)], pa.string())
        return pa.array(values, from_pandas=True)

    tables = (pa.table(list(map(array, columns)), names) for columns in parts)
    first, waiting, size = next(tables), list[Any](), 0
    with parquet.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            if size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
            waiting.append(table)
            size += table.nbytes
        writer.write_table(pa.concat_tables(waiting))
