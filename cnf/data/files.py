"""File input and output: decompression, text decoding and atomic writes."""

import errno
import io
import math
import os
import secrets
import shutil
import tempfile
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import charset_normalizer
from xopen import xopen

from cnf.errors import InputError, notify

LONGEST_LINE = 10**7
# Code page 1252 is what Windows means by Latin-1, but it leaves five bytes undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_CONTROLS = bytes([*range(9), *range(14, 27)])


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
            stack.enter_context(refusing_damage(f"{path} is a damaged archive; compress it again."))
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
        raise InputError(f"{name} is not valid {encoding}; save it again as UTF-8.") from None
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
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if sample.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE)) and not matches[0].bom:
        raise InputError(f"{name} does not match its byte-order mark; save it again as UTF-8.")
    # The library ranks for prose, and files some Latin-1 under UTF-16, so only its list is used.
    valid = [e for e in _ENCODINGS if any(e in match.could_be_from_charset for match in matches)]
    best = max(valid, key=lambda encoding: _ascii_fraction(sample.decode(encoding)))
    if not best.startswith("utf"):
        if sum(byte in _CONTROLS for byte in sample[:2000]) > len(sample[:2000]) / 50:
            raise InputError(f"{name} is not a text file; save it as plain text in UTF-8.")
        notify(
            f"{name} is not UTF-8 and was read as Latin-1; if names look wrong, save it as UTF-8."
        )
    return best.replace("_", "-")


def _ascii_fraction(text: str) -> float:
    return len(text.encode("ascii", "ignore").translate(None, _CONTROLS)) / (len(text) or 1)


def _sample(file: IO[bytes]) -> bytes:
    """Return a few blocks of a file that are valid in the same encodings as all of it."""

    def block() -> bytes:
        data = bytearray(file.read(2**16))
        while not data[-2:].isascii() and len(data) < LONGEST_LINE and (more := file.read(4)):
            data += more  # so as not to end inside a character
        return bytes(data)

    def validity(data: bytes) -> tuple[bool, ...]:
        return tuple(data.decode(e, "ignore").encode(e) == data for e in ("utf-8", "cp1252"))

    file.seek(0)
    first = block()
    later = {validity(data): data for data in iter(block, b"") if not data.isascii()}
    return b"".join([first, *later.values()])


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
