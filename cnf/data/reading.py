"""The one way in for tables: files of any format, arrays, tensors and data frames."""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pandas as pd

from cnf.data.delimited import parse_delimited
from cnf.data.dialect import TableFormat, setting
from cnf.data.files import expanded, first_bytes, opened, read_lines
from cnf.data.memory import require_memory
from cnf.data.parquet import read_parquet
from cnf.data.storage import FrameCells
from cnf.data.table import Table
from cnf.data.workbooks import read_workbook
from cnf.errors import InputError, listing

_UNREAD_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "an Arrow file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}
_SMALLER = "use fewer of its rows or columns"


def read_table(source: Any, form: TableFormat | None = None, *, bytes_per_cell: int = 0) -> Table:
    """Read a path, a data frame, an array, a tensor or a mapping from names to columns.

    A file is refused early if the caller's `bytes_per_cell` could not fit in memory.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        path = expanded(source)
        with opened(path) as file:
            reader = _FileReader(str(path), form or TableFormat(), bytes_per_cell)
            return reader.read(file, path.stat().st_size)
    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(source), "the data frame")
    if isinstance(source, Mapping):
        return _from_columns(source, "the table")
    if hasattr(source, "column_names") or hasattr(source, "get_columns"):  # Arrow's, or Polars'
        names = getattr(source, "column_names", None) or source.columns
        return _from_columns({name: source[name] for name in names}, "the table")
    return _from_array(source, "the array")


@dataclass(frozen=True)
class _FileReader:
    """Tells formats apart by their content, since names are often wrong."""

    name: str
    form: TableFormat
    bytes_per_cell: int

    def read(self, file: IO[bytes], size: int) -> Table:
        start, name = first_bytes(file), self.name
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(file) as archive:
                return self._read_archive(file, archive)
        if self.form.sheet is not None:
            raise InputError(f"{name} is not an .xlsx workbook; leave out {setting('sheet')}.")
        if start.startswith(b"\x93NUMPY"):
            require_memory(size, name, _SMALLER)
            return _read_numpy(file, name)
        if start.startswith(b"PAR1\x15"):
            return read_parquet(file, name, self._require)
        for magic, kind in _UNREAD_FORMATS.items():
            if start.startswith(magic):
                raise InputError(
                    f"{name} is {kind}; save it as CSV, .xlsx or Parquet, or pass a data frame "
                    "in Python."
                )
        return self._read_text(file, size)

    def _read_text(self, file: IO[bytes], size: int) -> Table:
        def watch(cells: int) -> None:
            self._require(cells * max(1, size / file.tell()))  # the rest is like what was read

        return read_lines(
            file,
            self.name,
            self.form.encoding,
            lambda lines: parse_delimited(lines, self.name, self.form, watch),
        )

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
                return read_workbook(file, self.name, self.form)
            return _read_numpy(file, self.name)
        if len(members) == 1 and not members[0].flag_bits & 1:  # not encrypted
            with archive.open(members[0]) as member:
                return self._read_text(member, size)
        raise InputError(
            f"{self.name} is an archive of {listing(names, 3)}; unpack its table, or save it as "
            "CSV or .xlsx."
        )

    def _require(self, cells: float) -> None:
        require_memory(cells * self.bytes_per_cell, self.name, _SMALLER)


def _read_numpy(file: IO[bytes], name: str) -> Table:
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
            return _from_array(only, name)
    return _from_columns(arrays, name)


def _from_columns(columns: Mapping[Any, Any], name: str) -> Table:
    arrays = {key: _as_array(column, name) for key, column in columns.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        found = listing(f"{key} {array.shape}" for key, array in arrays.items())
        raise InputError(
            f"{name} holds {found}; give one array of rows, or columns of equal length."
        )
    return _from_frame(pd.DataFrame(arrays, copy=False), name)


def _from_array(source: Any, name: str) -> Table:
    array = _as_array(source, name)
    if array.ndim not in (1, 2) or (array.dtype.names and array.ndim != 1):
        raise InputError(f"{name} has shape {array.shape}; reshape it to (rows, columns).")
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
    if frame.empty:
        raise InputError(f"{name} is empty, with shape {frame.shape}; give it rows and columns.")
    unnamed = list(frame.columns) == list(range(frame.shape[1]))
    names = None if unnamed else [str(column) for column in frame.columns]
    return Table(name, FrameCells(frame), names=names)
