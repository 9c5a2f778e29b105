"""Reading a file however it was compressed and encoded, and writing one all or nothing."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from cnf.errors import InputError, notify

_Result = TypeVar("_Result")

LONGEST_LINE = 10**7
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (OSError, EOFError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand a home folder. Unlike `Path.expanduser`, leave a name such as ~draft.csv alone."""
    return Path(os.path.expanduser(path))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file's content, decompressed and seekable, even if it is a pipe."""
    if path.is_dir() or path.is_char_device():
        kind = "a folder" if path.is_dir() else "a device"
        raise InputError(f"{path} is {kind}; give the path of a file.")
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
        except FileNotFoundError:
            raise InputError(f"There is no file {path}; check the path.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from None
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        start = first_bytes(file)
        for magic, decompress in _DECOMPRESSORS.items():
            if start.startswith(magic):
                file = stack.enter_context(decompress(file))
        try:
            yield file
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # the system's own failure, such as a full disk
                raise
            raise InputError(f"{path} is a damaged archive; compress it again.") from None


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(2000)
    file.seek(0)
    return start


def read_lines(
    file: IO[bytes], name: str, encoding: str | None, read: Callable[[Iterator[str]], _Result]
) -> _Result:
    """Give `read` the lines, with Unix ends. It starts over if they turn out not to be UTF-8."""
    start = first_bytes(file)
    declared = encoding or _evident_encoding(start)
    # Code page 1252 is what Windows means by Latin-1, but it leaves five bytes undefined.
    for attempt in [declared] if declared else ["utf-8", "cp1252", "latin-1"]:
        file.seek(0)
        try:
            text = io.TextIOWrapper(file, attempt)
        except LookupError:
            raise InputError(
                f"{encoding!r} is not a text encoding; use a name such as utf-8 or cp1251."
            ) from None
        try:
            return read(_lines(text, name))
        except UnicodeError:
            if not declared and attempt == "utf-8":
                _announce_western(start, name)
        finally:
            text.detach()
    raise InputError(f"{name} is not valid {declared}; save it again as UTF-8.")


def _lines(text: IO[str], name: str) -> Iterator[str]:
    while line := text.readline(LONGEST_LINE):
        if len(line) == LONGEST_LINE:
            raise InputError(
                f"{name} has a line of over {LONGEST_LINE:,} characters; check that it is the "
                "right file."
            )
        yield line.lstrip("\ufeff")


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


def _announce_western(start: bytes, name: str) -> None:
    if sum(byte < 9 or 13 < byte < 27 for byte in start) > len(start) / 50:
        raise InputError(f"{name} is not a text file; save it as plain text in UTF-8.")
    notify(f"{name} is not UTF-8 and was read as Latin-1; if names look wrong, save it as UTF-8.")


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


def flush_folder(folder: Path) -> None:
    """Make the renames in a folder survive a power cut, where the system has a way to."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
