"""Storing, rewriting and reading whole episodes, under the names of memmap-replay-buffer."""

from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from storages import checks
from storages.episodes import datasets, files, shapes
from storages.episodes.collector import Collector
from storages.episodes.description import Description
from storages.episodes.folders import Folder
from storages.episodes.places import Place
from storages.episodes.writer import Writer
from storages.fields import Field, as_array, as_ids
from storages.files.archive import FilePath


class EpisodeBuffer:
    """Episodes of up to `max_timesteps` steps, in memory-mapped files that outlive the process.

    A folder has one writer and any number of readers. An episode is stored whole or not at all.
    Threads may share the writer, each with open episodes of its own. A forked copy only reads.

    Args:
        folder: Where the files are. Episodes that are already there are kept.
        max_episodes: How many episodes there is room for.
        max_timesteps: The most steps in an episode.
        fields: The values of a step, as `{name: dtype, (dtype, shape) or (dtype, shape, default)}`.
            "float" and "int" have 32 bits. A value that is left out is its default, or zero.
        meta_fields: The values of a whole episode, in the same form.
        circular: When full, replace the oldest episode instead of raising.
        overwrite: Discard the folder's episodes.
        read_only: Open as a reader.
    """

    def __init__(
        self,
        folder: FilePath,
        max_episodes: int,
        max_timesteps: int,
        fields: Mapping[str, Any],
        meta_fields: Mapping[str, Any] | None = None,
        circular: bool = False,
        overwrite: bool = False,
        read_only: bool = False,
    ) -> None:
        wanted = Description.check(max_episodes, max_timesteps, fields, meta_fields, circular)
        self._open(folder, wanted, overwrite, read_only)

    @classmethod
    def from_folder(cls, folder: FilePath, read_only: bool = False) -> Self:
        """Open a store with the sizes and fields that it was made with."""
        stored = cls._place_at(Path(folder).expanduser()).describe()
        return cls(folder, **stored.to_json(), read_only=read_only)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a worker process gets, is a reader of the same store."""
        return self.from_folder, (self.path, True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._close(store_open=error_type is None)

    def close(self) -> None:
        """End the episodes that are open outside a block, flush, and let another writer in.

        This buffer goes on as a reader.
        """
        self._close(store_open=True)

    def flush(self) -> None:
        """Wait for the disk. Episodes survive a kill without this, but not a power cut."""
        if writer := self._writer:
            writer.flush()

    @property
    def read_only(self) -> bool:
        """Whether this is a reader: opened as one, closed, or inherited through a fork."""
        return not (self._writer and self._writer.is_open)

    def __len__(self) -> int:
        """The number of episodes."""
        return self._files.num_episodes

    @property
    def num_episodes(self) -> int:
        """How many episodes there are. They fill the first slots."""
        return len(self)

    @property
    def episode_index(self) -> int:
        """The slot that the next episode takes."""
        return self._files.slots.num_stored % self.max_episodes

    @property
    def timestep_index(self) -> int:
        """How many steps this thread's open episodes have."""
        draft = self._writer and self._writer.draft
        return len(draft.steps) if draft else 0

    @property
    def episode_lens(self) -> np.ndarray:
        """The `[max_episodes]` lengths, 0 for an empty slot."""
        return self._files.lengths

    @property
    def data(self) -> dict[str, np.ndarray]:
        """Each field's mapped `[max_episodes, max_timesteps, ...]` array."""
        return {name: self._files.arrays[name] for name in self._fields}

    @property
    def meta_data(self) -> dict[str, np.ndarray]:
        """Each meta field's mapped `[max_episodes, ...]` array, and "episode_lens"."""
        arrays = {name: self._files.arrays[name] for name in self._meta_fields}
        return arrays | {"episode_lens": self.episode_lens}

    def store_episode(self, /, **values: Any) -> None:
        """Store `[time, ...]` fields and meta fields as one episode."""
        writer = self._open_writer()
        timed = [as_array(name, value) for name, value in values.items() if name in self._fields]
        if not timed or not timed[0].ndim:
            raise ValueError(f"store_episode needs one of {list(self._fields)}, with a time axis")
        length = len(timed[0])
        if not 0 < length <= self.max_timesteps:
            raise ValueError(
                f"an episode has 1 to max_timesteps={self.max_timesteps} steps, not {length}"
            )
        leads = {name: (length,) if name in self._fields else () for name in values}
        writer.append(
            {n: shapes.fit(self._field(n), v, leads[n]) for n, v in values.items()}, length
        )

    @contextmanager
    def one_episode(self, /, **meta: Any) -> Iterator[dict[str, Any]]:
        """Make one episode of the `store` calls in the block. Meta fields may go in its dict."""
        writer = self._open_writer()
        with writer.block(1, self._cast_all(meta, self._meta_fields, None)):
            late: dict[str, Any] = {}
            yield late
            writer.extend(1, [], self._cast_all(late, self._meta_fields, None))

    @contextmanager
    def batched_episode(self, batch_size: int, **meta: Any) -> Iterator[None]:
        """Make `batch_size` episodes of the `store_batch` calls in the block, unless it raises."""
        count = checks.integer("batch_size", batch_size)
        with self._open_writer().block(count, self._cast_all(meta, self._meta_fields, count)):
            yield

    def store(self, /, **values: Any) -> Any:
        """Add a step to the open episode, which stays in RAM until it ends. Returns the step."""
        step = self._cast_all(values, self._fields, None)
        self._open_writer().extend(1, [step], {})
        defaults = self._files.slots.defaults
        return self._memory(
            *[values[name] if name in values else defaults[name].copy() for name in self._fields]
        )

    def store_batch(self, /, **values: Any) -> None:
        """Add a step to each open episode, from `[batch_size, ...]` values."""
        count = self._batch_size(values)
        self._open_writer().extend(count, [self._cast_all(values, self._fields, count)], {})

    def store_meta_batch(self, /, **values: Any) -> None:
        """Set `[batch_size, ...]` meta fields of the open episodes."""
        count = self._batch_size(values)
        self._open_writer().extend(count, [], self._cast_all(values, self._meta_fields, count))

    def create_collector(
        self,
        num_groups: int,
        fieldnames: Sequence[str] | None = None,
        meta_fieldnames: Sequence[str] | None = None,
        strict: bool = True,
    ) -> Collector:
        """A rollout of `num_groups` envs in RAM. Unless `strict`, it ignores other fields."""
        about = self._files.description
        return Collector(about, self._open_writer, num_groups, fieldnames, meta_fieldnames, strict)

    def advance_episode(self, batch_size: int | None = None) -> None:
        """End and store this thread's open episodes. The `with` blocks do this themselves."""
        self._open_writer().end(batch_size)

    def update(self, indices: Any = None, timestep_start: int = 0, **values: Any) -> None:
        """Rewrite fields of the episodes `indices`, or of all, from step `timestep_start` on.

        Values are `[len(indices), time, ...]`, or `[time, ...]` for one integer index, and meta
        fields lack the time axis. A scalar goes to every step. What falls past an episode's end is
        left out.
        """
        writer = self._open_writer()
        if checks.integer("timestep_start", timestep_start, low=-(2**63)) < 0:
            raise ValueError(f"timestep_start must be non-negative, got {timestep_start}")
        if not values:
            raise ValueError("update needs at least one field")
        slots, start = shapes.select(indices, len(self)), int(timestep_start)
        steps_left = max(1, self.max_timesteps - start)
        changes = {
            name: shapes.spread(
                self._field(name), value, slots, steps_left if name in self._fields else None
            )
            for name, value in values.items()
        }
        for name in changes.keys() & self._fields.keys():
            if (stop := start + changes[name].shape[1]) > self.max_timesteps:
                raise ValueError(
                    f"{name} runs to step {stop}, past max_timesteps={self.max_timesteps}"
                )
        writer.rewrite(slots.ravel(), start, changes)

    def store_datapoint(
        self, episode_index: int, timestep_index: int, name: str, datapoint: Any
    ) -> None:
        """Change one value of a step. The episode is stored, or open and at `episode_index`."""
        step = checks.integer("timestep_index", timestep_index, low=0)
        self._set_values(checks.integer("episode_index", episode_index, 0), step, name, datapoint)

    def store_meta_datapoint(self, episode_index: int, name: str, datapoint: Any) -> None:
        """Change one meta field of an episode that is stored or open."""
        self._set_values(checks.integer("episode_index", episode_index, 0), None, name, datapoint)

    def store_batch_datapoint(
        self, episode_indices: Any, timestep_index: int, name: str, datapoints: Any
    ) -> None:
        """`store_datapoint` for several episodes, from `[len(episode_indices), ...]` values."""
        step = checks.integer("timestep_index", timestep_index, low=0)
        self._set_values(episode_indices, step, name, datapoints)

    def store_batch_meta_datapoint(self, episode_indices: Any, name: str, datapoints: Any) -> None:
        """`store_meta_datapoint` for several episodes."""
        self._set_values(episode_indices, None, name, datapoints)

    def clear(self) -> None:
        """Forget every episode."""
        self._open_writer().clear()

    def get_all_data(
        self,
        fields: Sequence[str] | None = None,
        meta_fields: Sequence[str] | None = None,
        device: str | torch.device = "cpu",
    ) -> dict[str, torch.Tensor]:
        """Copies of the named fields, or of all, for every episode, padded to the longest."""
        copies = datasets.read_all(self._files, fields, meta_fields)
        return {name: tensor.to(device) for name, tensor in copies.items()}

    def dataset(self, n_steps: int | None = None, **options: Any) -> datasets.EpisodeDataset:
        """A torch dataset of episodes, windows, steps or n-step chunks. See `EpisodeDataset`."""
        return datasets.make(self._files, n_steps, **options)

    def dataloader(self, batch_size: int, n_steps: int | None = None, **options: Any) -> Any:
        """A `DataLoader` that reads each batch at once. It takes the options of `dataset` too."""
        return datasets.Loader.over(self.dataset, batch_size, n_steps=n_steps, **options)

    def export_hdf5(self, path: FilePath) -> None:
        """Write a group "episode_<slot>" for each episode, with its fields and no padding."""
        from storages.episodes.hdf5.export import export

        if Path(path).expanduser().resolve() == self.path:
            raise ValueError(f"{path} is this buffer's own file; export to another")
        export(self.dataset(return_episode_lens=False) if len(self) else [], path)

    @staticmethod
    def _place_at(path: Path) -> Place:
        return Folder(path)

    def _open(
        self, folder: FilePath, wanted: Description, overwrite: bool, read_only: bool
    ) -> None:
        if read_only and overwrite:
            raise ValueError("a read-only buffer cannot overwrite its episodes")
        self._place = place = self._place_at(Path(folder).expanduser().absolute())
        self.folder, self.path, self.circular = place.folder, place.path, wanted.circular
        self.max_episodes, self.max_timesteps = wanted.max_episodes, wanted.max_timesteps
        self._fields, self._meta_fields = wanted.fields, wanted.meta_fields
        self._writer = None if read_only else Writer(place, wanted, overwrite)
        if self._writer:
            self._files = files.EpisodeFiles(place, self._writer.slots)
        else:
            self._files = files.EpisodeFiles.reader(place)
            self._files.description.check_match(wanted, self.path)
        self._memory: Any = namedtuple("Memory", self._fields, rename=True)  # type: ignore[misc]

    def _set_values(self, episodes: Any, step: int | None, name: str, values: Any) -> None:
        writer, slots = self._open_writer(), as_ids("episode_indices", episodes)
        datasets.chosen("name", [name], self._meta_fields if step is None else self._fields)
        field = self._field(name)
        cast = shapes.fit(field, values, slots.shape).reshape(slots.size, *field.shape)
        writer.set_values(name, slots.ravel(), step, cast)

    def _open_writer(self) -> Writer:
        if not (writer := self._writer):
            raise ValueError(f"{self.path} is open read-only, or was closed")
        writer.check_open()
        return writer

    def _close(self, store_open: bool) -> None:
        if (writer := self._writer) and writer.is_open:
            writer.close(store_open)
            self._files, self._writer = files.EpisodeFiles.reader(self._place), None

    def _batch_size(self, values: Mapping[str, Any]) -> int:
        first = [as_array(name, value) for name, value in list(values.items())[:1]]
        if not first or not first[0].ndim:
            raise ValueError("give at least one field, with a batch axis")
        draft = self._open_writer().draft
        return draft.count if draft else checks.integer("the batch size", len(first[0]))

    def _cast_all(
        self, values: Mapping[str, Any], allowed: Mapping[str, Any], count: int | None
    ) -> dict[str, np.ndarray]:
        """`[count, ...]` copies of the values. Without a count they have no batch axis yet."""
        datasets.chosen("the step", values, allowed)
        given = {name: value for name, value in values.items() if value is not None}
        fields = self._files.fields
        if count is None:
            return {n: shapes.fit(fields[n], value, ())[None] for n, value in given.items()}
        return {n: shapes.fit(fields[n], value, (count,)) for n, value in given.items()}

    def _field(self, name: str) -> Field:
        return datasets.chosen("the episode", [name], self._files.fields)[name]
