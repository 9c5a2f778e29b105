"""What happened to jets on their way, for callers that then take a closer look."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Literal

from cnf.calculus.scopes import setting

Event = Literal["detach", "autodiff"]
"""A jet was detached; or derivatives came from autodiff, as those of every kink do."""

_events: ContextVar[set[Event] | None] = ContextVar("events", default=None)


def noticing() -> AbstractContextManager[set[Event]]:
    """Collect the events of this scope, less those of any such scope within it."""
    return setting(_events, set())


def report(event: Event) -> None:
    if (events := _events.get()) is not None:
        events.add(event)
