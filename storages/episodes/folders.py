"""Making, mapping and locking the files of a folder that may hold the user's files too."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy

from storages.episodes.description import DESCRIPTION, Description
from storages.files.archive import CheckpointError, replacing
from storages.memory.budget import require_disk, reserve_disk

# A description has this name while its arrays are made or removed, so a kill leaves none unlisted.
_PENDING = ".episodes.json.pending"


def prepare(folder: Path, wanted: Description, overwrite: bool) -> None:
    """Make sure that a folder has episode files. The caller holds its lock."""
    is_new = not (folder / DESCRIPTION).exists()
    if is_new and not overwrite and (folder / "metadata.pkl").exists():
        raise ValueError(f"{folder} is memmap-replay-buffer's; copy it to a new folder")
    if is_new or overwrite:
        _create(folder, wanted)
    (folder / _PENDING).unlink(missing_ok=True)


def _create(folder: Path, wanted: Description) -> None:
    """Make empty episode files, in place of those that the folder's description lists."""
    ours, forms = _our_files(folder), wanted.arrays()
    for name in forms:
        if name not in ours and os.path.lexists(folder / name):
            raise CheckpointError(
                f"{folder} has a file {name} that no {DESCRIPTION} lists; "
                "move it away, or choose another folder"
            )
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms.values())
    freed = sum((folder / name).stat().st_size for name in ours)
    require_disk(nbytes - freed, folder, "lower max_episodes or max_timesteps, or free space")

    if (folder / DESCRIPTION).exists():
        (folder / DESCRIPTION).replace(folder / _PENDING)
    for name in ours:
        (folder / name).unlink()
    with replacing(folder / _PENDING) as file:
        file.write(wanted.encode())
    for name, (shape, dtype) in forms.items():
        npy.open_memmap(folder / name, "w+", dtype, shape)
        with (folder / name).open("r+b") as file:
            reserve_disk(file.fileno(), (folder / name).stat().st_size)
            os.fsync(file.fileno())
    with replacing(folder / DESCRIPTION) as file:  # unlike a rename, this syncs the folder too
        file.write(wanted.encode())


def _our_files(folder: Path) -> list[str]:
    """The arrays that a description lists. Nothing else tells them from the user's own."""
    for name in DESCRIPTION, _PENDING:
        if os.path.lexists(folder / name):
            try:
                listed = Description.read(folder, name).arrays()
            except CheckpointError as error:
                raise CheckpointError(f"{error}; move it away, or choose another folder") from None
            return [array for array in listed if (folder / array).is_file()]
    return []


def map_array(path: Path, mode: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.memmap:
    """Map a file that must hold exactly this array."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        found = npy.open_memmap(path, "r")  # a writable map would lengthen a truncated file
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        raise CheckpointError(f"{path} is truncated or corrupt: {error!r}") from None
    if (found.shape, found.dtype) != (shape, dtype) or not found.flags.c_contiguous:
        raise CheckpointError(f"{path} does not match {DESCRIPTION}")
    if found.offset + found.nbytes != path.stat().st_size:
        raise CheckpointError(f"{path} is corrupt: it is longer than its header says")
    return found if mode == "r" else npy.open_memmap(path, mode)


def lock_for_writing(folder: Path, wait: float = 0.2) -> FileLock:
    """The one writer's lock, which ends with its process. A reader may hold it for a moment."""
    lock = FileLock(folder / "episodes.lock", thread_local=False)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise BlockingIOError(
            f"{folder} already has a writer; close() it, or open this one with read_only=True"
        ) from None
    return lock


def has_writer(folder: Path) -> bool:
    """Whether a process holds the folder's lock."""
    try:
        lock_for_writing(folder, wait=0).release()
    except OSError as error:  # such as a folder that nobody can write to
        return isinstance(error, BlockingIOError)
    return False
