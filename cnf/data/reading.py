"""The one way in for tables: text files, NumPy files, arrays, tensors and data frames."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cnf.data.delimited import parse_delimited
from cnf.data.dialect import TableFormat
from cnf.data.files import decode, read_bytes
from cnf.data.table import Table
from cnf.errors import InputError, listing

_UNREAD_FORMATS = {
    b"PAR1": "a Parquet file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "an Arrow file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
}


def read_table(source: Any, form: TableFormat | None = None) -> Table:
    """Read a path, a data frame, an array, a tensor or a mapping from names to columns."""
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser(), form or TableFormat())
    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(source), "the data frame")
    if isinstance(source, Mapping):
        return _from_columns(source, "the table")
    return _from_array(source, "the array")


def _read_file(path: Path, form: TableFormat) -> Table:
    content, name = read_bytes(path), str(path)
    if content.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return _read_numpy(content, name)
    for magic, kind in _UNREAD_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{name} is {kind}; save it as CSV, or pass a data frame in Python.")
    return parse_delimited(decode(content, name, form.encoding), name, form)


def _read_numpy(content: bytes, name: str) -> Table:
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{name} is damaged or holds Python objects; save it again as an array of numbers."
        ) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{name} is a workbook or a zip archive; save its table as CSV.")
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
    return _from_frame(pd.DataFrame(arrays), name)


def _from_array(source: Any, name: str) -> Table:
    array = _as_array(source, name)
    if array.ndim not in (1, 2) or (array.dtype.names and array.ndim != 1):
        raise InputError(f"{name} has shape {array.shape}; reshape it to (rows, columns).")
    return _from_frame(pd.DataFrame(array), name)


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
    return Table(name, frame, names=None if unnamed else [str(column) for column in frame.columns])
