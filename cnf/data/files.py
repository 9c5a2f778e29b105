"""Reading a file however it was compressed and encoded, and writing one all or nothing."""

import bz2
import codecs
import gzip
import lzma
import os
import secrets
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cnf.errors import InputError, notify

_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh91AY": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_bytes(path: Path) -> bytes:
    """Return a file's content, decompressed."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the path of a file.")
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"There is no file {path}; check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    for magic, decompress in _DECOMPRESSORS.items():
        if content.startswith(magic):
            try:
                return decompress(content)
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError):
                raise InputError(f"{path} is a damaged archive; compress it again.") from None
    return content


def decode(content: bytes, name: str, encoding: str | None = None) -> str:
    """Return text with Unix line ends and no byte-order mark."""
    declared = encoding or _evident_encoding(content)
    try:
        text = content.decode(declared or "utf-8")
    except LookupError:
        raise InputError(
            f"{encoding!r} is not a text encoding; use a name such as utf-8 or cp1251."
        ) from None
    except UnicodeError:
        if declared:
            raise InputError(f"{name} is not valid {declared}; save it again as UTF-8.") from None
        text = _decode_western(content, name)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _evident_encoding(content: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    # Digits and separators leave every other byte of unmarked UTF-16 empty.
    even, odd = content[0:2000:2], content[1:2000:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return encoding
    return None


def _decode_western(content: bytes, name: str) -> str:
    start = content[:2000]
    if sum(byte < 9 or 13 < byte < 27 for byte in start) > len(start) / 50:
        raise InputError(f"{name} is not a text file; save it as plain text in UTF-8.")
    notify(f"{name} is not UTF-8 and was read as Latin-1; if names look wrong, save it as UTF-8.")
    try:
        return content.decode("cp1252")  # what Windows means by Latin-1
    except UnicodeDecodeError:
        return content.decode("latin-1")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    path = path.resolve()
    scratch = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield scratch
        flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
