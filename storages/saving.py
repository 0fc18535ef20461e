"""Saving, loading, pickling and copying, for every class that can describe its state."""

import inspect
import io
import os
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any, ClassVar

import torch

from storages import checks
from storages.files import archive, migrations
from storages.files.archive import Archive, FilePath
from storages.memory.compressed import CompressedMemory
from storages.memory.host import HostMemory, MappedMemory
from storages.memory.tensor import TensorMemory
from storages.sharing import Guard
from storages.signatures import unseen
from storages.store.saved_frames import Joined


def choose_memory(
    storage_device: torch.device, scratch_dir: FilePath | None, compress: Any
) -> HostMemory:
    """The memory that holds a buffer's payload."""
    if compress:
        if scratch_dir is None and storage_device.type == "cpu":
            return CompressedMemory(compress)
        place = f"storage_device={storage_device}" if scratch_dir is None else "scratch_dir"
        raise ValueError(f"a buffer with compress keeps its frames in RAM, so it takes no {place}")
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


@unseen
class Saveable:
    """Something that can be saved, with a lock, a random generator and a place to live.

    Each of our classes declares its attributes. Any other is a user's, and is pickled as it is.
    """

    _classes: ClassVar[dict[str, type[Saveable]]] = {}
    _saved_as: ClassVar[type[Saveable]]

    _guard: Guard
    _placement: dict[str, Any]
    _memory: HostMemory
    _settings: dict[str, Any]
    _code: dict[str, Any]  # the arguments that no file can hold: a user's sampler and view

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, Saveable._reduce_for_a_child)
        if cls.__module__.startswith("storages."):  # a user's subclass is saved as its parent
            cls._saved_as = cls._classes[cls.__name__] = cls

    def __init__(
        self, seed: Any, device: Any, storage_device: Any, scratch_dir: Any, compress: Any = False
    ) -> None:
        self._guard = Guard(seed)
        self._placement = check_placement(device, storage_device, scratch_dir)
        self._memory = choose_memory(self._placement["storage_device"], scratch_dir, compress)
        self._settings, self._code = {}, {}

    @property
    def device(self) -> torch.device:
        """Where batches arrive."""
        return self._placement["device"]

    @property
    def settings(self) -> dict[str, Any]:
        """What the buffer was built with, in the plain values of its saved file's description."""
        return dict(self._settings)

    def reseed(self, seed: int | None) -> None:
        """Restart the random generator, as a new buffer with this seed would have it."""
        self._guard.reseed(seed)

    def save(self, path: FilePath) -> None:
        """Replace the file at `path` atomically. Other threads wait until it is written."""
        with self._guard, archive.replacing(path) as file:
            self._write(file)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._guard, io.BytesIO() as file:
            self._write(file)
            arguments = type(self), file.getvalue(), self._placement, self._code
        return _unpickle, arguments, self.__getstate__()

    def __getstate__(self) -> Any:
        ours = {name for cls in self._saved_as.__mro__ for name in inspect.get_annotations(cls)}
        theirs = {name: value for name, value in vars(self).items() if name not in ours}
        state = super().__getstate__()
        return (theirs, state[1]) if isinstance(state, tuple) else theirs  # with any slots

    def _reduce_for_a_child(self) -> tuple[Any, ...]:
        """Workers that multiprocessing starts must not repeat each other's draws."""
        self._guard.num_children += 1
        function, arguments, *rest = self.__reduce__()
        return _branched, (self._guard.num_children, function, *arguments), *rest

    def _write(self, file: IO[bytes]) -> None:
        header = {"class": self._saved_as.__name__, "settings": self._settings}
        header |= {"generator": self._guard.random.bit_generator.state, "code": list(self._code)}
        header_of_state, arrays = self._state()
        archive.write(file, header | header_of_state, Joined(arrays))
        self._memory.after_reading()

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The plain values and the arrays that `_restore` reads."""
        raise NotImplementedError

    def _restore(self, saved: Archive) -> None:
        raise NotImplementedError

    @classmethod
    def _arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments for saved settings."""
        return dict(settings)


def load(
    path: FilePath,
    device: str | torch.device = "cpu",
    storage_device: str | torch.device = "cpu",
    scratch_dir: FilePath | None = None,
    *,
    sampler: Any = None,
    view: Any = None,
) -> Any:
    """Return the buffer that was saved at `path`. It goes on exactly as the original would have.

    Raises `CheckpointError` for a damaged, foreign or newer file, and `MemoryError` for a buffer
    that does not fit. A file holds no code, so a `sampler` or `view` must be given again.
    """
    placement = check_placement(device, storage_device, scratch_dir)
    with Path(path).expanduser().open("rb") as file:
        with archive.reading(file, path) as saved:
            compress = saved.header["settings"].get("compress")
        # "meta" keeps no payload, but compressed frames are checked on the host.
        if only_checks := bool(compress) and placement["storage_device"].type == "meta":
            placement["storage_device"] = torch.device("cpu")
        # A wrong place must raise here, where the file is not blamed for it.
        choose_memory(placement["storage_device"], scratch_dir, compress)
        file.seek(0)
        return _read(file, path, placement, {"sampler": sampler, "view": view}, None, only_checks)


def _unpickle(
    cls: type[Saveable], data: bytes, placement: Mapping[str, Any], code: Any = None
) -> Saveable:
    return _read(io.BytesIO(data), "the pickle", check_placement(**placement), code or {}, cls)


def _branched(child: int, build: Any, *arguments: Any) -> Saveable:
    buffer = build(*arguments)
    buffer._guard.branch(child)
    return buffer


def _read(
    file: IO[bytes],
    name: FilePath,
    placement: Mapping[str, Any],
    code: Any,
    cls: Any = None,
    only_checks: bool = False,
) -> Any:
    with archive.reading(file, name) as saved:
        migrations.upgrade(saved)
        header, kind = saved.header, Saveable._classes[saved.header["class"]]
        buffer = object.__new__(cls or kind)
        kind.__init__(buffer, **kind._arguments(header["settings"]), **placement)
        if buffer._settings.keys() != header["settings"].keys():
            raise ValueError("its settings are not those of its class")
        if header["generator"]["state"]["inc"] % 2 != 1:
            raise ValueError("its generator is in a state that no seed leads to")
        buffer._guard.random.bit_generator.state = header["generator"]
        if only_checks and isinstance(buffer._memory, CompressedMemory):
            buffer._memory.keeps_frames = False
        buffer._restore(saved)
        missing = {checks.choice("code", n, ("sampler", "view")): None for n in header["code"]}
    if code := missing | {name: given for name, given in code.items() if given is not None}:
        if not hasattr(buffer, "_use"):
            raise ValueError(f"{name} holds a {kind.__name__}, which takes no sampler and no view")
        buffer._use(**code)
    return buffer
