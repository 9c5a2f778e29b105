"""Deferred handling of Ctrl-C and SIGTERM, so that a training saves itself first."""

import signal
import sys
import threading
from types import FrameType
from typing import Any, NoReturn, Self


class StopRequest:
    """A signal handler that records the request to stop. It is installed by the first `poll`.

    A second Ctrl-C acts at once. A second SIGTERM does not: a scheduler sends one to every process,
    and `torchrun` passes on its own. Off the main thread, which gets no signals, this does nothing.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self._received is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def poll(self) -> bool:
        """Say whether a signal has come. Before the first poll there is nothing to save."""
        if not self._handlers and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler from outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return bool(self)

    def release(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def honour(self, interrupt: KeyboardInterrupt) -> NoReturn:
        """Do what the signal would have done, and raise `interrupt` unless that ends it all."""
        if self._received is not None:
            handler = self._handlers[self._received]
            if handler is signal.SIG_DFL:
                print(interrupt, file=sys.stderr, flush=True)
                raise SystemExit(128 + self._received)
            if handler is not signal.default_int_handler:
                handler(self._received, None)
        raise interrupt from None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = number
        if signal.SIGINT in self._handlers:
            signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])
