"""Text tables, read a block of rows at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from cnf.data.dialect import (
    SAMPLE_RECORDS,
    Record,
    TableFormat,
    decimal_named,
    detect_separator,
    separator_named,
    setting,
    split_records,
)
from cnf.data.layout import Layout, filled_width, refuse_totals
from cnf.data.storage import BLOCK_ROWS, TextCells
from cnf.data.table import Table
from cnf.errors import InputError, counted, quoted


def parse_delimited(
    lines: Iterable[str],
    name: str,
    form: TableFormat,
    watch: Callable[[int], None] = lambda cells: None,
) -> Table:
    """Return a table of the exact text of each cell. `watch` hears how many have been read."""
    records, separator = _records(iter(lines), name, form)
    layout = Layout(records, name, form.header, "line")
    cells, used = _rectangle(layout, name, watch)
    table = Table(
        name,
        cells,
        names=None if layout.names is None else (layout.names + [""] * layout.width)[used],
        decimal=None if form.decimal is None else decimal_named(form.decimal),
        margin=used.start,
    )
    if (layout.width, separator) == (2, ",") and form.header is form.separator is None:
        _refuse_pairs(table)
    refuse_totals(table)
    return table


def _records(lines: Iterator[str], name: str, form: TableFormat) -> tuple[Iterator[Record], str]:
    lines = (line.replace("\0", "") for line in islice(lines, form.skip_lines, None))
    head = list(islice(lines, 4 * SAMPLE_RECORDS))
    separator = None if form.separator is None else separator_named(form.separator)
    excels = r'"?sep=([^"\n])"?[,;\t ]*\n'
    if head and (declared := re.fullmatch(excels, head[0], re.IGNORECASE)):
        separator, head[0] = separator or declared[1], "\n"
    separator = separator or detect_separator("".join(head), name)
    return split_records(chain(head, lines), separator, name, form.skip_lines + 1), separator


def _refuse_pairs(table: Table) -> None:
    def rows() -> Iterator[str]:
        for part in table.parts():
            yield from map(",".join, zip(*map(part.text, range(len(table.names))), strict=True))

    if not table.has_header and all(re.fullmatch(r"-?\d+,\d+", row) for row in rows()):
        raise InputError(
            f"{table.source}, {table.row_name(0)}: {quoted(next(rows()))} could be two numbers "
            f"or one with a decimal comma; set {setting('separator')}, to comma or semicolon."
        )


def _rectangle(layout: Layout, name: str, watch: Callable[[int], None]) -> tuple[TextCells, slice]:
    """Line the rows up, leaving out the empty columns that separators at either end make."""
    names, width, rows = layout.names or [], layout.width, layout.rows()
    cells = TextCells(width)
    filled = {column for column, heading in enumerate(names) if heading.strip()}
    first_of_shape: dict[tuple[int, int], int] = {}
    while block := list(islice(rows, BLOCK_ROWS)):
        regular = [row for row in block if len(row.cells) == width]
        for column in set(range(width)) - filled:
            if any(row.cells[column].strip() for row in regular):
                filled.add(column)
        if len(regular) < len(block) or not cells.rows:
            for line, row in block:
                first_of_shape.setdefault((len(row), filled_width(row)), line)
                row[:] = (row + [""] * width)[:width]
        cells.append([row.line for row in block], list(zip(*(r.cells for r in block), strict=True)))
        watch(cells.rows * width)

    needed = max(filled, default=width - 1) + 1
    for (length, last_filled), line in first_of_shape.items():
        if length < needed or last_filled > needed:
            raise InputError(
                f"{name}, line {line} has {counted(length, 'field')} where the table has "
                f"{needed}; mend or delete that line, or set {setting('separator')}."
            )
    start = next(c for c in range(needed) if c in filled or not _is_blank(cells, c))
    cells.keep_columns(start, needed)
    return cells, slice(start, needed)


def _is_blank(cells: TextCells, column: int) -> bool:
    starts = range(0, cells.rows, BLOCK_ROWS)
    return not any("".join(cells.read(column, s, s + BLOCK_ROWS)).strip() for s in starts)
