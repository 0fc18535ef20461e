"""Ctrl-C and SIGTERM, put off to where a run can stop whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Stop(BaseException):
    """Leaves the work that a signal has ended. An env's `except Exception` lets it pass."""


class Signals:
    """The signals that have arrived. A second Ctrl-C raises `KeyboardInterrupt` anywhere."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._stops_at_once = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """In this block a signal is only noted."""
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGINT, signal.SIGTERM:
                    restore.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    @contextmanager
    def immediate(self) -> Iterator[None]:
        """In this block a signal raises `Stop`, so the block must change nothing that is saved."""
        try:
            self._stops_at_once = True
            self.check()
            yield
        finally:
            self._stops_at_once = False

    def check(self) -> None:
        """Raise `Stop` if a signal has arrived."""
        if self.received:
            self._stops_at_once = False
            raise Stop

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        if self._stops_at_once:
            self.check()
