"""Finding the header and the rows in a text table, among titles, comments and blank lines."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from cnf.data.cells import is_missing, is_number, label
from cnf.data.dialect import (
    SAMPLE_RECORDS,
    Record,
    TableFormat,
    decimal_named,
    detect_separator,
    separator_named,
    setting,
    split_records,
    usual_width,
)
from cnf.data.table import Table
from cnf.errors import InputError, counted, listing, notify, quoted

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


def parse_delimited(text: str, name: str, form: TableFormat) -> Table:
    """Return a table of the exact text of each cell."""
    records, separator = _records(text, name, form)
    width = usual_width(records[:SAMPLE_RECORDS])
    comments = [record for record in records if _is_comment(record, width)]
    body = [record for record in records if not _is_comment(record, width)]
    if not body:
        raise InputError(f"{name} holds only comments; add its rows.")

    header: Record | None
    start = _header_index(body[:SAMPLE_RECORDS], width, name, form.header)
    if start is not None:
        header, titles, rows = body[start], body[:start], body[start + 1 :]
    else:
        header, titles, rows = _commented_header(comments, body[0], width, form.header), [], body
    if not rows:
        raise InputError(f"{name} has a header but no rows; add them, or check the export.")
    if header is None:
        _check_headerless(rows, width, name, separator, form)
    skipped = sorted(r.line for r in titles + comments if header is None or r.line != header.line)
    if skipped:
        notify(f"{name}: skipped the title or comment on line {listing(skipped)}.")

    names = None if header is None else header.cells
    cells = _rectangle(rows, names, width, name)
    _refuse_total(cells, rows[-1], name)
    return Table(
        name,
        cells,
        names=None if names is None else (names + [""] * width)[: cells.shape[1]],
        lines=np.array([row.line for row in rows]),
        decimal=None if form.decimal is None else decimal_named(form.decimal),
    )


def _records(text: str, name: str, form: TableFormat) -> tuple[list[Record], str]:
    text = "".join(text.replace("\0", "").split("\n", form.skip_lines)[form.skip_lines :])
    separator = None if form.separator is None else separator_named(form.separator)
    if declared := re.match(r'"?sep=([^"\n])"?[,;\t ]*(?=\n)', text, re.IGNORECASE):  # Excel's
        separator, text = separator or declared[1], text[declared.end() :]
    separator = separator or detect_separator(text, name)
    records = list(split_records(text, separator, name, first_line=form.skip_lines + 1))
    if not records:
        raise InputError(f"{name} is empty; check the export that wrote it.")
    return records, separator


def _is_comment(record: Record, width: int) -> bool:
    """Tell a comment from a row or a header that begins with #N/A, #12, #ff0000 or a lone #."""
    if not record.marked:
        return False
    first = record.cells[0].strip()
    if len(record.cells) != width or first.startswith(("# ", "```")):
        return True
    return first == "#" and not any(map(is_number, record.cells))


def _header_index(records: list[Record], width: int, name: str, stated: bool | None) -> int | None:
    """Return which record names the columns: the fullest line of text above the numbers."""
    if stated is False:
        return None
    tail = [r.cells for r in records[len(records) // 2 :] if len(r.cells) == width]
    numeric = [i for i in range(width) if 2 * sum(is_number(row[i]) for row in tail) >= len(tail)]
    filled = max((_filled_width(row) for row in tail), default=width)
    candidates: list[int] = []
    for index, (_, cells) in enumerate(records):
        if len(cells) < filled or _filled_width(cells) > width:
            continue
        numbers = [is_number(cells[i]) for i in numeric]
        if numeric and all(numbers):
            if not candidates and (stated or _is_numbered_header(records[index:], numeric, name)):
                return index
            break
        if stated or not (any(numbers) or all(map(is_missing, cells))):
            candidates.append(index)
        if candidates and not numeric:
            break
    if not candidates:
        return 0 if stated else None
    return max(candidates, key=lambda index: len(set(map(label, records[index].cells)) - {""}))


def _is_numbered_header(records: list[Record], numeric: list[int], name: str) -> bool:
    """Recognise names such as 0, 1, 2 or 2023, 2024 above rows that are not whole numbers."""

    def whole(record: Record) -> bool:
        return all(cell.strip().isdecimal() for cell in _at(record.cells, numeric))

    if len(numeric) < 2 or len(records) < 4 or not whole(records[0]):
        return False
    values = [int(cell) for cell in _at(records[0].cells, numeric)]
    if any(map(whole, records[1:])) or any(a >= b for a, b in pairwise(values)):
        return False
    if values != list(range(len(values))):
        raise InputError(
            f"{name}, line {records[0].line}: {listing(values)} could be column names or a row; "
            "set data.header in a config, or pass --header or --no-header."
        )
    notify(f"{name}: took line {records[0].line} for a header that numbers the columns.")
    return True


def _commented_header(
    comments: list[Record], first: Record, width: int, stated: bool | None
) -> Record | None:
    """Return a header written as the last comment above the rows, as numpy.savetxt does."""
    above = [comment for comment in comments if comment.line < first.line]
    if stated is False or not above:
        return None
    line, (head, *rest) = above[-1]
    head = head.strip().lstrip("#").strip()
    cells = [head, *rest] if head or len(rest) < width else rest
    if len(cells) != width or any(map(is_number, cells)) or head.startswith("```"):
        return None
    return Record(line, [cells[0] or "#", *cells[1:]])


def _check_headerless(
    rows: list[Record], width: int, name: str, separator: str, form: TableFormat
) -> None:
    if len(rows[0].cells) != width:
        raise InputError(
            f"{name}, line {rows[0].line} has {counted(len(rows[0].cells), 'field')} but the rows "
            f"below have {width}; give each column one name, or skip a title with "
            f"{setting('skip_lines')}."
        )
    if form.header is not None:
        return
    pairs = all(re.fullmatch(r"-?\d+,\d+", separator.join(row.cells)) for row in rows)
    if pairs and width == 2 and form.separator is None:
        raise InputError(
            f"{name}, line {rows[0].line}: {quoted(','.join(rows[0].cells))} could be two numbers "
            f"or one with a decimal comma; set {setting('separator')}, to comma or semicolon."
        )
    notify(f"{name} has no header, so line {rows[0].line} was read as its first row.")


def _rectangle(rows: list[Record], names: list[str] | None, width: int, name: str) -> pd.DataFrame:
    """Line the rows up, leaving out the empty columns that trailing separators make."""
    needed = max(_filled_width(row.cells) for row in rows if len(row.cells) == width)
    needed = max(needed, _filled_width(names or []))
    for line, cells in rows:
        if len(cells) != needed and (len(cells) < needed or _filled_width(cells) > needed):
            raise InputError(
                f"{name}, line {line} has {counted(len(cells), 'field')} where the table has "
                f"{needed}; mend or delete that line, or set {setting('separator')}."
            )
    return pd.DataFrame([row.cells[:needed] for row in rows], dtype=object)


def _refuse_total(cells: pd.DataFrame, last: Record, name: str) -> None:
    for column, cell in zip(cells, last.cells, strict=False):
        if len(cells) > 2 and _TOTAL.fullmatch(cell.strip()) and (cells[column] == cell).sum() == 1:
            raise InputError(
                f"{name}, line {last.line}: {quoted(cell)} marks a row of totals, which is not "
                "an observation; delete that line."
            )


def _filled_width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _at(cells: list[str], indices: list[int]) -> list[str]:
    return [cells[index] for index in indices if index < len(cells)]
