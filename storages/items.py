"""Which ids can be drawn: a bit for each slot, under a sum tree that counts the bits.

Reset rows and the steps between sequence starts leave holes among the ids. The tree finds the
i-th item in O(log N) however sparse the items are.
"""

import numpy as np

from storages import sum_tree
from storages.lowlevel import RandomSource, count_ones, inline, kernel, next_random
from storages.ring import Cursor
from storages.sum_tree import ROOT, first_leaf, mass_before, refresh, step_down


class Items:
    """The set of drawable cells of a ring."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.bits = np.zeros(cursor.slots // 64 + 1, np.int64)
        self.counts = sum_tree.new_tree(len(self.bits))

    def __len__(self) -> int:
        return int(self.counts.item(ROOT))

    def by_slot(self) -> np.ndarray:
        """Whether each slot holds an item."""
        slots = self._cursor.slots
        return np.unpackbits(self.bits.view(np.uint8), count=slots, bitorder="little").view(bool)

    def recount(self) -> None:
        """Rebuild the counts after `bits` was loaded."""
        if self.by_slot().sum() != np.bitwise_count(self.bits.view(np.uint64)).sum():
            raise ValueError("it has items outside its ring")
        sum_tree.leaves(self.counts)[: len(self.bits)] = np.bitwise_count(self.bits.view(np.uint64))
        sum_tree.rebuild(self.counts)

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Whether each id can be drawn."""
        cursor = self._cursor
        slots = ids % cursor.slots
        marked = self.bits[slots >> 6] >> (slots & 63) & 1 == 1
        return marked & (ids >= cursor.start) & (ids < cursor.end)

    def ids(self) -> np.ndarray:
        """Every item's id, oldest first."""
        cursor = self._cursor
        in_order = np.roll(self.by_slot(), -cursor.start)[: cursor.end - cursor.start]
        return cursor.start + np.flatnonzero(in_order)

    def window_start(self, ck: int) -> int:
        """An id from which on there are exactly `ck` items."""
        cursor = self._cursor
        if ck == self.counts.item(ROOT):
            return cursor.start
        return _nth_newest(self.bits, self.counts, cursor.slots, cursor.end, ck)

    def draw(self, ck: int, source: RandomSource, ids: np.ndarray) -> None:
        """Fill `ids` uniformly from the `ck` newest items."""
        cursor = self._cursor
        _draw(self.bits, self.counts, cursor.slots, cursor.start, cursor.end, ck, source, ids)


@inline
def _has(bits: np.ndarray, slot: int) -> bool:
    return bits[slot >> 6] >> (slot & 63) & 1 == 1


@inline
def apply_changes(
    bits: np.ndarray, counts: np.ndarray, changes: np.ndarray, scratch: np.ndarray
) -> None:
    """Apply, in order, `slot` for each new item and `~slot` for each that is gone."""
    count, previous = 0, -1
    for change in changes:
        slot = max(change, ~change)
        word, bit = slot >> 6, 1 << (slot & 63)
        bits[word] = bits[word] | bit if change >= 0 else bits[word] & ~bit
        if word != previous:
            scratch[count] = first_leaf(counts) + word
            count, previous = count + 1, word
    for leaf in scratch[:count]:
        counts[leaf] = count_ones(bits[leaf - first_leaf(counts)])
    refresh(counts, scratch, count)


@inline
def _rank(bits: np.ndarray, counts: np.ndarray, slot: int) -> int:
    """The number of items before `slot`. The tree's order of slots is a rotation of the ring's."""
    in_word = count_ones(bits[slot >> 6] & ((1 << (slot & 63)) - 1))
    return int(mass_before(counts, first_leaf(counts) + (slot >> 6))) + in_word


@inline
def _select(bits: np.ndarray, counts: np.ndarray, rank: int) -> int:
    """The slot of the item that has this rank; a negative rank counts from the end."""
    node, left = ROOT, float(rank if rank >= 0 else rank + counts[ROOT])
    while node < first_leaf(counts):
        node, left = step_down(counts, node, left)
    word = node - first_leaf(counts)
    remaining = bits[word]
    for _ in range(int(left)):
        remaining &= remaining - 1
    return word * 64 + count_ones(~remaining & (remaining - 1))


@inline
def id_in_slot(slot: int, slots: int, end: int, head: int) -> int:
    """The newest id that lives in `slot`, where `head` is `end % slots`."""
    return end - head + slot - (slots if slot >= head else 0)


@kernel
def _nth_newest(bits: np.ndarray, counts: np.ndarray, slots: int, end: int, n: int) -> int:
    head = end % slots
    return id_in_slot(_select(bits, counts, _rank(bits, counts, head) - n), slots, end, head)


@kernel
def _draw(
    bits: np.ndarray,
    counts: np.ndarray,
    slots: int,
    start: int,
    end: int,
    ck: int,
    source: RandomSource,
    ids: np.ndarray,
) -> None:
    # Try a random cell of the window, which is O(1) and usually an item. If it is a hole, pick an
    # item by rank. Both are uniform over the items, so their mixture is too.
    head = end % slots
    head_rank = _rank(bits, counts, head)
    if ck < counts[ROOT]:
        start = id_in_slot(_select(bits, counts, head_rank - ck), slots, end, head)
    width = end - start
    for i in range(len(ids)):
        slot = head - 1 - int(next_random(source) * width)
        slot += slots if slot < 0 else 0
        if not _has(bits, slot):
            slot = _select(bits, counts, head_rank - 1 - int(next_random(source) * ck))
        ids[i] = id_in_slot(slot, slots, end, head)
