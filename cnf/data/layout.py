"""Finding the header and the rows of a text file or a sheet, among titles and comments."""

import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from cnf.data.cells import is_missing, is_number, label
from cnf.data.dialect import SAMPLE_RECORDS, Record, setting, usual_width
from cnf.data.table import Table
from cnf.errors import InputError, counted, listing, notify, quoted

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


class Layout:
    """What the first records show of a table. `unit` is what messages call one: line or row."""

    def __init__(
        self, records: Iterator[Record], name: str, header: bool | None, unit: str
    ) -> None:
        self._name, self._unit, self._stated, self._rest = name, unit, header, records
        head = list(islice(records, SAMPLE_RECORDS))
        if not head:
            raise InputError(f"{name} is empty; check the export that wrote it.")
        self.width = usual_width(head)
        comments: list[Record] = []
        body: list[Record] = []
        for record in chain(head, records):
            (comments if _is_comment(record, self.width) else body).append(record)
            if len(body) == SAMPLE_RECORDS:
                break
        if not body:
            raise InputError(f"{name} holds only comments; add its rows.")

        start = self._header_index(body)
        if start is None:
            found, titles = _commented_header(comments, body[0], self.width, header), []
            self._first_rows = body
        else:
            found, titles, self._first_rows = body[start], body[:start], body[start + 1 :]
        if not self._first_rows:
            raise InputError(f"{name} has a header but no rows; add them, or check the export.")
        self.names = None if found is None else found.cells
        self._numbered = found if start is not None and self._is_numbered(body[start:]) else None
        self._skipped = sorted(
            r.line for r in titles + comments if not found or r.line != found.line
        )
        if found is None and len((first := body[0]).cells) != self.width:
            raise InputError(
                f"{name}, {unit} {first.line} has {counted(len(first.cells), 'field')} but the "
                f"rows below have {self.width}; give each column one name, or skip a title with "
                f"{setting('skip_lines')}."
            )

    def rows(self) -> Iterator[Record]:
        """Yield every row, once, and then announce what was skipped or guessed."""
        yield from self._first_rows
        for record in self._rest:
            if _is_comment(record, self.width):
                self._skipped.append(record.line)
            else:
                yield record
        name, unit = self._name, self._unit
        if self._skipped:
            notify(f"{name}: skipped the title or comment on {unit} {listing(self._skipped)}.")
        if self._stated is None and self._numbered:
            line = self._numbered.line
            notify(f"{name}: took {unit} {line} for a header that numbers the columns.")
        if self._stated is None and self.names is None:
            line = self._first_rows[0].line
            notify(f"{name} has no header, so {unit} {line} was read as its first row.")

    def _header_index(self, records: list[Record]) -> int | None:
        """Return which record names the columns: the fullest line of text above the numbers."""
        stated, width = self._stated, self.width
        if stated is False:
            return None
        tail = [r.cells for r in records[len(records) // 2 :] if len(r.cells) == width]
        numeric = [i for i in range(width) if _mostly_numbers([row[i] for row in tail])]
        self._numeric = numeric
        filled = max((filled_width(row) for row in tail), default=width)
        candidates: list[int] = []
        for index, (_, cells) in enumerate(records):
            if len(cells) < filled or filled_width(cells) > width:
                continue
            numbers = [is_number(cells[i]) for i in numeric]
            if numeric and all(numbers):
                if not candidates and (stated or self._is_numbered(records[index:])):
                    return index
                break
            if stated or not (any(numbers) or all(map(is_missing, cells))):
                candidates.append(index)
            if candidates and not numeric:
                break
        if not candidates:
            return 0 if stated else None
        return max(candidates, key=lambda index: len(set(map(label, records[index].cells)) - {""}))

    def _is_numbered(self, records: list[Record]) -> bool:
        """Recognise names such as 0, 1, 2 or 2023, 2024 above rows that are not whole numbers."""

        def numeric(record: Record) -> list[str]:
            return [record.cells[index] for index in self._numeric if index < len(record.cells)]

        def whole(record: Record) -> bool:
            return all(cell.strip().isdecimal() for cell in numeric(record))

        if self._stated or len(self._numeric) < 2 or len(records) < 4 or not whole(records[0]):
            return False
        values = [int(cell) for cell in numeric(records[0])]
        if any(map(whole, records[1:])) or any(a >= b for a, b in pairwise(values)):
            return False
        if values != list(range(len(values))):
            raise InputError(
                f"{self._name}, {self._unit} {records[0].line}: {listing(values)} could be column "
                "names or a row; set data.header in a config, or pass --header or --no-header."
            )
        return True


def refuse_totals(table: Table) -> None:
    last = len(table) - 1
    for column in range(len(table.names) if last > 1 else 0):
        cell = table.cell(last, column)
        if not _TOTAL.fullmatch(cell.strip()):
            continue
        if sum(part.text(column).count(cell) for part in table.parts()) == 1:
            raise InputError(
                f"{table.source}, {table.row_name(last)}: {quoted(cell)} marks a row of totals, "
                "which is not an observation; delete it."
            )


def filled_width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(is_number, cells)) >= max(len(cells), 1)


def _is_comment(record: Record, width: int) -> bool:
    """Tell a comment from a row or a header that begins with #N/A, #12, #ff0000 or a lone #."""
    if not record.marked:
        return False
    first = record.cells[0].strip()
    if len(record.cells) != width or first.startswith(("# ", "```")):
        return True
    return first == "#" and not any(map(is_number, record.cells))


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
