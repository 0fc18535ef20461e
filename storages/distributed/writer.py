"""An actor's end of a sharded buffer: it gathers rows, and sends them a chunk at a time."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from storages.distributed.cluster import result
from storages.distributed.lane import Recipe
from storages.distributed.messages import Chunk, Position
from storages.distributed.rows import NO_ROWS, Rows

MAX_UNANSWERED = 2  # chunks on their way, for each writer
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Writer:
    """Adds one actor's steps. Get it from `ShardedBuffer.writer`, and pass it to any Ray process.

    A call waits while the rate limit holds, or while the shard is down and the queue is full.
    Wrong fields, shapes and dtypes raise at once. What only the shard can see, such as a gap,
    raises from a later call: that chunk is not stored, and the trajectories are cut there.
    """

    def __init__(self, shard: Any, lane: int, recipe: Recipe, chunk_rows: int) -> None:
        self._arguments = shard, lane, recipe, chunk_rows
        self._lane, self._options, self._chunk_rows = lane, recipe.options, chunk_rows
        # Ray sends these again until a shard answers, and the shard ignores repeats.
        self._open, self._write, self._has_room = (
            method.options(max_task_retries=-1)
            for method in (shard.open, shard.write, shard.has_room)
        )
        self._lock = threading.Lock()
        self._rows: Rows | None = None
        self._position: Position | None = None
        self._resetting = np.zeros(recipe.options["envs"].num_proc, bool)
        self._unanswered: deque[Any] = deque()
        self._is_held = False  # by the rate limit, as the shard last said

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, so the writer of a restarted actor cuts what its last left open."""
        return Writer, self._arguments

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            self.flush()

    def add(
        self,
        obs: Any,
        action: Any,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        terminal: Any = None,
        state: Any = None,
        extras: dict[str, Any] | None = None,
    ) -> None:
        """Copy in one time row, as a buffer's `add` does. A full chunk is sent."""
        state = state if state is not None and self._options.get("sequences") else ()
        values = obs, action, {} if extras is None else extras, state, next_obs
        with self._lock:
            rows = self._rows or Rows(self._options, values, self._chunk_rows)
            rows.append(values, (reward, terminated, truncated, terminal), info)
            self._rows = rows
            if rows.is_full:
                self._send(then_cut=False)
                self._await(MAX_UNANSWERED - 1)

    def cut(self) -> None:
        """End every env's trajectory as a truncation would. Call it after `envs.reset()`."""
        with self._lock:
            self._send(then_cut=True)
            self._await(MAX_UNANSWERED - 1)

    def flush(self) -> None:
        """Send the rows of an unfinished chunk, and wait until the shard has stored everything."""
        with self._lock:
            if self._rows and self._rows.count:
                self._await(MAX_UNANSWERED - 1)  # a limit that held at the last flush holds now
                self._send(then_cut=False)
            self._await(0, obeys_limit=False)

    def _send(self, then_cut: bool) -> None:
        rows = self._rows.take() if self._rows and self._rows.count else NO_ROWS
        position = (self._position or result(self._open.remote(self._lane))).following()
        chunk = Chunk(self._lane, position, rows, self._resetting, then_cut)
        self._position = position
        self._unanswered.append(self._write.remote(chunk))  # which copies the rows
        if then_cut:
            self._resetting = np.zeros_like(self._resetting)
        elif self._options["envs"].autoreset == "next_step":
            for ended in np.logical_or(rows["terminated"], rows["truncated"]):
                self._resetting = ended & ~self._resetting

    def _await(self, most_unanswered: int, obeys_limit: bool = True) -> None:
        while len(self._unanswered) > most_unanswered:
            self._is_held = not result(self._unanswered.popleft())
        pause = _FIRST_PAUSE
        while obeys_limit and self._is_held:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._is_held = not result(self._has_room.remote())
