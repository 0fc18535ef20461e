"""The learner's line to each shard, which notices when the shard dies and when it is back."""

import logging
import time
from typing import Any

from ray.exceptions import GetTimeoutError, RayActorError

from storages.distributed.cluster import result
from storages.distributed.messages import Orders, Reply, Request, Status, in_pieces

NUM_LIVES = 2048  # that ids tell apart

_LOGGER = logging.getLogger("storages.distributed")


class Link:
    """At most one message is on its way."""

    def __init__(self, shard: Any, writers: range) -> None:
        self.shard, self.writers, self.index = shard, writers, writers.start
        self.status, self.is_up = Status(), True
        self.inserted = 0  # over all the shard's lives
        self._num_lives = 0
        self._message: Any = None

    @property
    def tag(self) -> int:
        """What marks an id as drawn from this shard in its present life."""
        return self.index * NUM_LIVES + self._num_lives % NUM_LIVES

    def ask(self, orders: Orders, request: Request) -> None:
        """Send a message. A shard that is down is only asked whether it is back."""
        if self._message is None:
            pieces = in_pieces("exchange", orders, request if self.is_up else Request())
            self._message = self.shard.receive.remote(*pieces)

    def listen(self, deadline: float) -> Reply | None:
        """The answer to `ask`, or None from a shard that is or was down, which is not awaited."""
        was_up = self.is_up
        wait = max(0.0, deadline - time.monotonic()) if was_up else 0.0
        message, self._message = self._message, None
        try:
            reply = result(message, wait)
        except (GetTimeoutError, RayActorError) as error:
            if isinstance(error, GetTimeoutError):
                self._message = message
            if was_up:
                _LOGGER.warning("shard %d does not answer; going on without it", self.index)
            self.is_up = False
            return None
        is_reborn = reply.status.life != self.status.life
        self._num_lives += is_reborn
        self.inserted += reply.status.inserted - (0 if is_reborn else self.status.inserted)
        self.status, self.is_up = reply.status, True
        return reply if was_up else None
