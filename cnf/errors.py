"""Failures and notices that a user can act on. Each is one sentence: the place and the remedy."""

import difflib
import importlib
import sys
import traceback
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

on_command_line = ContextVar("on_command_line", default=False)
"""Whether messages are to name flags and commands, and not arguments and functions."""


class InputError(ValueError):
    """A config, table, argument or run folder that cannot be used as it is."""


class FunctionError(InputError):
    """A function of the user's that gave a wrong shape, or in a run raised or was not finite."""


class TrainingError(RuntimeError):
    """Training that cannot go on."""


class Notice(UserWarning):
    """Something that was decided on the user's behalf, or that deserves a second look."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def option(name: str, value: bool | None = None) -> str:
    """Name an option as the caller sets it: `--resume`, or in Python `resume=True`."""
    if on_command_line.get():
        return "--" + name.replace("_", "-")
    return f"`{name}`" if value is None else f"{name}={value}"


def command(name: str) -> str:
    """Name a command, or in Python the function of that name."""
    return f"`cnf {name}`" if on_command_line.get() else f"`cnf.{name}`"


def import_extra(module: str, extra: str, purpose: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or raise an `InputError` that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package}; run `pip install {package}`, or install cnf-toolkit "
            f"with its extra [{extra}]."
        ) from None


def as_clause(error: Exception) -> str:
    """Return an error's message as part of a longer sentence."""
    message = str(error).rstrip(".")
    return message[:1].lower() + message[1:]


def where_and_why(error: Exception) -> str:
    """Return " at FILE, line N (TYPE: message)", with the last line of the user's own code."""
    ours = (str(Path(__file__).parent), "<frozen", sys.prefix, sys.base_prefix)
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(ours)]
    line = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{line} ({type(error).__name__}: {reason})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Iterable[object], limit: int = 12, total: int | None = None) -> str:
    """Join items for a message, cutting a long list short. They may be the first of `total`."""
    words = [str(item) for item in items]
    more = (len(words) if total is None else total) - len(words[:limit])
    return ", ".join(words[:limit]) + (f" and {more:,} more" if more else "")


def quoted(value: object, limit: int = 60) -> str:
    """Show a user's value on one line, with control characters escaped."""
    shown = " ".join(repr(value).splitlines())
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def suggestion(name: str, valid: Iterable[str]) -> str:
    """End a sentence with the nearest valid name, or with all of them when none is near."""
    by_case = {choice.casefold(): choice for choice in valid}
    near = difflib.get_close_matches(name.casefold(), by_case, n=1)
    if near:
        return f"did you mean {by_case[near[0]]!r}?"
    return f"use one of {listing(map(quoted, by_case.values()))}."
