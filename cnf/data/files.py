"""File input and output: decompression, text decoding and atomic writes."""

import errno
import io
import os
import secrets
import shutil
import tempfile
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from cnf.errors import InputError, notify

LONGEST_LINE = 10**7
# Code page 1252 is what Windows means by Latin-1, but it leaves five bytes undefined.
_LATIN_1 = ["cp1252", "iso8859-1"]
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_SAMPLED_BLOCKS = 256


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expand a home folder. Unlike `Path.expanduser`, leave a name such as ~draft.csv alone."""
    return Path(os.path.expanduser(path))


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Open a file or a pipe as a seekable stream of its decompressed bytes."""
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
            file.seek(0)
        nameless = stack.enter_context(open(file.fileno(), "rb", closefd=False))
        content = stack.enter_context(xopen(nameless, "rb", threads=0))  # so it goes by content
        if content is not nameless:
            stack.enter_context(refusing_damaged_archive(str(path)))
        yield content


@contextmanager
def refusing_damage(message: str) -> Iterator[None]:
    """Turn whatever a library raises about a corrupt file into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # such as a full disk
            raise
        raise InputError(message) from error


def refusing_damaged_archive(name: str) -> AbstractContextManager[None]:
    return refusing_damage(f"{name} is a damaged archive; compress it again.")


def read_text(path: Path, limit: int) -> str:
    """Return a small file as text with Unix line ends. Reading stops once past `limit`."""
    with opened(path) as file, decoded(file, str(path)) as text:
        return text.read(2 * limit).lstrip("\ufeff")


@contextmanager
def decoded(file: IO[bytes], name: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open a stream of bytes as text, in the given encoding or else the detected one."""
    encoding = encoding or _detect_encoding(_sample(file), name)
    file.seek(0)
    try:
        text = io.TextIOWrapper(file, encoding)
    except LookupError:
        raise InputError(
            f"{encoding!r} is not a text encoding; use a name such as utf-8 or cp1251."
        ) from None
    try:
        yield text
    except UnicodeError:
        raise InputError(
            f"{name} is not a text file in {encoding}; save it again as UTF-8."
        ) from None
    finally:
        text.detach()


def bounded_lines(text: IO[str], name: str) -> Iterator[str]:
    """Yield lines without byte-order marks, and refuse one that could fill the memory."""
    while line := text.readline(LONGEST_LINE):
        if len(line) == LONGEST_LINE:
            raise InputError(
                f"{name} has a line of over {LONGEST_LINE:,} characters; check that it is the "
                "right file."
            )
        yield line.lstrip("\ufeff")


def _detect_encoding(sample: bytes, name: str) -> str:
    encoding = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=_UNICODE + _LATIN_1,
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    if encoding in _LATIN_1:
        if sample.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)):
            raise InputError(f"{name} does not match its byte-order mark; save it again as UTF-8.")
        notify(
            f"{name} is not UTF-8 and was read as Latin-1; if names look wrong, save it as UTF-8."
        )
    return encoding or "utf-8"


def _sample(file: IO[bytes]) -> bytes:
    """Return the start of a file and its later blocks beyond ASCII, in a bounded memory."""

    def block() -> bytes:
        data = bytearray(file.read(2**16))
        while not data[-2:].isascii() and len(data) < LONGEST_LINE and (more := file.read(4)):
            data += more  # so as not to end inside a character
        return bytes(data)

    file.seek(0)
    later = islice(filterfalse(bytes.isascii, iter(block, b"")), _SAMPLED_BLOCKS)
    return b"".join([block(), *later])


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
    """Make a file's content survive a power cut."""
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
