"""What happened to jets on their way, for callers that then take a closer look."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Event = Literal["detach", "autodiff"]
"""A jet was detached; or derivatives came from autodiff, as those of every kink do."""

_events: ContextVar[set[Event] | None] = ContextVar("events", default=None)


@contextmanager
def noticing() -> Iterator[set[Event]]:
    """Collect the events of this scope, less those of any such scope within it."""
    events: set[Event] = set()
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)


def report(event: Event) -> None:
    if (events := _events.get()) is not None:
        events.add(event)
