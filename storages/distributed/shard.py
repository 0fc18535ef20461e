"""A shard: the Ray actor that holds some of the lanes, and draws from them by their mass."""

import functools
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from storages.distributed.lane import Lane, Recipe
from storages.distributed.messages import (
    LANE_SHIFT,
    Chunk,
    Draws,
    Orders,
    Position,
    Reply,
    Status,
    lanes_of,
)
from storages.distributed.mixing import Items, interleave, split

SCHEDULES = ("beta", "eta", "reward_gradient")
Window = tuple[int, int]  # batch k of K

_ID_IN_LANE = (1 << LANE_SHIFT) - 1


class Shard:
    """Ray calls one method at a time, and builds the shard anew when its process has died."""

    def __init__(
        self,
        recipe: Recipe,
        indices: Sequence[int],
        folder: Path | None,
        checkpoint_seconds: float,
        allowance: float,
    ) -> None:
        _keep_freed_memory()
        self._recipe, self._indices, self._folder = recipe, indices, folder
        self._checkpoint_seconds, self._allowance = checkpoint_seconds, allowance
        self._life, self._inserted = 1 + secrets.randbits(62), 0
        self._parameters: dict[str, tuple[int, Any]] = {}
        seed = recipe.options.get("seed")
        self._generator = np.random.default_rng(None if seed is None else [seed, 1 + indices[0]])
        with suppress(ValueError, OSError, MemoryError):  # each call then raises it to its caller
            self._lanes  # noqa: B018
        self._saved_at = time.monotonic()

    @functools.cached_property
    def _lanes(self) -> dict[int, Lane]:
        return {index: Lane(self._recipe, index, self._folder) for index in self._indices}

    def open(self, lane: int) -> Position:
        """Start the session of a lane's new writer."""
        return self._lanes[lane].open()

    def write(self, chunk: Chunk) -> bool:
        """Store a chunk, and return whether its writer may go on."""
        self._inserted += self._lanes[chunk.lane].write(chunk)
        if self._folder and time.monotonic() - self._saved_at >= self._checkpoint_seconds:
            self.checkpoint()
        return self.has_room()

    def has_room(self) -> bool:
        """Whether the rate limit lets writers go on."""
        return self._inserted < self._allowance

    def checkpoint(self) -> None:
        """Save every lane."""
        for lane in self._lanes.values():
            lane.save()
        self._saved_at = time.monotonic()

    def process_id(self) -> int:
        """The id of the shard's process, on its own machine."""
        return os.getpid()

    def exchange(
        self, orders: Orders, windows: Sequence[Window], sizes: np.ndarray | None
    ) -> Reply:
        """Follow the orders, weigh each window, and draw `sizes[b]` items from window b."""
        self._follow(orders)
        buffers = [lane.buffer for lane in self._lanes.values()]
        cks = [[buffer.next_window(*window) for buffer in buffers] for window in windows]
        weigh = functools.cache(lambda lane, ck: buffers[lane].mass(ck))
        masses = np.array([[weigh(*pair) for pair in enumerate(row)] for row in cks])
        masses = masses.reshape(len(windows), len(buffers))
        counts, draws = np.zeros(masses.shape, np.int64), None
        if sizes is not None:
            counts = split(sizes, masses, self._generator)
            draws = self._draw(cks, masses.sum(1), counts) if counts.any() else None
        window_sizes = np.array([sum(row) for row in cks])
        return Reply(self._status(buffers), masses.sum(1), window_sizes, counts.sum(1), draws)

    def _follow(self, orders: Orders) -> None:
        for name, setting in orders.parameters.items():
            if self._parameters.get(name) != setting:
                self._parameters[name] = setting
                for lane in self._lanes.values():
                    lane.buffer.update_storage_parameter(name, setting[1])
        if orders.life != self._life:  # ids have rewound since, and may now be other items'
            return
        self._allowance = orders.allowance
        if orders.updates:
            ids, errors, num_calls = orders.updates
            lanes = lanes_of(ids)
            for index in np.unique(lanes).tolist():
                chosen = lanes == index
                own = errors[:, chosen] if len(errors) > 1 else errors[0, chosen]
                buffer: Any = self._lanes[index].buffer
                buffer.fade_max_priority(num_calls - 1)
                buffer.update_priorities(ids[chosen] & _ID_IN_LANE, own)

    def _draw(self, cks: list[list[int]], totals: np.ndarray, counts: np.ndarray) -> Draws:
        """Each lane is read once for all the batches."""
        owners = np.tile(np.arange(len(self._lanes)), len(counts)).repeat(counts.ravel())
        ids, masses = np.empty(len(owners), np.int64), np.empty(len(owners))
        parts, places = [], []
        for column, (index, lane) in enumerate(self._lanes.items()):
            asked = zip(cks, counts[:, column].tolist())
            if drawn := [lane.buffer.draw(row[column], count) for row, count in asked if count]:
                own_ids, own_masses = map(np.concatenate, zip(*drawn))
                where = np.flatnonzero(owners == column)
                ids[where], masses[where] = own_ids | index << LANE_SHIFT, own_masses
                batch = lane.buffer.get(np.resize(own_ids, _rounded_up(len(own_ids))))
                parts.append(Items.of(batch, len(own_ids)))
                places.append(where)
        return Draws(interleave(parts, places), ids, masses / totals.repeat(counts.sum(1)))

    def _status(self, buffers: Sequence[Any]) -> Status:
        names = [name for name in SCHEDULES if hasattr(buffers[0], name)]
        return Status(
            self._life,
            self._inserted,
            sum(map(len, buffers)),
            sum(buffer.num_items for buffer in buffers),
            {name: sum(getattr(buffer, name) for buffer in buffers) for name in names},
        )


def _rounded_up(count: int) -> int:
    """At most an eighth more. A buffer keeps its scratch memory for only a few batch sizes."""
    unit = 1 << max(0, count.bit_length() - 4)
    return count + -count % unit


def _keep_freed_memory() -> None:
    """glibc keeps freed blocks up to the largest that it has seen freed, within 32 MiB.

    It would otherwise hand each message's scratch memory back, and fault it in for the next.
    """
    np.empty(31 << 20, np.uint8)
