"""The errors of derivatives, and reports of where jets have left their rules."""

import warnings
from collections import Counter
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor

from cnf.errors import FunctionError
from cnf.scopes import holding
from solvers import SolverError

Incident = Literal["detach", "autodiff"]
"""A jet was detached; or derivatives came from autodiff, as those of every kink do."""

_announced: set[str] = set()
_quiet: ContextVar[bool] = ContextVar("quiet", default=False)
_incidents: ContextVar[set[Incident] | None] = ContextVar("incidents", default=None)
_tally: ContextVar[Counter[str] | None] = ContextVar("tally", default=None)


class DerivativeError(ValueError):
    """A derivative that does not exist, or would come out wrong, and is therefore refused."""


class JetUnsupportedError(Exception):
    """Code that jets cannot follow, though autodiff may. `try_rules` catches it."""


FINAL_ERRORS = (DerivativeError, FunctionError, SolverError, MemoryError, torch.OutOfMemoryError)
"""The errors from a user's function that pass as they are, with no second try or other wording."""


def require_floating(x: object) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, got {getattr(x, 'dtype', type(x))}.")


def noticing() -> AbstractContextManager[set[Incident]]:
    """Collect the incidents of this scope, less those of any such scope within it."""
    return holding(_incidents, set())


def report(incident: Incident) -> None:
    if (incidents := _incidents.get()) is not None:
        incidents.add(incident)


def tally() -> AbstractContextManager[Counter[str]]:
    """Count how many numbers take their derivatives `"by rule"`, and how many `"by autodiff"`."""
    return holding(_tally, Counter())


def current_tally() -> Counter[str] | None:
    return _tally.get()


def quietly() -> AbstractContextManager[bool]:
    """Silence the warnings of fallbacks, for work that is too small for its speed to matter."""
    return holding(_quiet, True)


def report_fallback(message: str) -> None:
    """Report that autodiff takes over, and warn of it once in a process."""
    report("autodiff")
    if not _quiet.get() and message not in _announced:
        _announced.add(message)
        warnings.warn(message, stacklevel=2)
