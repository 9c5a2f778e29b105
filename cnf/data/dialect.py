"""How a text table separates its fields: what the user says, or what its first lines show."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from cnf.data.cells import is_number
from cnf.errors import InputError, quoted

SAMPLE_RECORDS = 300
_NAMED_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
_NAMED_DECIMALS = {".": ".", ",": ",", "point": ".", "comma": ","}


@dataclass(frozen=True)
class TableFormat:
    """The user's word on how a table is written and read. Whatever is None is detected."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    sheet: str | None = None
    missing: str = "refuse"


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def marked(self) -> bool:
        """Whether it begins as a comment or a Markdown code fence does."""
        return self.cells[0].lstrip().startswith(("#", "```"))


def setting(key: str) -> str:
    """Name a field of `TableFormat` in a message, in both places where it can be set."""
    return f"data.{key} in a config, or --{key.replace('_', '-')}"


def separator_named(name: str) -> str:
    separator = _NAMED_SEPARATORS.get(name.casefold(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(
            f"{quoted(name)} is not a separator; use comma, semicolon, tab, space or one character."
        )
    return separator


def decimal_named(name: str) -> str:
    if name.casefold() not in _NAMED_DECIMALS:
        raise InputError(f"{quoted(name)} is not a decimal mark; use point or comma.")
    return _NAMED_DECIMALS[name.casefold()]


def split_records(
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


def usual_width(records: list[Record]) -> int:
    """Return the commonest number of fields, leaning to the end, where titles cannot be."""
    plain = [record for record in records if not record.marked] or records
    return Counter(len(record.cells) for record in plain[len(plain) // 2 :]).most_common(1)[0][0]


def detect_separator(text: str, name: str) -> str:
    """Choose the separator under which the most digits fall into whole numbers."""
    # Quotes are left out of account if they are broken: reading the table reports them.
    unquoted = re.sub(r'"[^"]*"', _stand_in, text).replace('"', "")
    unquoted = re.sub(r"(?m)^(.{100000}).+", r"\1", unquoted)  # a wrong one makes one long field
    return max(",;\t| ", key=lambda separator: _merit(unquoted, separator, name))


def _stand_in(field: re.Match[str]) -> str:
    content = field[0][1:-1]
    return re.sub(r"\D", "", content) if is_number(content) else "text"


def _merit(text: str, separator: str, name: str) -> tuple[int, int, bool]:
    records = list(islice(split_records(io.StringIO(text), separator, name), SAMPLE_RECORDS))
    if not records:
        return (-1, 0, False)
    width = usual_width(records)
    regular = [record for record in records if len(record.cells) == width]
    body = [r for r in records[len(records) // 2 :] if not r.marked or len(r.cells) == width]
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
