"""Writing results part by part, after the columns of the table that they belong to."""

import bz2
import csv
import gzip
import itertools
import lzma
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import pandas as pd

from cnf.data import workbooks
from cnf.data.cells import as_spreadsheet_text, as_text, find_label, label, parse_numbers
from cnf.data.files import atomic_write
from cnf.data.parquet import write_parquet
from cnf.data.table import Table
from cnf.errors import InputError, import_extra, notify

Values: TypeAlias = list[str] | np.ndarray | pd.Series

_TYPED_FORMATS = {".xlsx": ("openpyxl", "excel"), ".parquet": ("pyarrow.parquet", "parquet")}
_OTHER_FORMATS = {
    ".npy",
    ".npz",
    ".xls",
    ".xlsm",
    ".ods",
    ".json",
    ".h5",
    ".pt",
    ".feather",
    ".zip",
}
_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def check_writable(path: Path, *, overwrite: bool, rows: int = 0) -> None:
    """Refuse an output path before any work is done for it."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"Cannot write {path}; use .csv, .tsv, .csv.gz, .parquet or .xlsx.")
    if suffix in _TYPED_FORMATS:
        import_extra(*_TYPED_FORMATS[suffix], f"Writing {path}")
    if suffix == ".xlsx" and rows > workbooks.MOST_ROWS:
        raise InputError(f"A sheet cannot hold {rows:,} rows; use .csv or .parquet.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; give --out the name of one.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another --out, or pass --overwrite.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write inside {folder}; choose another --out.")


def write_table(
    path: Path,
    given: Sequence[str],
    results: Sequence[str],
    parts: Iterable[Sequence[Values]],
    *,
    decimal: str = ".",
    overwrite: bool = False,
) -> None:
    """Write the columns named in `given` and `results`, which each part holds in that order.

    With a decimal comma the separator is a semicolon, as spreadsheets then expect.
    """
    names, suffix = list(given), path.suffix.lower()
    if suffix == ".parquet":  # whose readers cannot tell two columns of a name apart
        names, results = [], [*given, *results]
    for name in results:
        names.append(_unused_name(name, names))
    if suffix == ".xlsx" and len(names) > workbooks.MOST_COLUMNS:
        raise InputError(f"A sheet cannot hold {len(names):,} columns; use .csv or .parquet.")
    check_writable(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch:
        if suffix == ".parquet":
            write_parquet(scratch, names, parts)
        elif suffix == ".xlsx":
            workbooks.write_workbook(scratch, names, parts)
        else:
            tabs = ".tsv" in map(str.lower, path.suffixes[-2:])
            separator = "\t" if tabs else ";" if decimal == "," else ","
            opener = _COMPRESSED.get(suffix, open)
            with opener(scratch, "wt", encoding="utf-8", newline="") as file:
                _write_text(file, names, parts, separator, decimal)
        check_writable(path, overwrite=overwrite)  # it may have appeared during a long solve


class PassedColumns:
    """The input's columns on their way to `path`, where text stays text.

    A format with types gets numbers for the columns that the run reads as `numeric`, and for those
    whose text a number would give back exactly.
    """

    def __init__(
        self, table: Table, columns: Iterable[int], numeric: Collection[int], path: Path
    ) -> None:
        self._columns, self._numeric = list(columns), numeric
        self._exact: dict[int, str | None] = {}
        if path.suffix.lower() in _TYPED_FORMATS:
            first = table.take(slice(1))
            text = [column for column in self._columns if isinstance(first.values(column), list)]
            self._exact = {column: _exact_type(table, column) for column in text}

    def of(self, part: Table) -> Iterator[list[str] | pd.Series]:
        for column in self._columns:
            if column in self._exact and column in self._numeric:
                yield pd.Series(part.numbers(column), dtype=self._exact[column] or "float64")
            elif kind := self._exact.get(column):
                yield pd.Series(parse_numbers(part.text(column), "."), dtype=kind)
            else:
                yield part.values(column)


def _exact_type(table: Table, column: int) -> str | None:
    kind = "Int64"
    for part in table.parts():
        for cell in filter(None, part.text(column)):
            if re.fullmatch(r"0|-?[1-9][0-9]{0,14}", cell):
                continue
            plain = table.decimal == "." and re.fullmatch(r"-?\d+(\.\d+)?(e[+-]\d+)?", cell)
            if not plain or repr(float(cell)) != cell:
                return None
            kind = "float64"
    return kind


def _write_text(
    file: IO[str], names: list[str], parts: Iterable[Sequence[Values]], separator: str, decimal: str
) -> None:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerow(map(as_spreadsheet_text, names))
    for columns in parts:
        writer.writerows(zip(*(_cells(values, decimal) for values in columns), strict=True))


def _cells(values: Values, decimal: str) -> Iterable[str]:
    if isinstance(values, list) or not pd.api.types.is_float_dtype(values.dtype):
        return map(as_spreadsheet_text, as_text(values))
    numbers = pd.Series(values).to_numpy(np.float64, na_value=np.nan).tolist()
    return ("" if text == "nan" else text.replace(".", decimal) for text in map(repr, numbers))


def _unused_name(name: str, taken: list[str]) -> str:
    if label(name) not in map(label, taken):
        return name
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    unused = next(other for other in numbered if not find_label(other, taken))
    notify(f"The table already has a column {name!r}, so the new one is called {unused!r}.")
    return unused
