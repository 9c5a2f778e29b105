"""Reading tables from files of any supported format, arrays, tensors and data frames."""

import math
import os
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np
import pandas as pd

from cnf.data.cells import find_label, is_number
from cnf.data.files import (
    bounded_lines,
    decoded,
    expanded,
    opened,
    refusing_damage,
    refusing_damaged_archive,
)
from cnf.data.layout import Layout, Record, parse_delimited, refuse_totals
from cnf.data.memory import require_memory
from cnf.data.options import TableFormat, setting, to_set
from cnf.data.table import (
    BLOCK_ROWS,
    SAMPLE_RECORDS,
    ScratchFile,
    StoredColumn,
    Table,
    repeated_name,
)
from cnf.errors import InputError, import_extra, listing, notify, quoted, suggestion

Shape = Sequence[int] | None

_UNREAD_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "an Arrow file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_SMALLER = "use fewer of its rows or columns"


def read_table(
    source: Any, form: TableFormat | None = None, *, bytes_per_cell: int = 0, shape: Shape = None
) -> Table:
    """Read a path, a data frame, an array, a tensor, or a mapping of columns or of each row.

    A file is refused early if the caller's `bytes_per_cell` could not fit in memory. An array's
    rows may have the `shape` of a model's points, and are then flattened.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        path = expanded(source)
        with opened(path) as file:
            reader = _FileReader(str(path), form or TableFormat(), bytes_per_cell, shape)
            return reader.read(file, path.stat().st_size)
    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(source), "the data frame")
    if isinstance(source, Mapping):
        return _from_columns(source, "the table")
    if isinstance(source, list | tuple) and source and all(isinstance(r, Mapping) for r in source):
        return _from_frame(pd.DataFrame(list(source)), "the table")
    if hasattr(source, "column_names") or hasattr(source, "get_columns"):  # Arrow's, or Polars'
        names = getattr(source, "column_names", None) or source.columns
        return _from_columns({name: source[name] for name in names}, "the table")
    return _from_array(source, "the array", shape)


@dataclass(frozen=True)
class _FileReader:
    """Reads a file in the format that its first bytes show, since names are often wrong."""

    name: str
    form: TableFormat
    bytes_per_cell: int
    shape: Shape

    def read(self, file: IO[bytes], size: int) -> Table:
        start, name = file.read(8), self.name
        file.seek(0)
        if start.startswith(b"PK\x03\x04"):
            with refusing_damaged_archive(name), zipfile.ZipFile(file) as archive:
                return self._read_archive(file, archive)
        if self.form.sheet is not None:
            raise InputError(f"{name} is not an .xlsx workbook; leave out {setting('sheet')}.")
        if start.startswith(b"\x93NUMPY"):
            require_memory(size, name, _SMALLER)
            return _read_numpy(file, name, self.shape)
        if start.startswith(b"PAR1\x15"):
            return self._read_parquet(file)
        for magic, kind in _UNREAD_FORMATS.items():
            if start.startswith(magic):
                raise InputError(
                    f"{name} is {kind}; save it as CSV, .xlsx or Parquet, or pass a data frame "
                    "in Python."
                )
        return self._read_text(file, size)

    def _read_text(self, file: IO[bytes], size: int) -> Table:
        def require_room(cells: int) -> None:
            self._require(cells * max(1, size / file.tell()))  # the rest is like what was read

        with decoded(file, self.name, self.form.encoding) as text:
            lines = bounded_lines(text, self.name)
            return parse_delimited(lines, self.name, self.form, require_room)

    def _read_parquet(self, file: IO[bytes]) -> Table:
        parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {self.name}")
        with refusing_damage(f"{self.name} is a damaged Parquet file; save it again."):
            source = parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16)
            names = [n for n in source.schema_arrow.names if not _PANDAS_INDEX.fullmatch(n)]
            _refuse_empty((source.metadata.num_rows, len(names)), self.name)
            ((column, count),) = Counter(names).most_common(1)
            if count > 1:
                raise repeated_name(self.name, column, count)
            self._require(source.metadata.num_rows * len(names))
            return Table(self.name, _parquet_columns(source, names), names=names)

    def _read_archive(self, file: IO[bytes], archive: zipfile.ZipFile) -> Table:
        members = [
            member
            for member in archive.infolist()
            if not (member.filename.startswith("__MACOSX") or member.is_dir())
        ]
        names, size = [m.filename for m in members], sum(m.file_size for m in members)
        is_workbook = "xl/workbook.xml" in names
        if is_workbook or all(name.endswith(".npy") for name in names):
            require_memory(size, self.name, _SMALLER)
            file.seek(0)
            if is_workbook:
                return _read_workbook(file, self.name, self.form)
            return _read_numpy(file, self.name, self.shape)
        if len(members) == 1 and not members[0].flag_bits & 1:  # not encrypted
            with archive.open(members[0]) as member:
                return self._read_text(member, size)
        raise InputError(
            f"{self.name} is an archive of {listing(names, 3)}; unpack its table, or save it as "
            "CSV or .xlsx."
        )

    def _require(self, cells: float) -> None:
        require_memory(cells * self.bytes_per_cell, self.name, _SMALLER)


def _parquet_columns(source: Any, names: list[str]) -> list[pd.Series | StoredColumn]:
    """Store columns in their Arrow types. Categories stay in memory, or each block repeats them."""
    import pyarrow as pa

    def decode(schema: Any, blocks: list[bytes], rows: slice) -> pd.Series:
        chunks = [pa.ipc.read_record_batch(block, schema).column(0) for block in blocks]
        return _as_series(pa.chunked_array(chunks, schema.types[0])[rows])

    file, stored, columns = ScratchFile(), {}, []
    for name, field in zip(names, map(source.schema_arrow.field, names), strict=True):
        if "dictionary<" in str(field.type):
            groups = (source.read_row_group(i, [name]) for i in range(source.num_row_groups))
            columns.append(_as_series(pa.concat_tables(groups)[name]))
        else:
            stored[name] = StoredColumn(file, partial(decode, pa.schema([field])))
            columns.append(stored[name])
    for batch in source.iter_batches(BLOCK_ROWS, columns=list(stored), use_threads=False):
        for name, column in stored.items():
            column.append(len(batch), batch.select([name]).serialize())
    return columns


def _as_series(values: Any) -> pd.Series:
    import pyarrow as pa

    if pa.types.is_dictionary(values.type):
        return values.to_pandas()
    if (plain := _without_views(values.type)) != values.type:
        values = pa.array(values.to_pylist(), plain)  # pandas lacks views, and not all can be cast
    return pd.Series(pd.arrays.ArrowExtensionArray(values))


def _without_views(kind: Any) -> Any:
    """Return the Arrow type that holds the same values without a view at any depth."""
    import pyarrow as pa

    stored = getattr(kind, "storage_type", kind)  # of an extension, such as JSON
    if "_view" not in str(stored):
        return kind
    kind = stored
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_without_views(kind.key_type), _without_views(kind.item_type))
    if hasattr(kind, "value_type"):
        return pa.large_list(_without_views(kind.value_type))
    return pa.large_binary() if str(kind) == "binary_view" else pa.large_string()


def _read_workbook(file: IO[bytes], name: str, form: TableFormat) -> Table:
    """Read one sheet, whose cells keep their types. A formula gives the value last saved for it."""
    openpyxl = import_extra("openpyxl", "excel", f"Reading {name}")
    with (
        refusing_damage(f"{name} is a damaged workbook; save it again."),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            sheet = _chosen_sheet(book.worksheets, name, form.sheet)
            name = f"{name}, sheet {quoted(sheet.title)}" if len(book.worksheets) > 1 else name
            rows = {number: row for number, row in _filled_rows(sheet) if number > form.skip_lines}

    used = sorted({i for row in rows.values() for i, value in enumerate(row) if _is_filled(value)})
    for number, row in rows.items():
        rows[number] = [row[i] if i < len(row) else None for i in used]
    records = (Record(n, ["" if v is None else str(v) for v in row]) for n, row in rows.items())
    layout = Layout(records, name, form.header, "row")
    numbers = [record.line for record in layout.rows()]

    frame = pd.DataFrame([rows[number] for number in numbers], dtype=object)
    headings = layout.names or [""] * len(used)
    kept = [i for i in frame if headings[i].strip() or frame[i].map(_is_filled).any()]
    names = None if layout.names is None else [headings[i] for i in kept]
    columns = [_typed(frame[i]) for i in kept]  # without those that only a title filled
    table = Table(name, columns, names=names, decimal=form.decimal, lines=numbers)
    refuse_totals(table)
    return table


def _typed(column: pd.Series) -> pd.Series:
    """Give a sheet's column a numeric, boolean or date type if all its cells have it."""
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "mixed-integer-float"):
        return column.astype(np.float64)
    return column.convert_dtypes() if kind in ("integer", "boolean", "datetime") else column


def _chosen_sheet(sheets: list[Any], name: str, wanted: str | None) -> Any:
    """Return the sheet that the user named, or else the only one that can hold the table."""
    titles = [sheet.title for sheet in sheets]
    if wanted is not None:
        if found := find_label(wanted, titles):
            return sheets[found[0]]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(sheets):
            return sheets[int(wanted) - 1]
        raise InputError(f"{name} has no sheet {quoted(wanted)}; {suggestion(wanted, titles)}")
    filled = [sheet for sheet in sheets if any(_filled_rows(sheet))]
    filled = [sheet for sheet in filled if sheet.sheet_state == "visible"] or filled
    if len(filled) < 2:
        return (filled or sheets)[0]
    if len(numeric := list(filter(_holds_numbers, filled))) == 1:
        notify(
            f"{name}: read sheet {quoted(numeric[0].title)}, as the others begin with text alone."
        )
        return numeric[0]
    raise InputError(
        f"{name} has the sheets {listing(quoted(sheet.title) for sheet in filled)}; "
        f"{to_set('sheet', 'to one of them')}."
    )


def _holds_numbers(sheet: Any) -> bool:
    rows = islice(_filled_rows(sheet), SAMPLE_RECORDS)
    return any(is_number(str(value)) for _, row in rows for value in row)


def _filled_rows(sheet: Any) -> Iterator[tuple[int, Sequence[Any]]]:
    sheet.reset_dimensions()  # some programs state them wrongly, which would cut the table short
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(map(_is_filled, row)):
            yield number, row


def _is_filled(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value.strip())


def _read_numpy(file: IO[bytes], name: str, shape: Shape) -> Table:
    try:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile):
        arrays = {}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(
            f"{name} is damaged or holds Python objects; save it again as an array of numbers."
        )
    if len(arrays) == 1:
        ((key, only),) = arrays.items()
        if only.ndim != 1 or only.dtype.names or key in ("", "arr_0"):
            return _from_array(only, name, shape)
    if not all(array.ndim for array in arrays.values()):
        single = listing(quoted(key) for key, array in arrays.items() if not array.ndim)
        raise InputError(f"{name} holds single values ({single}); save only its columns.")
    return _from_columns(arrays, name)


def _from_columns(columns: Mapping[Any, Any], name: str) -> Table:
    """Read a mapping from names to columns, in which a single value stands for every row."""
    arrays = {key: _as_column(column, name) for key, column in columns.items()}
    shapes = {array.shape for array in arrays.values()} - {()}
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        found = listing(f"{key} {array.shape}" for key, array in arrays.items())
        raise InputError(
            f"{name} holds {found}; give one array of rows, or columns of equal length."
        )
    shape = shapes.pop() if shapes else (1,)
    filled = {key: array if array.ndim else np.full(shape, array) for key, array in arrays.items()}
    return _from_frame(pd.DataFrame(filled, copy=False), name)


def _as_column(source: Any, name: str) -> np.ndarray | pd.Series:
    is_arrow = hasattr(source, "num_chunks") and not hasattr(source.type, "index_type")
    return _as_series(source) if is_arrow else _as_array(source, name)


def _from_array(source: Any, name: str, shape: Shape) -> Table:
    array = _as_array(source, name)
    if shape and [n for n in array.shape[1:] if n != 1] == [n for n in shape if n != 1]:
        array = array.reshape(len(array), math.prod(shape)) if array.ndim > 2 else array
    if array.ndim not in (1, 2) or (array.dtype.names and array.ndim != 1):
        other = f", or to {('rows', *shape)}".replace("'", "") if shape else ""
        raise InputError(f"{name} has shape {array.shape}; reshape it to (rows, columns){other}.")
    return _from_frame(pd.DataFrame(array, copy=False), name)


def _as_array(source: Any, name: str) -> np.ndarray:
    if hasattr(source, "detach"):  # a tensor, recognised without importing torch
        source = source.detach().cpu()
        source = source.double() if source.is_floating_point() else source
    if np.ma.is_masked(source):
        source = source.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(source)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length; give each the same.") from None
    if array.dtype.kind == "S":
        return np.char.decode(array, "latin-1")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_frame(frame: pd.DataFrame, name: str) -> Table:
    _refuse_empty(frame.shape, name)
    unnamed = list(frame.columns) == list(range(frame.shape[1]))
    names = None if unnamed else [str(column) for column in frame.columns]
    return Table(name, [column for _, column in frame.items()], names=names)


def _refuse_empty(shape: tuple[int, int], name: str) -> None:
    if not all(shape):
        raise InputError(f"{name} is empty, with shape {shape}; give it rows and columns.")
