"""One module for each library, with a function for each operation that it offers.

A function takes a workload and the operation's sizes, and returns a call to time for each
configuration worth trying. The fastest one counts. A peer's time ends at its own kind of output,
and ours at torch tensors.
"""

from collections.abc import Callable
from typing import Any

Calls = dict[str, Callable[[], Any]]


def after(saving: Calls, loading: Calls) -> Calls:
    """`loading`, once `saving` has written what it reads."""
    for call in saving.values():
        call()
    return loading
