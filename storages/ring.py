"""The `[time, num_proc]` ring: how ids, rows and slots relate.

The cell of env `e` in the r-th row ever added has id `r * num_proc + e`. Ids never wrap: a cell
lives in slot `id % slots`, until a later row takes that slot.
"""

from typing import Any, NamedTuple

import numpy as np

from storages import checks
from storages.fields import as_ids
from storages.lowlevel import inline


class Geometry(NamedTuple):
    """The sizes that kernels need."""

    num_proc: int
    capacity: int  # cells that can be read
    slots: int  # cells that are kept; the rest hold older frames of the oldest cell
    frames: int  # frames in the deepest stack
    n_step: int
    burn_in: int
    length: int
    stride: int  # steps from one item to the next in a trajectory
    wait: int  # steps that an item needs before it can be drawn


@inline
def later(g: Geometry, slot: int) -> int:
    """The slot of the same env's next row."""
    slot += g.num_proc
    return slot - g.slots if slot >= g.slots else slot


@inline
def earlier(g: Geometry, slot: int) -> int:
    """The slot of the same env's previous row."""
    slot -= g.num_proc
    return slot + g.slots if slot < 0 else slot


def last_occurrences(ids: np.ndarray) -> np.ndarray:
    """Whether each id is the last of its duplicates. Writes to one place have no order on a GPU."""
    is_last = np.zeros(len(ids), bool)
    is_last[~np.unique(ids[::-1], return_index=True)[1]] = True
    return is_last


class Cursor:
    """The write position of a ring that shows its newest `size` rows."""

    def __init__(self, size: int, num_proc: int, spare_rows: int = 0) -> None:
        self.size, self.num_proc = size, num_proc
        self.capacity = size * num_proc
        self.slots = (size + spare_rows) * num_proc
        self.start = 0  # the oldest id that can be read
        self.end = 0  # the next id to be given out

    def advance(self, count: int) -> None:
        """Move past `count` new cells."""
        self.end += count
        if self.end - self.start > self.capacity:
            self.start = self.end - self.capacity

    @property
    def num_rows(self) -> int:
        """How many rows can be read."""
        return (self.end - self.start) // self.num_proc

    @property
    def used_slots(self) -> int:
        """How many slots, from slot 0, were ever written."""
        return min(self.end, self.slots)

    def seek(self, end: Any) -> None:
        """Go to a saved position."""
        self.start = self.end = 0
        self.advance(checks.integer("end", end, 0, 2**62))
        if self.end % self.num_proc:
            raise ValueError(f"end must be a multiple of num_proc, got {end}")

    def ids(self, rows: Any) -> np.ndarray:
        """The `[..., num_proc]` ids of an int, slice or array of rows; 0 is oldest, -1 newest."""
        count = self.num_rows
        rows = (
            np.arange(*rows.indices(count)) if isinstance(rows, slice) else as_ids("indices", rows)
        )
        outside = (rows < -count) | (rows >= count)
        if outside.any():
            raise IndexError(f"row {rows[outside][0]} is out of range for {count} stored rows")
        rows = np.where(rows < 0, rows + count, rows)
        return self.start + rows[..., None] * self.num_proc + np.arange(self.num_proc)

    def check_given_out(self, ids: np.ndarray) -> None:
        """Raise for an id that no cell ever had."""
        unknown = ids[(ids < 0) | (ids >= self.end)]
        if len(unknown):
            raise ValueError(f"idxs holds {unknown[0]}, but the ids so far are in [0, {self.end})")
