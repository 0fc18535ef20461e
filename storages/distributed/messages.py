"""What writers, shards and the learner send each other, and how an id names its place."""

from typing import Any, NamedTuple

import numpy as np

from storages.distributed.mixing import Items

# From its highest bits, an id holds the life of its shard, its lane, and the lane's own id.
LANE_SHIFT, LIFE_SHIFT = 40, 52
MAX_LANES, NUM_LIVES = 1 << (LIFE_SHIFT - LANE_SHIFT), 1 << (63 - LIFE_SHIFT)


def lanes_of(ids: np.ndarray) -> np.ndarray:
    """The lane that holds each id."""
    return (ids >> LANE_SHIFT) % MAX_LANES


class Position(NamedTuple):
    """A chunk's place in its lane. Later chunks compare greater."""

    session: int = 0  # counts the lane's writers
    nonce: int = 0  # tells two writers apart if a restored lane gives out a session twice
    number: int = 0

    def following(self) -> "Position":
        """The place of the same writer's next chunk."""
        return self._replace(number=self.number + 1)


class Chunk(NamedTuple):
    """Consecutive rows of one writer."""

    lane: int
    position: Position
    rows: Any  # from `Rows.take`
    resetting: np.ndarray  # the envs whose first row is a reset row
    then_cut: bool


class Updates(NamedTuple):
    """The errors of several calls of `update_priorities`, one call after another."""

    ids: np.ndarray  # [N]
    errors: np.ndarray  # [steps, N]
    num_calls: int


class Orders(NamedTuple):
    """What rides along with each of the learner's messages to a shard."""

    life: int  # the start of the shard that `updates` and `allowance` are meant for
    updates: Updates | None
    parameters: dict[str, tuple[int, Any]]  # each with a count of the times that it was set
    allowance: float  # writers wait once the shard has stored this many transitions


class Status(NamedTuple):
    """A shard's counts. `life` is random, and new each time that the shard starts."""

    life: int = 0
    inserted: int = 0  # in this life
    num_steps: int = 0
    num_items: int = 0
    schedules: dict[str, float] = {}  # noqa: RUF012  (sums over its lanes)


class Draws(NamedTuple):
    """A shard's part of several batches, one batch after another."""

    items: Items
    ids: np.ndarray
    chances: np.ndarray  # of each id, in one draw from this shard


class Reply(NamedTuple):
    """A shard's answer to the learner. Its arrays have an entry for each batch."""

    status: Status
    masses: np.ndarray
    window_sizes: np.ndarray
    counts: np.ndarray
    draws: Draws | None
