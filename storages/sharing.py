"""Keeping a buffer whole and its draws apart, among threads, signal handlers and processes."""

import _thread
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from storages import checks
from storages.native.intrinsics import Random

_SIGNALS = signal.valid_signals()
_guards: weakref.WeakValueDictionary[int, Guard] = weakref.WeakValueDictionary()
_forking = threading.local()
_RLock: Any = _thread.RLock  # it knows its owner; its stub hides that, and calls it final


class Lock(_RLock):
    """For `with` blocks. It refuses the thread that holds it, and Ctrl-C never leaves it taken."""

    refusal = (
        "this buffer is in the middle of a call, so a signal handler, sampler or view "
        "cannot call it; let a handler set a flag, and act on it between calls"
    )

    def __enter__(self) -> None:
        """Python 3.14 handles signals between a built-in `__enter__` and the block it guards.

        It does not after one that is written in Python. `__exit__` must stay built in, since a
        signal can come at the start of any Python function.
        """
        if self._is_owned():
            raise RuntimeError(self.refusal)
        try:
            self.acquire()
        except BaseException:
            if self._is_owned():
                self.release()
            raise


class Guard(Lock):
    """A buffer's lock, with its random generator."""

    def __init__(self, seed: int | None) -> None:
        self.random = Random(0)
        self.reseed(seed)
        _guards[id(self)] = self

    def reseed(self, seed: int | None) -> None:
        """Start the random numbers anew."""
        fresh = np.random.PCG64(None if seed is None else checks.integer("seed", seed, low=0))
        with self:
            self.random.bit_generator.state, self.num_children = fresh.state, 0

    def branch(self, child: int) -> None:
        """Go on with random numbers of this child's own, which still follow from the seed."""
        bits = self.random.bit_generator
        bits.state = np.random.PCG64([*bits.state["state"].values(), child]).state


@contextmanager
def signals_postponed() -> Iterator[None]:
    """Run the handlers of signals only after the block, for code that they must not break into."""
    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as postponed, ExitStack() as handlers:
        postpone: Callable[..., object] = postponed.callback
        for number in _SIGNALS if is_main else ():
            if callable(handler := signal.getsignal(number)):
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, partial(postpone, handler))
        yield


def _before_fork() -> None:
    """Wait until no other thread is inside a buffer: in the child it would never finish."""
    _forking.guards = [guard for ref in _guards.valuerefs() if (guard := ref())]
    for guard in _forking.guards:
        guard.acquire()
        guard.num_children += 1


def _after_fork(in_child: bool) -> None:
    for guard in vars(_forking).pop("guards", ()):
        if in_child:
            guard.branch(guard.num_children)
        guard.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
