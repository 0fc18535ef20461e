"""An actor's end of a sharded buffer: it gathers rows, and sends them a chunk at a time."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from storages.distributed.chunks import Tray
from storages.distributed.cluster import result
from storages.distributed.messages import Chunk, Position, in_pieces
from storages.sharing import Lock, signals_postponed

MAX_UNANSWERED = 2  # chunks on their way, for each writer
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Writer:
    """Adds one actor's steps. Get it from `ShardedBuffer.writer`, and pass it to any Ray process.

    A call waits while the rate limit holds, or while the shard is down and the queue is full.
    Bad input raises at once, and stores nothing. Only fields that are unlike another writer's
    raise from a later call.
    """

    def __init__(self, shard: Any, index: int, options: Mapping[str, Any], chunk_rows: int) -> None:
        self._arguments = shard, index, options, chunk_rows
        self._index, self._options, self._chunk_rows = index, options, chunk_rows
        # Ray sends each call again until a shard answers, and the shard ignores repeats.
        self._receive = shard.receive.options(max_task_retries=-1)
        self._lock = Lock()
        self._tray: Tray | None = None  # the first row decides its size
        self._num_unsent = 0
        self._position: Position | None = None
        self._unanswered: deque[Any] = deque()
        self._is_held = False  # by the rate limit, as the shard last said

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, so the writer of a restarted actor cuts what its last left open."""
        return Writer, self._arguments

    def __enter__(self) -> Writer:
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
        errors: Any = None,
    ) -> None:
        """Copy in one time row, as a buffer's `add` does. A full chunk is sent."""
        values = obs, action, extras, state, next_obs
        signals = reward, terminated, truncated, terminal
        with self._lock:
            if self._tray is None:
                probe = Tray(self._options, 1, self._options.get("compress", False))
                probe.put(values, signals, info, None)
                self._chunk_rows = min(self._chunk_rows, probe.rows_that_fit())
                self._tray = Tray(self._options, self._chunk_rows)
            if self._num_unsent == self._chunk_rows:  # the last call failed to send them
                self._send()
            self._num_unsent += 1  # first, since rows that Ctrl-C left uncounted would overflow
            self._tray.put(values, signals, info, errors)
            if self._num_unsent == self._chunk_rows:
                self._send()
                self._await(MAX_UNANSWERED - 1)

    def cut(self) -> None:
        """End every env's trajectory as a truncation would. Call it after `envs.reset()`."""
        with self._lock:
            if self._tray is not None:
                self._tray.cut()
            self._send(then_cut=True)
            self._await(MAX_UNANSWERED - 1)

    def flush(self) -> None:
        """Send the rows of an unfinished chunk, and wait until the shard has stored everything."""
        with self._lock:
            if self._num_unsent:
                self._await(MAX_UNANSWERED - 1)  # a limit that held at the last flush holds now
                self._send()
            self._await(0, obeys_limit=False)

    def _call(self, method: str, *arguments: Any) -> Any:
        with signals_postponed():  # Ctrl-C could leave a lock of Ray's taken
            return self._receive.remote(*in_pieces(method, *arguments))

    def _send(self, then_cut: bool = False) -> None:
        last = self._position or result(self._call("open", self._index))
        with signals_postponed():  # rows that have left the tray must reach the shard
            self._position = last.following()
            steps = None if self._tray is None else self._tray.pack()
            self._num_unsent = 0
            chunk = Chunk(self._index, self._position, steps, then_cut)
            self._unanswered.append(self._call("write", chunk))

    def _await(self, most_unanswered: int, obeys_limit: bool = True) -> None:
        while len(self._unanswered) > most_unanswered:
            self._is_held = not result(self._unanswered.popleft())
        pause = _FIRST_PAUSE
        while obeys_limit and self._is_held:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._is_held = not result(self._call("has_room"))
