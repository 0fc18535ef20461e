"""Where tables of byte records live: in RAM, or in a mapped file."""

import functools
import mmap
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from storages import copies
from storages.blocks import Layout, outlet
from storages.lowlevel import aligned_zeros
from storages.threads import threads_for

_CHUNK_BYTES = 1 << 24
Gather = Callable[[Any, Any, np.ndarray], list[torch.Tensor]]


def require(nbytes: int, available: int, where: str, remedy: str) -> None:
    """Refuse what cannot fit, before lazily allocated pages get the process killed."""
    if nbytes > available:
        raise MemoryError(
            f"this buffer needs {nbytes:,} bytes ({nbytes / 1e9:,.1f} GB) {where}, "
            f"but {available / 1e9:,.1f} GB are available; {remedy}"
        )


def require_ram(nbytes: int, remedy: str = "lower its capacity") -> None:
    """Refuse what cannot fit in RAM."""
    require(nbytes, min(psutil.virtual_memory().available, _cgroup_limit()), "of RAM", remedy)


@functools.cache
def _cgroup_limit(root: Path = Path("/")) -> int:
    """The memory limit of a Linux container or cluster job, which psutil does not see."""
    groups, limits = root / "proc/self/cgroup", [sys.maxsize]
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, path = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            group = Path(path.lstrip("/"))
            files = [
                root / "sys/fs/cgroup" / controller / g / name for g in (group, *group.parents)
            ]
            texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
            limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def require_disk(nbytes: int, folder: Path, remedy: str) -> None:
    """Refuse what cannot fit on a folder's disk."""
    require(nbytes, psutil.disk_usage(str(folder)).free, f"of disk in {folder}", remedy)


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
        copies.compare(block, earlier, matches, lag, marks)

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
        copies.scatter(block, table, side, refs, moves, start, stop)

    def gatherer(self, layout: Layout, moves: np.ndarray, device: torch.device) -> Gather:
        """A function `(table, side, refs)` that returns the fields of `layout` on `device`."""
        out, nbytes = outlet(layout, device), layout.nbytes

        def gather(table: np.ndarray, side: np.ndarray, refs: np.ndarray) -> list[torch.Tensor]:
            block, threads = out.lend(), threads_for(refs.shape[1], nbytes)
            copies.gather(threads, block.data, table, side, refs, moves)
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
        require_disk(nbytes, self._folder, "lower its capacity, or free space")

    def allocate(self, rows: int, width: int) -> np.ndarray:
        nbytes = max(1, rows * width)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            reserve_disk(file.fileno(), nbytes)
            mapped = mmap.mmap(file.fileno(), nbytes)
        return np.frombuffer(mapped, np.uint8, rows * width).reshape(rows, width)


def reserve_disk(descriptor: int, nbytes: int) -> None:
    """Give a file all its blocks now: a mapped write to a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, nbytes)
    else:
        for start in range(0, nbytes, _CHUNK_BYTES):
            os.lseek(descriptor, start, os.SEEK_SET)
            chunk = os.read(descriptor, _CHUNK_BYTES)
            os.lseek(descriptor, start, os.SEEK_SET)
            os.write(descriptor, chunk.ljust(min(_CHUNK_BYTES, nbytes - start), b"\0"))
