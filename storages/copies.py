"""Copies and comparisons between a block of fields and tables of byte records.

Nothing here knows about replay. A copy is described by two integer tables:

- `refs[r, i]` says where record r of item i lies: a row of the main table, `~row` of a side
  table, or `NOWHERE`, which reads as zeros and is not written.
- Each `Move` ties a run of bytes in such a record to a run of bytes in a block.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from storages.lowlevel import (
    address,
    copy_bytes,
    inline,
    kernel,
    kernel_without_gil,
    prefetch_bytes,
    same_bytes,
    zero_bytes,
)
from storages.threads import share

NOWHERE = ~0

_TILE_BYTES = 6000
_LOOK_AHEAD = 24  # items whose records are loading while one is copied


class Move(NamedTuple):
    """`nbytes` at `in_record` in record `refs[ref, i]`, and at `in_block + i * stride`."""

    ref: int
    in_record: int
    nbytes: int
    in_block: int
    stride: int


class Match(NamedTuple):
    """`nbytes` at `left + i * stride` and at `right + i * stride`, which should be equal.

    With `earlier >= 0`, item i is compared with item `i - lag`, and the first `lag` items with
    those at `earlier` in an earlier block. An item that differs gets the bits of `mark`.
    """

    mark: int
    left: int
    right: int
    earlier: int
    nbytes: int
    stride: int


def as_table(rows: Sequence[Move] | Sequence[Match]) -> np.ndarray:
    """Moves or matches as a table for the kernels."""
    return np.array(rows, np.int64) if rows else np.empty((0, len(Move._fields)), np.int64)


@inline
def _record(table: np.ndarray, side: np.ndarray, ref: int) -> int:
    return address(table, ref) if ref >= 0 else address(side, ~ref)


@inline
def _gather_part(
    start: int,
    stop: int,
    block: np.ndarray,
    table: np.ndarray,
    side: np.ndarray,
    refs: np.ndarray,
    moves: np.ndarray,
) -> None:
    for m in range(len(moves)):
        r, in_record, nbytes, _, _ = moves[m]
        for ref in refs[r, start : min(start + _LOOK_AHEAD, stop)]:
            prefetch_bytes(_record(table, side, ref) + in_record, nbytes)

    # A tile is small enough that a frame shared by obs and next_obs comes from memory once.
    tile = max(1, _TILE_BYTES // (table.shape[1] + 1))
    for first in range(start, stop, tile):
        for m in range(len(moves)):
            r, in_record, nbytes, in_block, stride = moves[m]
            target = address(block, in_block + first * stride)
            row = refs[r, first:stop]
            for i in range(min(tile, len(row))):
                if i + _LOOK_AHEAD < len(row):
                    prefetch_bytes(_record(table, side, row[i + _LOOK_AHEAD]) + in_record, nbytes)
                if row[i] == NOWHERE:
                    zero_bytes(target, nbytes)
                else:
                    copy_bytes(target, _record(table, side, row[i]) + in_record, nbytes)
                target += stride


@kernel_without_gil
def gather(
    threads: int,
    block: np.ndarray,
    table: np.ndarray,
    side: np.ndarray,
    refs: np.ndarray,
    moves: np.ndarray,
) -> None:
    share(threads, refs.shape[1], _gather_part, (block, table, side, refs, moves))


@kernel
def scatter(
    block: np.ndarray,
    table: np.ndarray,
    side: np.ndarray,
    refs: np.ndarray,
    moves: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for m in range(len(moves)):
        r, in_record, nbytes, in_block, stride = moves[m]
        source = address(block, in_block + start * stride)
        for ref in refs[r, start:stop]:
            if ref != NOWHERE:
                copy_bytes(_record(table, side, ref) + in_record, source, nbytes)
            source += stride


@kernel
def compare(
    block: np.ndarray, earlier_block: np.ndarray, matches: np.ndarray, lag: int, marks: np.ndarray
) -> None:
    for i in range(len(marks)):
        marks[i] = 0
    for m in range(len(matches)):
        mark, left, right, earlier, nbytes, stride = matches[m]
        for i in range(len(marks)):
            if earlier < 0:
                other = address(block, right + i * stride)
            elif i < lag:
                other = address(earlier_block, earlier + i * stride)
            else:
                other = address(block, right + (i - lag) * stride)
            if not same_bytes(address(block, left + i * stride), other, nbytes):
                marks[i] |= mark
