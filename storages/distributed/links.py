"""The learner's line to each shard, which notices when the shard dies and when it is back."""

import logging
import math
import threading
import time
from typing import Any

import numpy as np
from ray.exceptions import GetTimeoutError, RayActorError

from storages.distributed.cluster import result
from storages.distributed.messages import Orders, Reply, Request, Status, Updates

NUM_LIVES = 2048  # that ids tell apart

_LOGGER = logging.getLogger("storages.distributed")


class Link:
    """At most one message is on its way. One thread asks and listens; any may `report`."""

    def __init__(self, shard: Any, writers: range) -> None:
        self.shard, self.writers, self.index = shard, writers, writers.start
        self.status, self.is_up = Status(), True
        self.inserted = 0  # over all the shard's lives
        self._num_lives = 0
        self._message: Any = None
        self._lock = threading.Lock()
        self._updates: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def tag(self) -> int:
        """What marks an id as drawn from this shard in its present life."""
        return self.index * NUM_LIVES + self._num_lives % NUM_LIVES

    def report(self, ids: np.ndarray, tags: np.ndarray, errors: np.ndarray) -> None:
        """Queue for the next message the `[steps, N]` errors of the ids that have its tag."""
        with self._lock:
            if self.is_up and len(own := np.flatnonzero(tags == self.tag)):
                self._updates.append((ids[own], errors.take(own, 1)))

    def ask(self, parameters: dict[str, Any], room: float, request: Request) -> None:
        """Send a message. A shard that is down is only asked whether it is back."""
        if self._message is not None:
            return
        with self._lock:
            queued, self._updates, updates = self._updates, [], None
        if queued:
            ids, errors = zip(*queued)
            updates = Updates(np.concatenate(ids), np.concatenate(errors, 1), list(map(len, ids)))
        orders = Orders(self.status.life, updates, parameters, self.status.inserted + room)
        self._message = self.shard.exchange.remote(orders, request if self.is_up else Request())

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
                self._num_lives += 1
                self.status, self._updates = Status(), []
            self.inserted += reply.status.inserted - self.status.inserted
            self.status, self.is_up = reply.status, True
        return reply if was_up else None
