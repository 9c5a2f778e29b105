"""Finding the table in a text file or a sheet: its separator, titles, comments and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, pairwise
from typing import NamedTuple

from cnf.data.cells import is_missing, is_number, label
from cnf.data.options import TableFormat, separator_named, to_set
from cnf.data.table import BLOCK_ROWS, SAMPLE_RECORDS, ScratchFile, StoredColumn, Table
from cnf.errors import InputError, counted, listing, notify, quoted

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)
_OTHER_MARKS = ("%", "//", "!")


class Record(NamedTuple):
    """The fields of one row, with the line on which it begins."""

    line: int
    cells: list[str]

    @property
    def marked(self) -> bool:
        """Whether it begins as a comment or a Markdown code fence does."""
        return self.cells[0].lstrip().startswith(("#", "```"))


def parse_delimited(
    lines: Iterable[str],
    name: str,
    form: TableFormat,
    on_block: Callable[[int], None] = lambda cells: None,
) -> Table:
    """Read delimited text as a table of exact cell texts.

    `on_block` is called after each block of rows, with the number of cells read so far.
    """
    records, separator = _records(iter(lines), name, form)
    layout = Layout(records, name, form.header, "line", spaced=separator == " ")
    numbers, columns, used = _store_rows(layout, name, on_block)
    names = None if layout.names is None else (layout.names + [""] * layout.width)[used]
    table = Table(
        name,
        columns[used],
        names=names,
        decimal=form.decimal,
        margin=used.start,
        lines=numbers,
        unit="line",
    )
    if (layout.width, separator) == (2, ",") and form.header is form.separator is None:
        _refuse_pairs(table)
    refuse_totals(table)
    return table


def _records(lines: Iterator[str], name: str, form: TableFormat) -> tuple[Iterator[Record], str]:
    """Return the records below the skipped lines, and their separator."""
    lines = (line.replace("\0", "") for line in islice(lines, form.skip_lines, None))
    head = list(islice(lines, 4 * SAMPLE_RECORDS))
    separator = None if form.separator is None else separator_named(form.separator)
    excel_hint = r'"?sep=([^"\n])"?[,;\t ]*\n'
    if head and (declared := re.fullmatch(excel_hint, head[0], re.IGNORECASE)):
        separator, head[0] = separator or declared[1], "\n"
    separator = separator or _detect_separator("".join(head), name)
    return _split_records(chain(head, lines), separator, name, form.skip_lines + 1), separator


def _split_records(
    lines: Iterable[str], separator: str, name: str, first_line: int = 1
) -> Iterator[Record]:
    """Yield the records that are not blank. A space as the separator means any run of blanks."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    # Strict, because an unclosed quote would otherwise swallow the rows after it.
    reader = csv.reader(
        _without_padding_after_quotes(lines, separator),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    line = first_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{name}, line {line}: a field runs past {csv.field_size_limit():,} characters; "
                "close its quote, or shorten it."
            ) from None
        raise InputError(
            f"{name}, line {line}: a quoted field does not end where it should; "
            "close its quote, and double any quote inside it."
        ) from None


def _without_padding_after_quotes(lines: Iterable[str], separator: str) -> Iterator[str]:
    mark = re.escape(separator)
    padded = re.compile(rf'((?:^|{mark}) *"[^"]*") +(?={mark}|$)')
    for line in lines:
        yield padded.sub(r"\1", line) if '" ' in line and separator != " " else line


def _detect_separator(text: str, name: str) -> str:
    """Choose the separator under which the most digits fall into numeric fields."""
    # Quotes are left out of account if they are broken: reading the table reports them.
    unquoted = re.sub(r'"[^"]*"', _placeholder, text).replace('"', "")
    unquoted = re.sub(r"(?m)^(.{100000}).+", r"\1", unquoted)  # a wrong one makes one long field
    return max(",;\t| ", key=lambda separator: _separator_fit(unquoted, separator, name))


def _placeholder(field: re.Match[str]) -> str:
    content = field[0][1:-1]
    return re.sub(r"\D", "", content) if is_number(content) else "text"


def _separator_fit(text: str, separator: str, name: str) -> tuple[int, int, bool]:
    """Rate a separator: digits in numeric fields, then rows of equal width, then any split."""
    records = list(islice(_split_records(io.StringIO(text), separator, name), SAMPLE_RECORDS))
    if not records:
        return (-1, 0, False)
    width = _usual_width(records)
    regular = [record for record in records if len(record.cells) == width]
    body = [r for r in _later_half(records) if not r.marked or len(r.cells) == width]
    cells = [cell for record in body for cell in record.cells]
    if separator == " " and any(re.search("[,;|]", c) and not is_number(c) for c in cells):
        return (-1, 0, False)  # the spaces lie inside another separator's fields
    if width == 1 and _is_two_whole_columns([r.cells[0] for r in regular if not r.marked]):
        return (-1, 0, False)
    rows = len(body) or 1
    digits = sum(sum(map(str.isdigit, cell)) for cell in cells if is_number(cell))
    return (round(100 * digits / rows), len(regular), width > 1 and separator != " ")


def _is_two_whole_columns(lines: list[str]) -> bool:
    """Whether lines such as 1,5 stand below a header that has its own comma."""
    return {is_number(line) for line in lines if "," in line} == {True, False}


class Layout:
    """The header and the width of a table, inferred from its first records.

    `header` is the user's word on whether there is one, and `unit` is what messages call a record.
    `spaced` says that blanks separate the fields, and so also the words of a comment.
    """

    def __init__(
        self,
        records: Iterator[Record],
        name: str,
        header: bool | None,
        unit: str,
        spaced: bool = False,
    ) -> None:
        self._name, self._unit, self._stated, self._rest = name, unit, header, records
        head = list(islice(records, SAMPLE_RECORDS))
        if not head:
            raise InputError(f"{name} is empty; check the export that wrote it.")
        self.width = _usual_width(head)
        numeric = _numeric_columns(head, self.width)
        self._is_comment = partial(
            _is_comment,
            width=self.width,
            wordless=numeric if spaced and not header else [],
            numbers_lead=0 in numeric and not header,
        )
        comments: list[Record] = []
        body: list[Record] = []
        for record in chain(head, records):
            (comments if self._is_comment(record) else body).append(record)
            if len(body) == SAMPLE_RECORDS:
                break
        if not body:
            raise InputError(f"{name} holds only comments; add its rows.")

        self._numeric = _numeric_columns(body, self.width)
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
                f"rows below have {self.width}; give each column one name, or "
                f"{to_set('skip_lines', 'to skip a title', 'delete the title')}."
            )

    def rows(self) -> Iterator[Record]:
        """Yield every row, once, and then announce what was skipped or guessed."""
        yield from self._first_rows
        for record in self._rest:
            if self._is_comment(record):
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
        numeric = self._numeric
        filled = max(map(_filled_width, _later_rows(records, width)), default=width)
        candidates: list[int] = []
        for index, (_, cells) in enumerate(records):
            if len(cells) < filled or _filled_width(cells) > width:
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
        names = {index: set(map(label, records[index].cells)) - {""} for index in candidates}
        return max(candidates, key=lambda index: (len(names[index]), not records[index].marked))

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
                f"names or a row; {to_set('header', 'to say which')}."
            )
        return True


def _is_comment(record: Record, width: int, wordless: list[int], numbers_lead: bool) -> bool:
    """Tell a comment from a row or a header that begins with #N/A, #12, #ff0000 or a lone #.

    `wordless` lists the columns in which a row has a number, so that a word there shows a comment.
    `numbers_lead` says that rows begin with a number, or else a code such as #12 or #N/A.
    """
    if not record.marked:
        return numbers_lead and _is_other_comment(record.cells, width, spaced=bool(wordless))
    first, *others = (cell.strip() for cell in record.cells)
    if len(record.cells) != width or first.startswith(("# ", "```")):
        return True
    bare = first.lstrip("#")
    has_number = any(map(is_number, [bare, *others]))  # which a header has not
    if bare:
        is_code = bare.isdecimal() if is_number(bare) else bare.isupper()
        return numbers_lead and has_number and not is_code
    cells = (record.cells[index] for index in wordless if index)
    has_word = any(not (is_number(cell) or is_missing(cell)) for cell in cells)
    return has_word or (first == "#" and (0 in wordless or not has_number))


def _is_other_comment(cells: list[str], width: int, *, spaced: bool) -> bool:
    """Tell a comment of MATLAB's, C's or Fortran's from a header such as "% fat,age"."""
    if not (first := cells[0].lstrip()).startswith(_OTHER_MARKS):
        return False
    if spaced and not first.strip("".join(_OTHER_MARKS)):
        return len(cells) != width or any(map(is_number, cells))
    return len(cells) == 1 < width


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


def _store_rows(
    layout: Layout, name: str, on_block: Callable[[int], None]
) -> tuple[StoredColumn, list[StoredColumn], slice]:
    """Store the rows by column, in a scratch file.

    Returns their line numbers, the columns, and the slice that omits empty ones at either side.
    """
    width, rows, file = layout.width, layout.rows(), ScratchFile()
    lines, *columns = stored = [StoredColumn(file, _split_cells) for _ in range(1 + width)]
    filled = {column for column, heading in enumerate(layout.names or []) if heading.strip()}
    first_of_shape: dict[tuple[int, int], int] = {}
    start = width
    while block := list(islice(rows, BLOCK_ROWS)):
        regular = [row.cells for row in block if len(row.cells) == width]
        filled |= {c for c in set(range(width)) - filled if any(r[c].strip() for r in regular)}
        for line, row in block if len(regular) < len(block) else ():
            first_of_shape.setdefault((len(row), _filled_width(row)), line)
            start = min(start, next(c for c, cell in enumerate(row) if cell.strip()))
            row[:] = (row + [""] * width)[:width]
        texts = [str(row.line) for row in block], *zip(*(row.cells for row in block), strict=True)
        for column, cells in zip(stored, texts, strict=True):
            column.append(len(block), "\0".join(cells).encode())  # no cell holds a null
        on_block(len(lines) * width)

    needed = max(filled, default=width - 1) + 1
    for (length, last_filled), line in first_of_shape.items():
        if length < needed or last_filled > needed:
            raise InputError(
                f"{name}, line {line} has {counted(length, 'field')} where the table has "
                f"{needed}; mend or delete that line, or {to_set('separator', 'to the right one')}."
            )
    return lines, columns, slice(min({start, *filled}), needed)


def _split_cells(blocks: list[bytes], rows: slice) -> list[str]:
    return b"\0".join(blocks).decode().split("\0")[rows]


def _refuse_pairs(table: Table) -> None:
    """Refuse lines that are all like 1,5, which may be one column or two."""

    def rows() -> Iterator[str]:
        for part in table.parts():
            yield from map(",".join, zip(*map(part.text, range(len(table.names))), strict=True))

    if not table.has_header and all(re.fullmatch(r"-?\d+,\d+", row) for row in rows()):
        raise InputError(
            f"{table.source}, {table.row_name(0)}: {quoted(next(rows()))} could be two numbers "
            f"or one with a decimal comma; {to_set('separator', 'to comma or semicolon')}."
        )


def refuse_totals(table: Table) -> None:
    """Refuse a last row that is labelled as a total."""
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


def _later_half(records: list[Record]) -> list[Record]:
    """Return the second half of some records, where titles and the header cannot be."""
    return records[len(records) // 2 :]


def _later_rows(records: list[Record], width: int) -> list[list[str]]:
    """Return the cells of the records in the later half that have `width` fields."""
    return [record.cells for record in _later_half(records) if len(record.cells) == width]


def _usual_width(records: list[Record]) -> int:
    """Return the commonest number of fields in the later half of the records."""
    plain = [r for r in records if not (r.marked or r.cells[0].startswith(_OTHER_MARKS))] or records
    return Counter(len(record.cells) for record in _later_half(plain)).most_common(1)[0][0]


def _filled_width(cells: list[str]) -> int:
    """Return the number of fields up to the last that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _numeric_columns(records: list[Record], width: int) -> list[int]:
    """Return the columns that are mostly numbers in the later half of the records."""
    tail = _later_rows(records, width)
    return [i for i in range(width) if 2 * sum(is_number(r[i]) for r in tail) >= max(len(tail), 1)]
