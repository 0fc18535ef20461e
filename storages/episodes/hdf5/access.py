"""Opening an HDF5 file for one read or one change. No handle stays open, so a fork copies none.

Signals wait meanwhile: HDF5 cannot take an exception from a `PatchedFile`, and a handler must not
meet our lock.
"""

import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from storages.episodes.arrays import NotWritten
from storages.episodes.hdf5.journal import PatchedFile, locked
from storages.files.archive import CheckpointError
from storages.sharing import signals_postponed

LIBVER = "v110", "v110"  # the oldest layout whose metadata has checksums

_RIGHT_OF_WAY_SECONDS = 0.05


@contextmanager
def reading(path: Path) -> Iterator[h5py.File]:
    """The file, which no writer changes until the block ends."""
    with signals_postponed(), io.FileIO(path) as file, locked(file):
        patched = PatchedFile(file)
        with _noticing_damage(path), h5py.File(patched if patched.patches else file) as opened:
            yield opened


@contextmanager
def _noticing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        if isinstance(error, PermissionError):
            raise
        raise CheckpointError(f"{path} is corrupt, or no HDF5 file of episodes: {error}") from None


class SharedFile:
    """Turns at a compressed file, for its writer and its readers.

    `writer_waits` is a mapped number: the time until which readers stay out. Without it, readers
    that overlap would keep the writer out for ever.
    """

    def __init__(self, path: Path, writer_waits: np.ndarray) -> None:
        self._path, self._writer_waits, self._identity = path, writer_waits, path.stat()

    @contextmanager
    def reading(self) -> Iterator[h5py.File]:
        """The file as it is now."""
        while 0 < self._writer_waits[0] - time.time() <= _RIGHT_OF_WAY_SECONDS:
            time.sleep(0.001)
        with reading(self._path) as opened:
            if self._is_the_same():
                yield opened
                return
        raise self._replaced()

    @contextmanager
    def changing(self) -> Iterator[h5py.File]:
        """The file to write to. All changes take effect when the block ends, or none does."""
        self.finish_journal()
        with self._writable() as file:
            patched = PatchedFile(file)
            with _noticing_damage(self._path), h5py.File(patched, "r+", libver=LIBVER) as opened:
                yield opened
            with locked(file, self._ask_for_turn):
                self._writer_waits[0] = 0
                patched.commit()

    def finish_journal(self) -> None:
        """Apply the journal that a kill or a full disk has left, if there is one."""
        with self._writable() as file:
            if (left_over := PatchedFile(file)).patches:
                with locked(file, self._ask_for_turn):
                    left_over.apply()

    @contextmanager
    def _writable(self) -> Iterator[io.FileIO]:
        with signals_postponed():
            try:
                with io.FileIO(self._path, "r+") as file:
                    if not self._is_the_same():
                        raise self._replaced()
                    yield file
            except OSError as error:
                raise NotWritten(error.errno, error.strerror, str(self._path)) from None

    def _ask_for_turn(self) -> None:
        self._writer_waits[0] = time.time() + _RIGHT_OF_WAY_SECONDS

    def _is_the_same(self) -> bool:
        return os.path.samestat(self._identity, self._path.stat())

    def _replaced(self) -> RuntimeError:
        return RuntimeError(f"{self._path} was overwritten after it was opened; open it again")
