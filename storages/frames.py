"""The payload, with each observation and each frame stored once.

A step's record holds the newest frame of its `next_obs`, then its action and extras. Its `obs` is
the previous step's `next_obs`, so only a trajectory's first observation needs a place of its own,
in a side store. An observation that is not a stack counts as a stack of one frame.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from storages import checks
from storages.blocks import Layout
from storages.copies import Move, as_table
from storages.fields import Field, copy_checked
from storages.memory import HostMemory
from storages.schema import Schema

_GROWTH = 8  # a side store grows by an eighth: it can be large, so doubling would waste memory


def stack_depths(frame_stack: Any) -> dict[str, int]:
    """Check `frame_stack`, and key it by leaf name. The key "obs" stands for every leaf."""
    given = frame_stack if isinstance(frame_stack, Mapping) else {"obs": frame_stack}
    return {
        key if str(key).partition(".")[0] == "obs" else f"obs.{key}": checks.integer(
            "frame_stack", depth, high=1024
        )
        for key, depth in given.items()
    }


class SideStore:
    """Entries that only some steps have. Entry 0 stays zero, and stands for none."""

    def __init__(self, memory: HostMemory, width: int, rows_per_entry: int, limit: int) -> None:
        self._memory, self._rows_per_entry, self._limit = memory, rows_per_entry, limit
        self.table = memory.allocate(rows_per_entry, width)
        self.free = np.zeros(1, np.int32)  # a count, then a stack of that many entries

    def reserve(self, count: int) -> None:
        """Make sure that `count` more steps can take an entry."""
        spare, size = int(self.free[0]), len(self.free) - 1
        if spare >= count or size >= self._limit:
            return
        new_size = min(max(size + count - spare, size + size // _GROWTH + 16), self._limit)
        rows, width = (new_size + 1) * self._rows_per_entry, self.table.shape[1]
        self._memory.check_fit(rows * width, 0)
        table = self._memory.allocate(rows, width)
        if size:
            table[: len(self.table)] = self.table
        self.table = table
        self._set_free(np.append(np.arange(new_size, size, -1), self.free[1 : spare + 1]), new_size)

    def rows_in_use(self, entries: np.ndarray) -> Any:
        """The table, up to the last of `entries`."""
        return self.table[: (int(entries.max(initial=0)) + 1) * self._rows_per_entry]

    def claim(self, entries: np.ndarray) -> None:
        """In an empty store, make room for `entries` and take them."""
        taken = entries[entries != 0]
        if ((taken < 0) | (taken > self._limit)).any() or len(np.unique(taken)) < len(taken):
            raise ValueError("its steps point at side entries that cannot exist")
        self.reserve(int(taken.max(initial=0)))
        size = len(self.free) - 1
        self._set_free(np.setdiff1d(np.arange(1, size + 1), taken, assume_unique=True)[::-1], size)

    def _set_free(self, entries: np.ndarray, size: int) -> None:
        self.free = np.zeros(size + 1, np.int32)
        self.free[0], self.free[1 : len(entries) + 1] = len(entries), entries


class Payload:
    """The tables of a buffer, and the moves between them and a block of fields."""

    def __init__(
        self,
        schema: Schema,
        depths: Mapping[str, int],
        memory: HostMemory,
        slots: int,
        stride: int,
        index_nbytes: int,
    ) -> None:
        self.schema, self.memory = schema, memory
        self.depths = leaf_depths(schema.obs.fields, depths)
        self.num_frames = max(depths.values(), default=1)
        self.step_fields = schema.action.fields + schema.extras.fields
        frames = [field.nbytes // k for field, k in zip(schema.obs.fields, self.depths)]
        offsets = _offsets(frames + [field.nbytes for field in self.step_fields])
        self._frame_offsets, self._step_offsets = offsets[: len(frames)], offsets[len(frames) :]
        self._state_offsets = _offsets(field.nbytes for field in schema.state.fields)

        width, state_width, num_states = offsets[-1], self._state_offsets[-1], slots // stride
        memory.check_fit(slots * width + num_states * state_width, index_nbytes)
        self.records = memory.allocate(slots, width)
        self.first_obs = SideStore(memory, sum(frames), self.num_frames, slots)
        self.states = SideStore(memory, state_width, 1, slots)
        self.has_states = bool(schema.state.fields)
        if self.has_states:
            self.states.reserve(num_states + num_states // 500)  # envs are not in phase

    @property
    def nbytes(self) -> int:
        """The bytes of all tables."""
        return sum(t.nbytes for t in (self.records, self.first_obs.table, self.states.table))

    def obs_moves(
        self, spans: Sequence[slice], first_ref: int, newest_only: bool = False
    ) -> list[Move]:
        """Moves for the observation at `spans`, whose frames have the refs from `first_ref` on."""
        moves = []
        leaves = zip(self.schema.obs.fields, self.depths, self._frame_offsets, spans)
        for field, depth, in_record, span in leaves:
            nbytes = field.nbytes // depth
            for back in reversed(range(1 if newest_only else depth)):
                in_block = span.start + (depth - 1 - back) * nbytes
                moves.append(Move(first_ref + back, in_record, nbytes, in_block, field.nbytes))
        return moves

    def step_moves(self, spans: Sequence[slice]) -> list[Move]:
        """Moves for the action and extras at `spans`, by ref 0."""
        return _whole_moves(0, self.step_fields, self._step_offsets, spans)

    def state_moves(self, spans: Sequence[slice], ref: int) -> list[Move]:
        """Moves for the recurrent state at `spans`."""
        return _whole_moves(ref, self.schema.state.fields, self._state_offsets, spans)

    def rewrite(self, field: Field, slots: np.ndarray, values: Any) -> None:
        """Write `values` to one field of the records in `slots`, except at NOWHERE."""
        block, (target,) = self.memory.new_block(Layout([field], [slots.shape]))
        copy_checked(field.name, target, values)
        in_record = self._step_offsets[self.step_fields.index(field)]
        moves = as_table([Move(0, in_record, field.nbytes, 0, field.nbytes)])
        self.memory.scatter(block, self.records, self.records, slots[None], moves, 0, len(slots))


def _offsets(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, initial=0))


def _whole_moves(
    ref: int, fields: Sequence[Field], offsets: Sequence[int], spans: Sequence[slice]
) -> list[Move]:
    parts = zip(fields, offsets, spans)
    return [Move(ref, offset, f.nbytes, span.start, f.nbytes) for f, offset, span in parts]


def leaf_depths(fields: Sequence[Field], depths: Mapping[str, int]) -> list[int]:
    """How many frames each leaf of the observation holds."""
    names = [field.name for field in fields]
    for name in depths.keys() - {"obs", *names}:
        raise ValueError(f"frame_stack names {name}, but the observation has only {names}")
    found = [depths.get(name, depths.get("obs", 1)) for name in names]
    for field, depth in zip(fields, found):
        if depth > 1 and (not field.shape or field.shape[0] % depth):
            raise ValueError(
                f"frame_stack={depth} needs the frames on the first axis of {field.name}, "
                f"whose shape is {field.shape}"
            )
    return found
