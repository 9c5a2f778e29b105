"""References to the user's code, `file.py:name` or `module:name`. Only training imports them."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from cnf.errors import InputError, quoted, suggestion


def imported(source: Any, key: str) -> Any:
    """Return the object that a config's `key` names. One passed in Python is returned as it is."""
    if not isinstance(source, str):
        return source
    place, _, name = source.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{key} names the file {place}, which does not exist; correct the path.")
    with blaming(f"{key} could not import {place}"):
        module = _from_file(Path(place)) if place.endswith(".py") else _from_module(place)
    if not hasattr(module, name):
        defined = [each for each in vars(module) if not each.startswith("_")]
        raise InputError(f"{key}: {place} defines no {quoted(name)}; {suggestion(name, defined)}")
    return getattr(module, name)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an exception from the user's code into one sentence with its file and line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        ours = (str(Path(__file__).parents[1]), "<frozen", sys.prefix, sys.base_prefix)
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
        ]
        line = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{what}{line} ({type(error).__name__}: {reason}); correct it.") from error


def _from_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"_cnf_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    with _importing_from(path.parent):
        spec.loader.exec_module(module)
    return module


def _from_module(name: str) -> ModuleType:
    with _importing_from(Path()):
        return import_module(name)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let the user's code import its neighbours, as it could if Python ran it as a script."""
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    try:
        yield
    finally:
        sys.path.remove(entry)
