"""Uniform replay, and the three steps of sampling that its subclasses refine."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch

from storages import checks, timeline, windows
from storages.fields import as_ids, as_numpy
from storages.readers import Reader, SequenceReader, TransitionReader
from storages.steps import StepBuffer

Buffer = TypeVar("Buffer", bound="ReplayBuffer")

_KEPT_READERS = 4


class ReplayBuffer(StepBuffer):
    """Draws transitions or sequences uniformly. `StepBuffer` describes the arguments.

    Sampling chooses how many of the newest items to draw from (`_next_window`), draws ids among
    them (`_draw`), and reads a window around each id. Batches are `Batch`es, or with `sequences`
    `SequenceBatch`es, and later calls never change them.
    """

    _readers: Mapping[int, Reader] = {}
    _last_ids: tuple[Any, Any] = object(), None

    @classmethod
    def create_factory(cls, capacity: int | None = None, **options: Any) -> "Factory[Self]":
        """A picklable `factory(device, actor, algorithm, envs)` that builds this buffer."""
        return Factory(cls, capacity, options)

    @property
    def num_items(self) -> int:
        """How many transitions, or sequences, can be drawn."""
        with self._lock:
            return len(self._steps.items)

    @property
    def num_added(self) -> int:
        """How many transitions were ever added."""
        return self._steps.num_added

    @property
    def can_sample(self) -> bool:
        """Whether anything can be drawn."""
        return self.num_items > 0

    def item_ids(self) -> torch.Tensor:
        """The ids of all that can be drawn, oldest first, in O(N)."""
        with self._lock:
            return torch.from_numpy(self._steps.items.ids())

    def window(self, k: int, num_batches: int) -> int:
        """How many of the newest items batch k of `num_batches` would be drawn from now."""
        return self.num_items

    def sample(self, batch_size: int) -> Any:
        """Draw one batch, with replacement, in O(batch_size log N)."""
        return self._sample(checks.integer("batch_size", batch_size), 0, 1)

    def generate_batches(
        self, num_mini_batch: int, mini_batch_size: int, num_epochs: int = 1
    ) -> Iterator[Any]:
        """Yield `num_mini_batch * num_epochs` batches, each drawn only when it is asked for."""
        return batches(self._sample, num_mini_batch, mini_batch_size, num_epochs)

    def get(self, idxs: Any) -> Any:
        """The batch of these ids, with weights of 1. Raises for an id that cannot be drawn."""
        ids = self._ids(idxs).copy()
        with self._lock:
            items = self._steps.items
            if len(absent := ids[~items.contains(ids)]):
                raise ValueError(
                    f"id {absent[0]} cannot be drawn: it is overwritten, not added yet, "
                    "a reset row, or not the start of a complete sequence"
                )
            return self._reader(len(ids)).read(ids, 1.0, len(items))

    def update_priorities(self, idxs: Any, errors: Any) -> None:
        """Report the errors of items. Dead ids are ignored, and of duplicates the last wins.

        A NaN or infinite error, or an id that was not given out, raises and changes nothing.
        A buffer without priorities only makes these checks.
        """
        ids, errors = self._ids(idxs), np.asarray(as_numpy("errors", errors), np.float64, "C")
        with self._lock:
            self._prioritize(
                ids, errors if errors.shape == ids.shape else self._per_item(ids, errors)
            )

    def after_gradients(self, batch: Any, info: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Pass `info["errors"]` to `update_priorities`, and return `info` plus the schedules."""
        info = dict(info or {})
        if info.get("errors") is not None:
            self.update_priorities(batch.idxs, info["errors"])
        return info

    def update_storage_parameter(self, name: str, value: Any) -> None:
        """Set `alpha`, `beta`, `eta` or `cmin`, if the class has it, and restart its schedule."""
        raise ValueError(f"{type(self).__name__} has no parameter {name!r} that can be updated")

    def next_window(self, k: int, num_batches: int) -> int:
        """`window`, after the schedules have moved on as they do before a draw."""
        with self._lock:
            return self._next_window(len(self._steps.items), k, num_batches)

    def mass(self, ck: int) -> float:
        """The summed `priority ** alpha` of the `ck` newest items, to weigh it against others'."""
        return float(self._checked_window(ck, low=0))

    def draw(self, ck: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw ids from the `ck` newest items, and return them with their masses."""
        ids = np.empty(checks.integer("count", count), np.int64)
        with self._lock:
            self._draw(self._checked_window(ck, low=1), ids)
            return ids, self._masses(ids)

    def rejoin(self, resetting: np.ndarray) -> None:
        """Cut, to go on after lost rows. The next row is a reset row for the envs `resetting`."""
        with self._lock:
            self.cut()
            self._steps.tails["flags"][resetting] = timeline.TRUNCATED

    def _checked_window(self, ck: int, low: int) -> int:
        return checks.integer("ck", ck, low, self.num_items)

    def _masses(self, ids: np.ndarray) -> np.ndarray:
        return np.ones(len(ids))

    def _sample(self, batch_size: int, k: int, num_batches: int) -> Any:
        with self._lock:
            num_items = len(self._steps.items)
            if not num_items:
                what = "complete sequence" if self.sequences else "transition"
                raise ValueError(f"the buffer holds no {what} yet; check can_sample first")
            ck = self._next_window(num_items, k, num_batches)
            ids = np.empty(batch_size, np.int64)
            batch = self._reader(batch_size).read(ids, self._draw(ck, ids), ck)
            self._last_ids = batch.idxs, ids
            return batch

    def _next_window(self, num_items: int, k: int, num_batches: int) -> int:
        """The window of the batch that is about to be drawn."""
        return num_items

    def _draw(self, ck: int, ids: np.ndarray) -> np.ndarray | float:
        """Fill `ids` from the `ck` newest items, and return their importance weights."""
        self._steps.items.draw(ck, self._random_source, ids)
        return 1.0

    def _reader(self, count: int) -> Reader:
        reader = self._readers.get(count)
        if reader is None:
            if self.sequences:
                reader = SequenceReader(self._steps, self.gamma, count, self.device)
            else:
                reader = TransitionReader(self._steps, self.gamma, count, self.device, self.n_step)
            self._readers = dict([*self._readers.items(), (count, reader)][-_KEPT_READERS:])
        return reader

    def _prioritize(self, ids: np.ndarray, errors: np.ndarray) -> None:
        self._steps.cursor.check_given_out(ids)
        if not (finite := np.isfinite(errors)).all():
            raise ValueError(
                f"errors must be finite, but that of id {ids[~finite][0]} is NaN or infinite"
            )

    def _per_item(self, ids: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """One error for each item, from errors of any other shape that is allowed."""
        if errors.shape == (len(ids), 1):
            return errors.reshape(-1)
        sequences, steps = self.sequences, self._steps
        shapes = [(len(ids),), (sequences.length, len(ids)) if sequences else (len(ids), 1)]
        if sequences is None or errors.shape not in shapes:
            raise ValueError(
                f"errors has shape {errors.shape}, expected {shapes[0]} or {shapes[1]}"
            )
        mixed, cursor = np.empty(len(ids)), steps.cursor
        windows.mix_errors(
            steps.geometry, cursor.start, cursor.end, steps.cells, ids, errors,
            sequences.priority_eta, mixed,
        )  # fmt: skip
        return mixed

    def _ids(self, idxs: Any) -> np.ndarray:
        last_tensor, its_array = self._last_ids
        if idxs is last_tensor:  # the usual case, spared a conversion
            return its_array
        ids = as_ids("idxs", idxs)
        if ids.ndim != 1:
            raise ValueError(f"idxs must have one axis, got shape {ids.shape}")
        return ids


def batches(
    sample: Callable[[int, int, int], Any],
    num_mini_batch: int,
    mini_batch_size: int,
    num_epochs: int,
) -> Iterator[Any]:
    """Check the arguments now, and call `sample(size, k, num_mini_batch)` as each batch is due."""
    count = checks.integer("num_mini_batch", num_mini_batch, low=0)
    size = checks.integer("mini_batch_size", mini_batch_size)
    epochs = checks.integer("num_epochs", num_epochs, low=0)
    return (sample(size, k, count) for _ in range(epochs) for k in range(count))


@dataclass(frozen=True)
class Factory(Generic[Buffer]):
    """Builds a buffer that fits a trainer. Its own options win over the trainer's."""

    buffer_class: type[Buffer]
    capacity: int | None
    options: Mapping[str, Any]

    def __call__(self, device: Any, actor: Any, algorithm: Any, envs: Any) -> Buffer:
        return self.buffer_class(self.capacity, **self.options_for(device, actor, algorithm, envs))

    def options_for(self, device: Any, actor: Any, algorithm: Any, envs: Any) -> dict[str, Any]:
        """The keyword arguments of the buffer that fits this trainer."""
        options = {"envs": envs, "device": device, **self.options}
        if "gamma" not in options:
            options["gamma"] = algorithm.gamma
        if "sequences" not in options and getattr(actor, "is_recurrent", False):
            options["sequences"] = getattr(algorithm, "sequences", None)
            if options["sequences"] is None:
                raise ValueError("the actor is recurrent, but algorithm.sequences is not set")
        return options
