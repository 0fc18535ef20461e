"""The one writer of a store, which the threads of its process take turns at."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate

import numpy as np

from storages.episodes.arrays import NotWritten
from storages.episodes.description import Description
from storages.episodes.drafts import Draft, Values
from storages.episodes.places import Place
from storages.episodes.slots import Slots
from storages.sharing import Lock


class _Turn(Lock):
    refusal = (
        "a signal handler cannot write episodes in the middle of a write; "
        "have it set a flag, and write from the main loop"
    )


def _in_turn[**Arguments](
    method: Callable[Concatenate[Writer, Arguments], None],
) -> Callable[Concatenate[Writer, Arguments], None]:
    """Let one call write at a time."""

    @functools.wraps(method)
    def wait_and_call(self: Writer, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self._check_process()  # a fork may have copied a taken turn, which nobody would end
        with self._turn:
            self._check_lock()
            method(self, *args, **kwargs)

    return wait_and_call


class Writer:
    """Holds a store's lock and each thread's open episodes, for which it keeps room."""

    def __init__(self, place: Place, wanted: Description, overwrite: bool) -> None:
        place.folder.mkdir(parents=True, exist_ok=True)
        self._lock = place.lock_for_writing()
        try:
            place.prepare(wanted, overwrite)
            stored = place.describe()  # its fields may be in another order
            stored.check_match(wanted, place.path)
            self.slots = Slots(place, stored, "r+")
            self.slots.recover()
        except BaseException:
            self._lock.release()
            raise
        self._path, self._process = place.path, os.getpid()
        self._turn = _Turn()
        self._drafts: dict[threading.Thread, Draft] = {}

    @property
    def is_open(self) -> bool:
        """Whether this process may write. The child of a fork may not."""
        return self._process == os.getpid() and self._lock.is_locked

    @property
    def draft(self) -> Draft | None:
        """The open episodes of this thread."""
        return self._drafts.get(threading.current_thread())

    def check_open(self) -> None:
        """Refuse to write after `close`, or in the child of a fork."""
        self._check_process()
        self._check_lock()

    @_in_turn
    def append(self, values: Values, length: int) -> None:
        """Store one episode."""
        self._check_room(1)
        self.slots.append(values, length)

    @contextmanager
    def block(self, count: int, meta: Values) -> Iterator[None]:
        """Open `count` episodes for this thread, and store them unless the block raises."""
        if self.draft:
            raise ValueError("an episode is already open; call advance_episode() first")
        thread = threading.current_thread()  # another one may collect an abandoned block
        try:
            self._begin_block(Draft(count, in_block=True, meta=meta))
            yield
            self.end(None)
        finally:
            self._drafts.pop(thread, None)

    @_in_turn
    def extend(self, count: int, steps: list[Values], meta: Values) -> None:
        """Add steps and meta fields to this thread's `count` episodes, opening them if need be."""
        draft, limit = self.draft or self._begin(Draft(count)), self.slots.description.max_timesteps
        if draft.count != count:
            raise ValueError(f"{draft.count} episodes are open, but this step is for {count}")
        if len(draft.steps) + len(steps) > limit:
            raise ValueError(f"the episode already has max_timesteps={limit} steps")
        draft.steps += steps
        draft.meta |= meta

    @_in_turn
    def end(self, count: int | None) -> None:
        """Store this thread's open episodes, of which there must be `count` if that is given."""
        draft = self.draft
        if draft and draft.steps and count not in (None, draft.count):
            raise ValueError(f"batch_size is {count}, but {draft.count} episodes are open")
        if not (draft and draft.steps) and self._threads_outside_blocks():
            raise ValueError("the steps were stored by another thread, which must end its episode")
        if draft:
            self._store_draft(threading.current_thread())

    @_in_turn
    def rewrite(self, slots: np.ndarray, start: int, changes: Values) -> None:
        """Change stored episodes from step `start` on."""
        _see_through(lambda: self.slots.rewrite(slots, start, changes))

    @_in_turn
    def set_values(
        self, name: str, slots: np.ndarray, step: int | None, values: np.ndarray
    ) -> None:
        """Change one step, or a meta field, of stored episodes and of this thread's open ones.

        Open episodes go by the slots that they will take, also where others are still in them.
        """
        about, draft = self.slots.description, self.draft or Draft(0)
        rows = (slots - self.slots.num_stored) % about.max_episodes
        is_open = rows < draft.count
        for slot, in_draft in zip(slots.tolist(), is_open):
            if not 0 <= slot < (about.max_episodes if in_draft else self.slots.num_episodes):
                raise ValueError(
                    f"episode {slot} is neither one of the {self.slots.num_episodes} stored ones, "
                    "nor open in this thread"
                )
            length = len(draft.steps) if in_draft else self.slots.lengths[slot]
            if step is not None and step >= length:
                raise ValueError(f"episode {slot} has {length} steps, so it has no step {step}")
        stored = values[~is_open] if step is None else values[~is_open, None]

        def write() -> None:
            self.slots.rewrite(slots[~is_open], step or 0, {name: stored})
            for row, value in zip(rows[is_open], values[is_open]):
                draft.set(name, step, row, value, self.slots.defaults[name])

        _see_through(write)

    @_in_turn
    def clear(self) -> None:
        """Forget the stored episodes, and this thread's open ones."""
        self.slots.clear()
        self._drafts.pop(threading.current_thread(), None)

    def flush(self) -> None:
        """Wait for the disk, the index last. Flushing a map is not enough on every system."""
        for mapped in reversed(self.slots.maps):
            mapped.flush()
            with open(str(mapped.filename), "r+b") as file:
                os.fsync(file.fileno())

    @_in_turn
    def close(self, store_open: bool) -> None:
        """Flush and unlock, with `store_open` after ending the episodes that no block will end."""
        for thread in self._threads_outside_blocks() if store_open else ():
            self._store_draft(thread)
        self.flush()
        self._lock.release()

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise ValueError(
                f"{self._path} is read-only in a forked process, since it has one writer; "
                "send the episodes to that one, or give each process a store of its own"
            )

    def _check_lock(self) -> None:
        if not self._lock.is_locked:
            raise ValueError(f"{self._path} was closed, so it is read-only")

    def _check_room(self, count: int) -> None:
        about = self.slots.description
        opened = sum(draft.count for draft in list(self._drafts.values()))
        if not about.circular and self.slots.num_episodes + opened + count > about.max_episodes:
            raise ValueError(
                f"the buffer is full: {count} more would pass max_episodes={about.max_episodes}; "
                "make it circular=True, or clear() it"
            )

    @_in_turn
    def _begin_block(self, draft: Draft) -> None:
        self._begin(draft)

    def _begin(self, draft: Draft) -> Draft:
        self._check_room(draft.count)
        self._drafts[threading.current_thread()] = draft
        return draft

    def _threads_outside_blocks(self) -> list[threading.Thread]:
        drafts = self._drafts.copy()  # a block that raises takes no turn to leave
        return [thread for thread, draft in drafts.items() if draft.steps and not draft.in_block]

    def _store_draft(self, thread: threading.Thread) -> None:
        draft = self._drafts[thread]
        episodes, first = draft.episodes(self.slots.defaults), self.slots.num_stored

        def store_the_rest() -> None:
            self._drafts.pop(thread, None)
            for episode in episodes[self.slots.num_stored - first :]:
                self.slots.append(episode, len(draft.steps))

        try:
            _see_through(store_the_rest)
        except NotWritten:  # `advance_episode` can then be called again
            self._drafts[thread] = draft.without_first(self.slots.num_stored - first)
            raise


def _see_through(write: Callable[[], None]) -> None:
    """Let Ctrl-C take effect only after a write, which must be safe to run again."""
    try:
        write()
    except NotWritten:
        raise
    except BaseException:
        write()
        raise
