"""The learner's line to each shard, which notices when the shard dies and when it is back."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.exceptions import GetTimeoutError, RayActorError

from storages.distributed.cluster import result
from storages.distributed.messages import LIFE_SHIFT, NUM_LIVES, Orders, Reply, Status, Updates
from storages.distributed.shard import Window

_LOGGER = logging.getLogger("storages.distributed")


class Link:
    """At most one message is on its way. One thread asks and listens; any may `report`."""

    def __init__(self, index: int, shard: Any, num_lanes: int) -> None:
        self.index, self.shard, self.num_lanes = index, shard, num_lanes
        self.status, self.is_up = Status(), True
        self.inserted = 0  # over all the shard's lives
        self.num_lives = 0
        self._message: Any = None
        self._lock = threading.Lock()
        self._updates: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def stamp(self) -> int:
        """The bits that mark an id as drawn in the shard's present life."""
        return (self.num_lives - 1) % NUM_LIVES << LIFE_SHIFT

    def report(self, ids: np.ndarray, errors: np.ndarray) -> None:
        """Queue errors for the next message. `ids` may hold other shards' ids as -1."""
        with self._lock:
            current = ids >> LIFE_SHIFT == self.stamp >> LIFE_SHIFT
            if self.is_up and current.any():
                self._updates.append((ids[current], errors[:, current]))

    def ask(
        self,
        parameters: dict[str, Any],
        room: float,
        windows: Sequence[Window],
        sizes: np.ndarray | None,
    ) -> None:
        """Send a message. A shard that is down is only asked whether it is back."""
        if self._message is not None:
            return
        with self._lock:
            queued, self._updates = self._updates, []
        ids, errors = zip(*queued) if queued else ((), ())
        updates = Updates(np.concatenate(ids), np.concatenate(errors, 1), len(ids)) if ids else None
        orders = Orders(self.status.life, updates, parameters, self.status.inserted + room)
        request = (windows, sizes) if self.is_up else ((), None)
        self._message = self.shard.exchange.remote(orders, *request)

    def listen(self, deadline: float) -> Reply | None:
        """The answer to `ask`, or None from a shard that is or was down, which is not awaited."""
        was_up = self.is_up
        wait = max(0.0, deadline - time.monotonic()) if was_up else 0.0
        message, self._message = self._message, None
        try:
            reply = result(message, None if wait == math.inf else wait)
        except (GetTimeoutError, RayActorError) as error:
            if isinstance(error, GetTimeoutError):
                self._message = message
            if was_up:
                _LOGGER.warning("shard %d does not answer; going on without it", self.index)
            self.is_up = False
            return None
        with self._lock:
            if reply.status.life != self.status.life:
                self.num_lives += 1
                self.status, self._updates = Status(), []
            self.inserted += reply.status.inserted - self.status.inserted
            self.status, self.is_up = reply.status, True
        return reply if was_up else None
