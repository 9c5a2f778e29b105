"""Excel workbooks, through the extra `excel`."""

import datetime
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from numbers import Integral, Real
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from cnf.data.cells import find_label, is_formula, is_number
from cnf.data.dialect import SAMPLE_RECORDS, Record, TableFormat, decimal_named, setting
from cnf.data.layout import Layout, refuse_totals
from cnf.data.storage import FrameCells
from cnf.data.table import Table
from cnf.errors import InputError, import_extra, listing, notify, quoted, suggestion

MOST_ROWS, MOST_COLUMNS = 2**20 - 1, 2**14
_MOST_CHARACTERS = 2**15 - 1


def read_workbook(file: IO[bytes], name: str, form: TableFormat) -> Table:
    """Read one sheet, whose cells keep their types. A formula gives the value last saved for it."""
    openpyxl = import_extra("openpyxl", "excel", f"Reading {name}")
    with _damage_named(name), closing(openpyxl.load_workbook(file, True, data_only=True)) as book:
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
    names = layout.names or [""] * len(used)
    kept = [i for i in frame if names[i].strip() or frame[i].map(_is_filled).any()]  # not a title's
    table = Table(
        name,
        FrameCells(pd.DataFrame({i: _typed(frame[i]) for i in kept}), numbers),
        names=None if layout.names is None else [names[i] for i in kept],
        decimal=None if form.decimal is None else decimal_named(form.decimal),
    )
    refuse_totals(table)
    return table


def _typed(column: pd.Series) -> pd.Series:
    kind = pd.api.types.infer_dtype(column)
    if kind in ("floating", "mixed-integer-float"):
        return column.astype(np.float64)
    return column.convert_dtypes() if kind in ("integer", "boolean", "datetime") else column


@contextmanager
def _damage_named(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{name} is a damaged workbook; save it again.") from error


def _chosen_sheet(sheets: list[Any], name: str, wanted: str | None) -> Any:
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
        f"set {setting('sheet')}, to one of them."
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


def write_workbook(path: Path, names: list[str], parts: Iterable[Sequence[Any]]) -> None:
    """Write parts, each a list of columns, to one sheet. No cell becomes a formula."""
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Table")
    sheet.freeze_panes = "A2"
    rows = (row for columns in parts for row in zip(*columns, strict=True))
    with closing(sheet):
        for row in chain([names], rows):
            sheet.append([_cell(sheet, value) for value in row])
    book.save(path)


def _cell(sheet: Any, value: Any) -> Any:
    """Keep a value's type if a sheet can hold it, and otherwise write it as text."""
    if (pd.api.types.is_scalar(value) and pd.isna(value)) or (isinstance(value, str) and not value):
        return None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        fits = abs(int(value)) < 10**15  # a spreadsheet rounds longer ones
    elif isinstance(value, datetime.date | datetime.time):
        fits = getattr(value, "tzinfo", None) is None
    else:
        fits = isinstance(value, Real) and math.isfinite(value)
    return value if fits else _text_cell(sheet, str(value))


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    text = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"The text {quoted(text)} is too long for a workbook's cell; use .csv.")
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"
    if is_formula(text):
        cell.quotePrefix = True  # so that it stays text when it is edited, too
    return cell
