"""The stored steps of one buffer: their index, their payload, and the write that joins the two."""

from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from storages import timeline
from storages.checkpoint import Archive
from storages.envs import EnvShape
from storages.fields import Declaration
from storages.frames import Payload
from storages.items import Items
from storages.lowlevel import aligned_zeros
from storages.memory import HostMemory
from storages.ring import Cursor, Geometry
from storages.schema import GROUPS, Nest, Schema
from storages.sequences import Sequences
from storages.staging import Staging
from storages.timeline import CELL, STEP, TAIL

# Gets `changes` and their count: `slot` for each new item and `~slot` for each that is gone.
Listener = Callable[[np.ndarray, int], None]

MAX_SLOTS = 2**31 - 2  # side entries are int32
_INDEX_BYTES_PER_SLOT = CELL.itemsize + 10  # with the item bits and a priority tree
_CHUNK_CELLS = 1 << 16
_COUNTERS = ("num_steps", "num_added", "num_ended", "ended_returns")
_NO_STATES = np.zeros(0, np.int32)


class Trajectories:
    """A ring of steps that knows its episodes. It is not thread-safe, and draws nothing."""

    def __init__(
        self,
        size: int,
        envs: EnvShape,
        rules: int,
        n_step: int,
        sequences: Sequences | None,
        depths: Mapping[str, int],
        declared: Mapping[str, Declaration],
        memory: HostMemory,
    ) -> None:
        self.envs, self._rules, self._depths = envs, rules, depths
        self._declared, self._memory = declared, memory
        frames = max(depths.values(), default=1)
        cursor = self.cursor = Cursor(size, envs.num_proc, spare_rows=frames)
        memory.check_fit(0, cursor.slots * _INDEX_BYTES_PER_SLOT)
        if cursor.slots > MAX_SLOTS:
            raise ValueError(f"capacity must be below {MAX_SLOTS:,}, got {cursor.capacity:,}")

        # A transition is a sequence of one step that need not wait for its n-step window.
        item = sequences or Sequences(1)
        wait = item.length + n_step if sequences else 1
        self.stride = item.stride
        ring = envs.num_proc, cursor.capacity, cursor.slots, frames
        self.geometry = Geometry(*ring, n_step, item.burn_in, item.length, item.stride, wait)

        self.cells = aligned_zeros((cursor.slots,), CELL)
        self.tails = np.zeros(envs.num_proc, TAIL)
        self.items = Items(cursor)
        self.payload: Payload | None = None  # the first row decides its fields
        self.num_steps = self.num_added = self.num_ended = 0
        self.ended_returns = 0.0

        # A chunk never laps the ring, so its cells go to distinct places.
        chunk_rows = min(size, max(1, _CHUNK_CELLS // envs.num_proc))
        self._chunk = chunk_rows * envs.num_proc
        most_changes = (2 * chunk_rows + wait + item.burn_in) * envs.num_proc
        self._changes = np.zeros(2 * most_changes, np.int64)
        self._latest: Staging
        self._spare: Staging
        self._row_lead = (envs.num_proc,) if envs.batched else ()

    @property
    def index_nbytes(self) -> int:
        """The bytes of everything but payload."""
        return self.cells.nbytes + self.items.bits.nbytes + self.items.counts.nbytes

    def write(
        self,
        num_rows: int | None,
        values: tuple[Any, ...],
        signals: list[Any],
        infos: Sequence[Any],
        listener: Listener | None,
        valid: np.ndarray | None = None,
    ) -> None:
        """Store rows, or raise and store nothing. With `num_rows=None` there is no time axis.

        `valid` says which cells are steps, in place of the autoreset mode.
        """
        lead = self._row_lead if num_rows is None else (num_rows, *self._row_lead)
        payload = self.payload or self._prepare(
            Schema.infer(values[:4], lead, self._declared, self.envs.batched)
        )
        num_proc, latest = self.envs.num_proc, self._latest
        staged = self._spare if num_rows is None else Staging(payload, lead, num_proc, latest)
        has_final_obs, rules = self.envs.autoreset == "same_step" and valid is None, self._rules
        staged.fill(values, signals, infos if has_final_obs else None, latest)
        if valid is not None:
            staged.marks[~valid.ravel()] = timeline.ABSENT
            rules &= ~timeline.SKIP_RESET_ROWS
        fault, cell, num_first_obs, num_states = timeline.classify(
            self.geometry, rules, self.tails, staged.signals, staged.marks, staged.roles
        )
        if fault:
            raise staged.error(fault, cell)
        if num_first_obs:
            payload.first_obs.reserve(num_first_obs)
        if payload.has_states:
            payload.states.reserve(num_states)

        self.payload = payload
        if num_rows is None:
            self._commit(payload, staged, 0, num_proc, listener)
            return
        for start in range(0, len(staged.marks), self._chunk):
            stop = min(start + self._chunk, len(staged.marks))
            self._commit(payload, staged, start, stop, listener)

    def cut(self, listener: Listener | None) -> None:
        """End every open trajectory, and forget pending resets."""
        items, end = self.items, self.cursor.end
        arguments = self.geometry, end, self.tails, items.bits, items.counts, self._changes
        counts: list[int] = []
        try:
            counts.extend(starmap(timeline.cut, (arguments,)))  # as in `_commit`
            if listener:
                listener(self._changes, counts[0])
        except BaseException:
            if listener and counts:
                listener(self._changes, counts[0])
            raise

    def holds_step(self, ids: np.ndarray) -> np.ndarray:
        """Whether each id is a step that is still stored."""
        cursor = self.cursor
        is_step = self.cells["flags"][ids % cursor.slots] & STEP != 0
        return is_step & (ids >= cursor.start) & (ids < cursor.end)

    def _prepare(self, schema: Schema) -> Payload:
        slots, num_proc = self.cursor.slots, self.envs.num_proc
        index_nbytes = slots * _INDEX_BYTES_PER_SLOT
        payload = Payload(schema, self._depths, self._memory, slots, self.stride, index_nbytes)
        # Two rows take turns, so that the last next_obs stays at hand without a copy.
        self._latest = Staging(payload, self._row_lead, num_proc)
        self._spare = Staging(payload, self._row_lead, num_proc)
        return payload

    def _commit(
        self, payload: Payload, staged: Staging, start: int, stop: int, listener: Listener | None
    ) -> None:
        end, items = self.cursor.end, self.items
        free_states = payload.states.free if payload.has_states else _NO_STATES
        arguments = (
            self.geometry, end, self.cells, self.tails, items.bits, items.counts,
            payload.first_obs.free, free_states, staged.signals, staged.roles, start, stop,
            staged.refs, self._changes,
        )  # fmt: skip
        # Ctrl-C must not leave an index without its payload. `extend` keeps the kernel's result
        # before Python can handle a signal, and finishing twice does no harm.
        outcomes: list[Any] = []
        try:
            outcomes.extend(starmap(timeline.commit, (arguments,)))
            self._finish_commit(outcomes[0], payload, staged, start, stop, listener, end)
        except BaseException:
            if outcomes:
                self._finish_commit(outcomes[0], payload, staged, start, stop, listener, end)
            raise

    def _finish_commit(
        self,
        outcome: tuple[int, int, int, int, float],
        payload: Payload,
        staged: Staging,
        start: int,
        stop: int,
        listener: Listener | None,
        end: int,
    ) -> None:
        if self.cursor.end != end:
            return
        count, added, evicted, ended, returns = outcome
        scatter, block, refs = self._memory.scatter, staged.block, staged.refs
        scatter(block, payload.records, payload.first_obs.table, refs, staged.moves, start, stop)
        if payload.has_states:
            states = payload.states.table
            scatter(block, states, states, refs, staged.state_moves, start, stop)
        if listener:
            listener(self._changes, count)
        if staged is not self._spare:
            for kept, new in zip(self._spare.next_obs, staged.next_obs):
                kept[...] = new[stop - self.envs.num_proc : stop]
        # No call follows this one, so no signal can come between these lines.
        self.cursor.advance(stop - start)
        self._latest, self._spare = self._spare, self._latest
        self.num_added += added
        self.num_steps += added - evicted
        self.num_ended += ended
        self.ended_returns += returns

    def arrays(self) -> dict[str, Any]:
        """Views of all that is stored, by their names in a saved file."""
        cells = self.cells[: self.cursor.used_slots]
        arrays = self._index_arrays()
        if payload := self.payload:
            arrays["records"] = payload.records[: len(cells)]
            arrays["first_obs"] = payload.first_obs.rows_in_use(cells["first_obs"])
            arrays["states"] = payload.states.rows_in_use(cells["state"])
            arrays["latest_obs"] = self._latest.next_obs_bytes
        return arrays

    def _index_arrays(self) -> dict[str, Any]:
        used = self.cursor.used_slots
        items = self.items.bits[: used // 64 + 1]
        return {"cells": self.cells[:used], "tails": self.tails, "items": items}

    def header(self) -> dict[str, Any]:
        """All that is stored besides the arrays, as plain values."""
        nests = self.payload.schema.nests if self.payload else []
        schema = {root: nest.to_json() for root, nest in zip(GROUPS, nests)}
        return {"end": self.cursor.end, "schema": schema} | {n: getattr(self, n) for n in _COUNTERS}

    def restore(self, header: Mapping[str, Any], archive: Archive) -> None:
        """Fill a fresh ring from what `header` and `arrays` gave."""
        self.cursor.seek(header["end"])
        for name in _COUNTERS:
            setattr(self, name, header[name])
        index = self._index_arrays()
        for name, array in index.items():
            archive.read_into(name, array)
        self.items.recount()
        if not header["schema"]:
            return
        nests = [Nest.from_json(root, *header["schema"][root]) for root in GROUPS]
        self.payload = self._prepare(Schema(nests, self._declared, self.envs.batched))
        self.payload.first_obs.claim(index["cells"]["first_obs"])
        self.payload.states.claim(index["cells"]["state"])
        for name, array in self.arrays().items():
            if name not in index:
                archive.read_into(name, array)
