"""Tables of byte records in RAM or in a mapped file, and the copies into and out of them.

Nothing here knows about replay. A copy is described by two integer tables:

- `refs[r, i]` says where record r of item i lies: a row of the main table, `~row` of a side
  table, or `NOWHERE`, which reads as zeros and is not written.
- Each `Move` ties a run of bytes in such a record to a run of bytes in a block.
"""

import mmap
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from storages import threads
from storages.blocks import Layout, outlet
from storages.lowlevel import (
    CACHE_LINE,
    address,
    aligned_zeros,
    copy_bytes,
    inline,
    kernel,
    kernel_without_gil,
    prefetch,
    same_bytes,
    zero_bytes,
)

NOWHERE = ~0
Gather = Callable[[Any, Any, np.ndarray], list[torch.Tensor]]

_TILE_ITEMS, _TILE_BYTES = 6, 8192  # the next tile's records load while one is copied
_PREFETCHED_BYTES = 8 * CACHE_LINE  # the processor follows a longer record by itself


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


def require(nbytes: int, available: int, where: str, remedy: str) -> None:
    """Refuse what cannot fit, before lazily allocated pages get the process killed."""
    if nbytes > available:
        raise MemoryError(
            f"this buffer needs {nbytes:,} bytes ({nbytes / 1e9:,.1f} GB) {where}, "
            f"but {available / 1e9:,.1f} GB are available; {remedy}"
        )


def require_ram(nbytes: int, remedy: str = "lower its capacity") -> None:
    """Refuse what cannot fit in RAM."""
    require(nbytes, psutil.virtual_memory().available, "of RAM", remedy)


class HostMemory:
    """Tables in RAM."""

    def check_fit(self, nbytes: int, index_nbytes: int) -> None:
        """Raise unless tables of `nbytes` fit, beside an index that always stays in RAM."""
        remedy = "lower its capacity, store frames once with frame_stack=, or use scratch_dir="
        require_ram(nbytes + index_nbytes, remedy)

    def allocate(self, rows: int, width: int) -> Any:
        """A table of zeros."""
        return aligned_zeros((rows, width))

    def new_block(self, layout: Layout) -> tuple[Any, list[Any]]:
        """A block to stage inputs in, and its arrays."""
        data = aligned_zeros((layout.nbytes,))
        return data, layout.arrays(data)

    def compare(
        self, block: Any, earlier: Any, matches: np.ndarray, lag: int, marks: np.ndarray
    ) -> None:
        """Set `marks[i]` to the marks of the matches that item i fails."""
        _compare(block, earlier, matches, lag, marks)

    def scatter(
        self,
        block: Any,
        table: Any,
        side: Any,
        refs: np.ndarray,
        moves: np.ndarray,
        start: int,
        stop: int,
    ) -> None:
        """Copy items [start, stop) of a block to distinct places in the tables."""
        _scatter(block, table, side, refs, moves, start, stop)

    def gatherer(self, layout: Layout, moves: np.ndarray, device: torch.device) -> Gather:
        """A function `(table, side, refs)` that returns the fields of `layout` on `device`."""
        out = outlet(layout, device)
        is_large = layout.nbytes >= threads.MIN_SHARED_BYTES

        def gather(table: np.ndarray, side: np.ndarray, refs: np.ndarray) -> list[torch.Tensor]:
            block = out.lend()
            if is_large:
                threads.share(_gather, (block.data, table, side, refs, moves), refs.shape[1])
            else:
                _gather(block.data, table, side, refs, moves, 0, refs.shape[1])
            return out.deliver(block)

        return gather


class MappedMemory(HostMemory):
    """Tables in nameless files, which the system removes when the buffer or the process ends."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise ValueError(f"scratch_dir must be a writable folder: {error}") from None

    def check_fit(self, nbytes: int, index_nbytes: int) -> None:
        require_ram(index_nbytes)
        free = psutil.disk_usage(str(self._folder)).free
        require(nbytes, free, f"of disk in {self._folder}", "lower its capacity, or free space")

    def allocate(self, rows: int, width: int) -> np.ndarray:
        nbytes = max(1, rows * width)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            reserve_disk(file.fileno(), nbytes)
            mapped = mmap.mmap(file.fileno(), nbytes)
        return np.frombuffer(mapped, np.uint8, rows * width).reshape(rows, width)


def reserve_disk(descriptor: int, nbytes: int) -> None:
    """Give an empty file its blocks now: a mapped write to a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, nbytes)
    else:
        while nbytes:
            nbytes -= os.write(descriptor, bytes(min(nbytes, 1 << 24)))


@inline
def _record(table: np.ndarray, side: np.ndarray, ref: int) -> int:
    return address(table, ref) if ref >= 0 else address(side, ~ref)


@inline
def _prefetch_records(
    table: np.ndarray, side: np.ndarray, refs: np.ndarray, start: int, stop: int
) -> None:
    last_byte = min(table.shape[1], _PREFETCHED_BYTES) - 1
    for r in range(len(refs)):
        for ref in refs[r, start:stop]:
            record = _record(table, side, ref)
            for offset in range(0, last_byte + CACHE_LINE, CACHE_LINE):
                prefetch(record + min(offset, last_byte))


@kernel_without_gil
def _gather(
    block: np.ndarray,
    table: np.ndarray,
    side: np.ndarray,
    refs: np.ndarray,
    moves: np.ndarray,
    start: int,
    stop: int,
) -> None:
    # A tile is small enough that a frame shared by obs and next_obs comes from memory once.
    tile = max(1, min(_TILE_ITEMS, _TILE_BYTES // (table.shape[1] + 1)))
    _prefetch_records(table, side, refs, start, min(start + tile, stop))
    for first in range(start, stop, tile):
        last = min(first + tile, stop)
        _prefetch_records(table, side, refs, last, min(last + tile, stop))
        for m in range(len(moves)):
            r, in_record, nbytes, in_block, stride = moves[m]
            target = address(block, in_block + first * stride)
            for ref in refs[r, first:last]:
                if ref == NOWHERE:
                    zero_bytes(target, nbytes)
                else:
                    copy_bytes(target, _record(table, side, ref) + in_record, nbytes)
                target += stride


@kernel
def _scatter(
    block: np.ndarray,
    table: np.ndarray,
    side: np.ndarray,
    refs: np.ndarray,
    moves: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for i in range(start, stop):
        for m in range(len(moves)):
            r, in_record, nbytes, in_block, stride = moves[m]
            if refs[r, i] != NOWHERE:
                source = address(block, in_block + i * stride)
                copy_bytes(_record(table, side, refs[r, i]) + in_record, source, nbytes)


@kernel
def _compare(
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
