"""Sharing a large copy among as many threads as torch is set to use."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import torch

MIN_SHARED_BYTES = 3 << 20  # below this, waking a thread costs more than it saves
_MAX_THREADS = 4  # a few threads use up the memory bandwidth


@functools.cache
def _workers(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MAX_THREADS - 1, thread_name_prefix="relive")


def share(work: Callable[..., None], arguments: tuple[Any, ...], count: int) -> None:
    """Call `work(*arguments, start, stop)` on ranges that together make up `range(count)`."""
    parts = min(torch.get_num_threads(), _MAX_THREADS)
    edges = [count * part // parts for part in range(parts + 1)]
    others = [
        _workers(os.getpid()).submit(work, *arguments, start, stop)
        for start, stop in pairwise(edges[1:])
    ]
    work(*arguments, 0, edges[1])
    for other in others:
        other.result()
