"""Reading whole episodes from a folder whose writer may be replacing them, or may have died."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from storages.episodes import folders
from storages.episodes.description import Description
from storages.episodes.slots import Slots

Result = TypeVar("Result")

_PATIENCE_SECONDS = 30


class EpisodeFiles:
    """The episodes of a folder as they are now. It pickles as a reader of the same folder."""

    def __init__(self, folder: Path, shared: Slots) -> None:
        self.folder, self.description, self._shared = folder, shared.description, shared
        self.fields = self.description.all_fields()
        self._private: tuple[Slots, np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return open_for_reading, (self.folder,)

    @property
    def slots(self) -> Slots:
        """The folder's arrays, or our private repair of them for as long as nobody writes."""
        if private := self._private:
            repaired, index_left = private
            if np.array_equal(self._shared.index, index_left):
                return repaired
            self._private = None
        return self._shared

    @property
    def num_episodes(self) -> int:
        """How many slots, from slot 0, hold an episode."""
        return self.slots.num_episodes

    @property
    def lengths(self) -> np.ndarray:
        """The steps in each slot."""
        return self.slots.lengths

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Each field's array, without the spare slot."""
        return self.slots.arrays

    def serials(self) -> np.ndarray:
        """For each episode, a number that changes when it is replaced."""
        serials = self.slots.serials[: self.num_episodes].copy()
        for slot in np.flatnonzero(serials == 0).tolist():
            serials[slot] = self._read_whole(slot, partial(self._serial, slot))
        return serials

    def copy_episodes(
        self, episodes: np.ndarray, names: Iterable[str], width: int | None = None
    ) -> dict[str, np.ndarray]:
        """Fields and "episode_lens" of whole episodes, with `width` steps or those of the longest.

        Each episode is whole, but they need not be from one moment: a writer may well replace one
        in less time than copying them all takes.
        """
        names, steps = list(names), width or int(self.lengths[episodes].max())
        while True:
            before = self._serial(episodes)
            copies = self._copy(episodes, names, steps)
            for row in np.flatnonzero((before == 0) | (self._serial(episodes) != before)):
                copy_one = partial(self._copy, episodes[[row]], names, steps)
                for name, copy in self._read_whole(episodes[row], copy_one).items():
                    copies[name][row] = copy[0]
            longest = width or int(copies["episode_lens"].max())
            if longest <= steps:
                timed = copies.keys() & self.description.fields
                return copies | {n: np.ascontiguousarray(copies[n][:, :longest]) for n in timed}
            steps = 2 * longest  # with room to spare, so that ever longer episodes cost few tries

    def repair_if_abandoned(self) -> None:
        """Finish in private pages what a killed writer left unfinished."""
        index_left = self._shared.index.copy()
        if self._shared.is_unfinished and not folders.has_writer(self.folder):
            repaired = Slots(self.folder, self.description, "c")
            repaired.recover()
            self._private = repaired, index_left

    def _serial(self, episodes: Any) -> Any:
        return self.slots.serials[episodes]

    def _copy(self, episodes: np.ndarray, names: list[str], steps: int) -> dict[str, np.ndarray]:
        slots, timed = self.slots, self.description.fields
        copies = {
            n: slots.arrays[n][(episodes, slice(steps)) if n in timed else episodes] for n in names
        }
        return copies | {"episode_lens": slots.lengths[episodes]}

    def _read_whole(self, slot: int, read: Callable[[], Result]) -> Result:
        """The result of `read`, from a try during which no writer touched this slot."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while slot < self.num_episodes and time.monotonic() < deadline:
            if before := self._serial(slot):
                result = read()
                if self._serial(slot) == before:
                    return result
            else:
                self.repair_if_abandoned()
                time.sleep(0.001)
        raise RuntimeError(f"the episodes in {self.folder} were cleared, or keep being replaced")


def open_for_reading(folder: Path) -> EpisodeFiles:
    """A reader, which changes none of the folder's episodes."""
    files = EpisodeFiles(folder, Slots(folder, Description.read(folder), "r"))
    files.repair_if_abandoned()
    return files
