"""Parquet files, through the extra `parquet`."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd

from cnf.data.cells import as_text
from cnf.errors import InputError, import_extra

_GROUP_BYTES = 2**23


def read_parquet(file: IO[bytes], name: str, watch: Callable[[int], None]) -> pd.DataFrame:
    """Return the columns in their Arrow types. `watch` hears their size before they are read."""
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {name}")
    import pyarrow as pa

    try:
        source = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16)
        watch(source.metadata.num_rows * source.metadata.num_columns)
        table = pa.Table.from_batches(source.iter_batches(use_threads=False), source.schema_arrow)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file; save it again.") from error
    pandas_index = re.compile(r"__index_level_\d+__")
    kept = [i for i, column in enumerate(table.column_names) if not pandas_index.fullmatch(column)]
    return table.select(kept).to_pandas(
        ignore_metadata=True,
        types_mapper=lambda kind: None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind),
    )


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
