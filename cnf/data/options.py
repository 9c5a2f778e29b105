"""The options for reading a table, and how messages name them: as config keys or as flags."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from cnf.errors import InputError, quoted
from cnf.scopes import holding

_NAMED_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
_NAMED_DECIMALS = {".": ".", ",": ",", "point": ".", "comma": ","}


@dataclass(frozen=True)
class TableFormat:
    """The options for reading a table, as in a config's `data`. None means detected."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    encoding: str | None = None
    sheet: str | None = None
    missing: str = "refuse"


_options: ContextVar[Literal["keys", "flags"] | None] = ContextVar("options", default=None)


@contextmanager
def format_set_by(options: Literal["keys", "flags"]) -> Iterator[None]:
    """Have messages name a config's keys, or flags. A run's methods offer neither."""
    with holding(_options, options):
        yield


def setting(key: str) -> str:
    """Name a field of `TableFormat` as the caller sets it."""
    if _options.get() != "flags":
        return f"data.{key}"
    return "--header or --no-header" if key == "header" else "--" + key.replace("_", "-")


def to_set(key: str, how: str, otherwise: str = "read it into a data frame, and pass that") -> str:
    """Return the advice to set a field of `TableFormat`, or another if the caller cannot."""
    return f"set {setting(key)} {how}" if _options.get() else otherwise


def separator_named(name: str) -> str:
    """Return the separator that a word such as tab, or a character, stands for."""
    separator = _NAMED_SEPARATORS.get(name.casefold(), name)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(
            f"{quoted(name)} is not a separator; use comma, semicolon, tab, space or one character."
        )
    return separator


def decimal_named(name: str) -> str:
    """Return the decimal mark that point or comma stands for."""
    if name.casefold() not in _NAMED_DECIMALS:
        raise InputError(f"{quoted(name)} is not a decimal mark; use point or comma.")
    return _NAMED_DECIMALS[name.casefold()]
