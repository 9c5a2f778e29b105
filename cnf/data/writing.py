"""Writing results as a text table, after the columns of the table that they belong to."""

import csv
import gzip
import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cnf.data.cells import as_spreadsheet_text, find_label, label
from cnf.data.files import atomic_write
from cnf.errors import InputError, notify

Column = tuple[str, list[str] | np.ndarray]

_OTHER_FORMATS = {".npy", ".npz", ".xlsx", ".xls", ".parquet", ".json", ".h5", ".pt", ".zip"}


def check_writable(path: Path, *, overwrite: bool) -> None:
    """Refuse an output path before any work is done for it."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"Cannot write {path}: tables are written as text; use .csv or .tsv.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; give --out the name of one.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another --out, or pass --overwrite.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write inside {folder}; choose another --out.")


def write_table(
    path: Path,
    given: Sequence[Column],
    results: Sequence[Column],
    *,
    decimal: str = ".",
    overwrite: bool = False,
) -> None:
    """Write the `given` columns, then the `results`, whose numbers read back exactly.

    With a decimal comma the separator is a semicolon, as spreadsheets then expect.
    """
    names = [name for name, _ in given]
    for name, _ in results:
        names.append(_unused_name(name, names))
    suffixes = [suffix.lower() for suffix in path.suffixes]
    separator = "\t" if ".tsv" in suffixes[-2:] else ";" if decimal == "," else ","
    columns = [_cells(values, decimal) for _, values in (*given, *results)]

    check_writable(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    opener = gzip.open if suffixes[-1:] == [".gz"] else open
    with atomic_write(path) as scratch, opener(scratch, "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(map(as_spreadsheet_text, names))
        writer.writerows(zip(*columns, strict=True))


def _cells(values: list[str] | np.ndarray, decimal: str) -> Iterable[str]:
    if isinstance(values, list):
        return map(as_spreadsheet_text, values)
    return ("" if math.isnan(v) else repr(float(v)).replace(".", decimal) for v in values)


def _unused_name(name: str, taken: list[str]) -> str:
    if label(name) not in map(label, taken):
        return name
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    unused = next(other for other in numbered if not find_label(other, taken))
    notify(f"The table already has a column {name!r}, so the new one is called {unused!r}.")
    return unused
