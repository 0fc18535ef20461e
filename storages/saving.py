"""Saving, loading, pickling and copying, for every class that can describe its state."""

import io
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import torch

from storages import checkpoint, checks
from storages.checkpoint import Archive, FilePath
from storages.lowlevel import random_source
from storages.memory import HostMemory, MappedMemory
from storages.tensor_memory import TensorMemory


def choose_memory(storage_device: torch.device, scratch_dir: FilePath | None) -> HostMemory:
    """The memory that holds a buffer's payload."""
    if storage_device.type == "cpu":
        return HostMemory() if scratch_dir is None else MappedMemory(scratch_dir)
    if scratch_dir is not None:
        raise ValueError(f"scratch_dir cannot be combined with storage_device={storage_device}")
    return TensorMemory(storage_device)


def check_placement(device: Any, storage_device: Any, scratch_dir: Any) -> dict[str, Any]:
    """The arguments that say where a buffer lives. A saved file holds none of them."""
    if not isinstance(scratch_dir, str | os.PathLike | None):
        raise ValueError(f"scratch_dir must be a path, got {scratch_dir!r}")
    return {
        "device": checks.device("device", device),
        "storage_device": checks.device("storage_device", storage_device),
        "scratch_dir": scratch_dir,
    }


class Saveable:
    """Something that can be saved, with a lock, a random generator and a place to live."""

    _classes: ClassVar[dict[str, type["Saveable"]]] = {}
    _saved_as: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("storages."):  # a user's subclass is saved as its parent
            cls._saved_as = cls.__name__
            cls._classes[cls.__name__] = cls

    def __init__(self, seed: Any, device: Any, storage_device: Any, scratch_dir: Any) -> None:
        self._lock = threading.RLock()
        seed = None if seed is None else checks.integer("seed", seed, low=0)
        self._generator = np.random.Generator(np.random.PCG64(seed))
        self._random_source = random_source(self._generator)
        self._placement = check_placement(device, storage_device, scratch_dir)
        self._memory = choose_memory(self._placement["storage_device"], scratch_dir)
        self._settings: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        return self._placement["device"]

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, apart from the seed and the placement."""
        return dict(self._settings)

    def save(self, path: FilePath) -> None:
        """Replace the file at `path` atomically. Other threads wait until it is written."""
        with self._lock, checkpoint.replacing(path) as file:
            self._write(file)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock, io.BytesIO() as file:
            self._write(file)
            public = {name: value for name, value in vars(self).items() if name[0] != "_"}
            return _unpickle, (type(self), file.getvalue(), self._placement), public

    def _write(self, file: IO[bytes]) -> None:
        header = {"class": self._saved_as, "settings": self._settings, **self._header()}
        checkpoint.write(file, header, self._arrays())

    @classmethod
    def _arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments for saved settings."""
        return dict(settings)

    def _header(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state}

    def _arrays(self) -> dict[str, Any]:
        return {}

    def _restore(self, archive: Archive) -> None:
        self._generator.bit_generator.state = archive.header["generator"]


def load(
    path: FilePath,
    device: str | torch.device = "cpu",
    storage_device: str | torch.device = "cpu",
    scratch_dir: FilePath | None = None,
) -> Any:
    """Return the buffer that was saved at `path`. It goes on exactly as the original would have.

    Raises `CheckpointError` for a damaged, foreign or newer file, and `MemoryError` for a buffer
    that does not fit. Loading runs no code from the file.
    """
    placement = check_placement(device, storage_device, scratch_dir)
    choose_memory(placement["storage_device"], scratch_dir)  # so that the file is not blamed
    with Path(path).expanduser().open("rb") as file:
        return _read(file, path, placement)


def _unpickle(cls: type[Saveable], data: bytes, placement: Mapping[str, Any]) -> Saveable:
    return _read(io.BytesIO(data), "the pickle", check_placement(**placement), cls)


def _read(
    file: IO[bytes], name: FilePath, placement: Mapping[str, Any], cls: type[Saveable] | None = None
) -> Saveable:
    with checkpoint.reading(file, name) as archive:
        return rebuild(archive, placement, cls)


def rebuild(
    archive: Archive, placement: Mapping[str, Any], cls: type[Saveable] | None = None
) -> Any:
    """The object in an open file, as an instance of `cls` if that is given."""
    saved = Saveable._classes[archive.header["class"]]
    buffer = object.__new__(cls or saved)
    saved.__init__(buffer, **saved._arguments(archive.header["settings"]), **placement)
    buffer._restore(archive)
    return buffer
