"""The folder of an `EpisodeBuffer`, and the order of writes that makes an episode atomic.

Every array has one spare slot at its end. An episode that replaces another is written there first,
so that whoever opens the folder after a kill can finish the copy.
"""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy

from storages import checks
from storages.checkpoint import CheckpointError, check_version, replacing
from storages.fields import Declaration, Field, declare
from storages.memory import require_disk, reserve_disk

Result = TypeVar("Result")

FORMAT, VERSION = "relive-episodes", 1
DESCRIPTION = "episodes.json"
_PATIENCE_SECONDS = 30

# The index holds two counters, then a serial number for each slot, which is 0 while it is written.
_STORED, _REPLACING, _SERIALS = 0, 1, 2


@dataclass(frozen=True)
class Description:
    """The sizes and fields of a folder. A default that was not declared is zero."""

    max_episodes: int
    max_timesteps: int
    fields: dict[str, Declaration]
    meta_fields: dict[str, Declaration]
    circular: bool

    @classmethod
    def check(
        cls, max_episodes: Any, max_timesteps: Any, fields: Any, meta_fields: Any, circular: Any
    ) -> "Description":
        """The description that these arguments give."""
        timed, meta = _complete(fields), _complete(meta_fields)
        if not timed:
            raise ValueError("fields must name at least one field")
        for name in (timed.keys() & meta.keys()) | ({"episode_lens"} & {*timed, *meta}):
            raise ValueError(f"the name {name!r} is taken: fields and meta_fields must be disjoint")
        if not isinstance(circular, bool):
            raise ValueError(f"circular must be True or False, got {circular!r}")
        steps = checks.integer("max_timesteps", max_timesteps, high=2**31 - 1)
        return cls(checks.integer("max_episodes", max_episodes), steps, timed, meta, circular)

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """The description that a folder holds."""
        path = folder / DESCRIPTION
        if not path.is_file():
            raise CheckpointError(f"{folder} holds no episodes: it has no {DESCRIPTION}")
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") != FORMAT:
                raise ValueError("it has another format")
            check_version(folder, stored.pop("version"), VERSION)
            return cls.check(**stored)
        except CheckpointError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CheckpointError(f"{path} is corrupt: {error!r}") from None

    def to_json(self) -> dict[str, Any]:
        """The arguments of `check`, as plain values."""
        groups = {"fields": self.fields, "meta_fields": self.meta_fields}
        return vars(self) | {g: {n: d.to_json() for n, d in f.items()} for g, f in groups.items()}

    def arrays(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each file. Fields go by number, as a name may be any text."""
        slots = self.max_episodes + 1
        forms: dict[str, Any] = {
            "episodes-index.npy": ((_SERIALS + self.max_episodes,), np.dtype(np.int64)),
            "episodes-lengths.npy": ((slots,), np.dtype(np.int32)),
        }
        for number, (name, field) in enumerate(self.all_fields().items()):
            lead = (slots, self.max_timesteps) if name in self.fields else (slots,)
            forms[f"episodes-field{number}.npy"] = lead + field.shape, field.host_dtype
        return forms

    def all_fields(self) -> dict[str, Field]:
        """The fields of a step, then those of an episode."""
        declared: Any = self.fields | self.meta_fields
        return {name: Field(name, dtype, shape) for name, (dtype, shape, _) in declared.items()}


def _complete(fields: Any) -> dict[str, Declaration]:
    complete = {}
    for name, (dtype, shape, default) in declare(fields).items():
        if dtype is None:
            raise ValueError(f"the field {name!r} needs a dtype")
        complete[name] = Declaration(dtype, shape or (), default)
    return complete


def _create(folder: Path, description: Description) -> None:
    """Replace a folder's episode files with empty ones. Its other files stay."""
    old = [folder / DESCRIPTION, *folder.glob("episodes-*.npy")]
    forms = description.arrays()
    nbytes = sum(np.prod(shape, dtype=object) * dtype.itemsize for shape, dtype in forms.values())
    freed = sum(path.stat().st_size for path in old if path.exists())
    require_disk(nbytes - freed, folder, "lower max_episodes or max_timesteps, or free space")
    for path in old:
        path.unlink(missing_ok=True)
    for name, (shape, dtype) in forms.items():
        npy.open_memmap(folder / name, "w+", dtype, shape)
        with (folder / name).open("r+b") as file:
            reserve_disk(file.fileno(), (folder / name).stat().st_size)
    with replacing(folder / DESCRIPTION) as file:
        header = {"format": FORMAT, "version": VERSION}
        file.write(json.dumps(header | description.to_json()).encode())


def _holds_episodes(folder: Path) -> bool:
    """Whether a folder's index counts an episode, whatever became of its description."""
    index = folder / "episodes-index.npy"
    return index.exists() and index.stat().st_size > 0 and bool(np.load(index, "r")[_STORED])


class EpisodeFiles:
    """The mapped arrays of a folder. It pickles as a reader of the same folder."""

    def __init__(self, folder: Path, mode: Any = "r") -> None:
        self.folder, self.description = folder, Description.read(folder)
        self.fields = self.description.all_fields()
        self._maps = [_open(folder / n, mode, *f) for n, f in self.description.arrays().items()]
        self._index, self._lengths, *arrays = (np.asarray(mapped) for mapped in self._maps)
        self._arrays = dict(zip(self.fields, arrays))
        self.lengths, self.serials = self._lengths[:-1], self._index[_SERIALS:]
        self.arrays = {name: array[:-1] for name, array in self._arrays.items()}
        declared = self.description.fields | self.description.meta_fields
        self.defaults = {
            name: np.zeros(field.shape, field.host_dtype)
            if declared[name].default is None
            else field.cast(declared[name].default)
            for name, field in self.fields.items()
        }
        if self._lengths.min() < 0 or self._lengths.max() > self.description.max_timesteps:
            raise CheckpointError(f"{folder} is corrupt: it has impossible episode lengths")

    def __reduce__(self) -> tuple[Any, ...]:
        return open_for_reading, (self.folder,)

    def check_match(self, wanted: Description) -> None:
        """Refuse a folder that was made with other sizes or fields."""
        theirs, ours = self.description.to_json(), wanted.to_json()
        for name in theirs:
            if json.dumps(theirs[name], sort_keys=True) != json.dumps(ours[name], sort_keys=True):
                raise ValueError(
                    f"{self.folder} was made with {name}={theirs[name]}, not {ours[name]}; open it "
                    "with from_folder, or discard its episodes with overwrite=True"
                )

    @property
    def num_stored(self) -> int:
        """How many episodes were stored since the last `clear`, replaced ones included."""
        return int(self._index[_STORED])

    @property
    def num_episodes(self) -> int:
        """How many slots, from slot 0, hold an episode."""
        return min(self.num_stored, len(self.lengths))

    @property
    def is_unfinished(self) -> bool:
        """Whether a write has begun and not ended."""
        return bool(self._index[_REPLACING] or self.lengths[self.num_episodes :].any())

    def append(self, values: Mapping[str, np.ndarray], length: int) -> None:
        """Store one episode in the next slot. What `values` lacks, and all padding, is default."""
        if self._index[_REPLACING]:  # an interrupt can leave this, as a kill does
            self.recover()
        number = self.num_stored
        slot = min(number, len(self.lengths))  # a free slot, or else the spare one
        for name, array in self._arrays.items():
            default = self.defaults[name]
            if name in self.description.meta_fields:
                array[slot] = values.get(name, default)
            else:
                array[slot, :length] = values.get(name, default)
                array[slot, length:] = default
        self._lengths[slot] = length
        if slot < len(self.lengths):
            self._publish(number)
        else:
            self._index[_REPLACING] = number
            self.recover()

    def recover(self) -> None:
        """Finish the replacement that has begun, and hide an episode that was not finished."""
        if number := int(self._index[_REPLACING]):
            slot = number % len(self.lengths)
            self.serials[slot] = 0
            for array in *self._arrays.values(), self._lengths:
                array[slot] = array[-1]
            self._publish(number)
            self._index[_REPLACING] = 0
        self.lengths[self.num_episodes :] = 0

    def _publish(self, number: int) -> None:
        self.serials[number % len(self.lengths)] = time.time_ns()
        self._index[_STORED] = number + 1

    def clear(self) -> None:
        """Forget every episode."""
        self.recover()
        self._index[_STORED] = 0
        self.serials[:] = self.lengths[:] = 0

    def flush(self) -> None:
        """Wait until everything is on the disk."""
        for mapped in reversed(self._maps):
            mapped.flush()

    def read_whole(self, slots: np.ndarray, read: Callable[[], Result]) -> Result:
        """The result of `read`, from a try during which no writer touched these slots."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            before = self.serials[slots]
            if before.all():
                result = read()
                if (self.serials[slots] == before).all():
                    return result
            elif slots.max() >= self.num_episodes:
                break
            time.sleep(0.001)
        raise RuntimeError(f"the episodes in {self.folder} were cleared, or keep being replaced")


def _lock_for_writing(folder: Path, wait: float = 0.2) -> FileLock:
    """The one writer's lock, which ends with its process. A reader may hold it for a moment."""
    lock = FileLock(folder / "episodes.lock", thread_local=False)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise BlockingIOError(
            f"{folder} already has a writer; close() it, or open this one with read_only=True"
        ) from None
    return lock


def _has_writer(folder: Path) -> bool:
    try:
        _lock_for_writing(folder, wait=0).release()
    except OSError as error:  # such as a folder that nobody can write to
        return isinstance(error, BlockingIOError)
    return False


def open_for_writing(
    folder: Path, wanted: Description, overwrite: bool
) -> tuple[EpisodeFiles, FileLock]:
    """The writer and its lock. It makes the files if need be, and finishes a killed writer's."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = _lock_for_writing(folder)
    try:
        is_new = not (folder / DESCRIPTION).exists()
        if is_new and not overwrite and (folder / "metadata.pkl").exists():
            raise ValueError(f"{folder} is memmap-replay-buffer's; copy it to a new folder")
        if overwrite or (is_new and not _holds_episodes(folder)):
            _create(folder, wanted)
        files = EpisodeFiles(folder, "r+")
        files.check_match(wanted)
        files.recover()
    except BaseException:
        lock.release()
        raise
    return files, lock


def open_for_reading(folder: Path) -> EpisodeFiles:
    """A reader. What a killed writer left unfinished, it finishes in private pages."""
    files = EpisodeFiles(folder)
    if files.is_unfinished and not _has_writer(folder):
        files = EpisodeFiles(folder, "c")
        files.recover()
    return files


def _open(path: Path, mode: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.memmap:
    try:
        npy.open_memmap(path, "r")  # a writable map would silently lengthen a truncated file
        mapped = npy.open_memmap(path, mode)
    except (ValueError, FileNotFoundError) as error:
        raise CheckpointError(f"{path} is missing, truncated or corrupt: {error}") from None
    if (mapped.shape, mapped.dtype) != (shape, dtype):
        raise CheckpointError(f"{path} does not match {DESCRIPTION}")
    return mapped
