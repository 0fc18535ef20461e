"""Drawing several batches from all the shards, in two rounds of messages."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from storages.batch import Batch, SequenceBatch
from storages.distributed.limits import RateLimit
from storages.distributed.links import Link
from storages.distributed.messages import Draws, Reply
from storages.distributed.mixing import as_fields, check_alike, split
from storages.distributed.shard import Window


class Sampler:
    """Talks to the shards. One thread calls it, while another may read its counts."""

    def __init__(
        self,
        links: list[Link],
        limit: RateLimit | None,
        patience: float,
        device: torch.device,
        seed: int | None,
    ) -> None:
        self.links, self._limit, self._patience, self._device = links, limit, patience, device
        self._generator = np.random.default_rng(seed)
        self.parameters: dict[str, tuple[int, Any]] = {}
        self.has_priorities = False
        self.demand = 0  # the items that the learner has taken, or waits for
        self.item_bytes = 0  # known after the first draw

    @property
    def inserted(self) -> int:
        """The transitions that the shards have reported storing."""
        return sum(link.inserted for link in self.links)

    def total(self, name: str) -> int:
        """The sum of a count over the shards that are up."""
        return sum(getattr(link.status, name) for link in self.links if link.is_up)

    def schedule(self, name: str) -> float:
        """The mean of beta, eta or reward_gradient over the lanes."""
        sums = [link.status.schedules.get(name, 0.0) for link in self.links]
        return sum(sums) / sum(link.num_lanes for link in self.links)

    def exchange(
        self, windows: Sequence[Window] = (), sizes: Any = None, patience: float | None = None
    ) -> list[Reply | None]:
        """One message to each shard. `sizes[b, shard]` are the items to draw."""
        room = self._room_per_lane()
        for link in self.links:
            own = None if sizes is None else sizes[:, link.index]
            link.ask(self.parameters, room * link.num_lanes, windows, own)
        deadline = time.monotonic() + (patience or self._patience)
        replies, faults = [], []
        for link in self.links:  # all are heard, or an old answer would pass for the next one
            try:
                replies.append(link.listen(deadline))
            except Exception as error:
                faults.append(error)
        if faults:
            raise faults[0]
        return replies

    def fetch(self, batch_size: int, windows: Sequence[Window]) -> list[Any]:
        """A batch for each window, or none if a shard failed on the way or all are empty."""
        masses = np.ones((len(windows), len(self.links)))
        if len(self.links) > 1:
            for shard, reply in enumerate(self.exchange(windows)):
                masses[:, shard] = reply.masses if reply else 0
            if not masses.any():
                return []
        sizes = split(np.full(len(windows), batch_size), masses, self._generator)
        shares = masses / masses.sum(1, keepdims=True)
        parts, window_sizes = [], np.zeros(len(windows), np.int64)
        replies = self.exchange(windows, sizes)
        for link, reply, counts, share in zip(self.links, replies, sizes.T, shares.T):
            if counts.any() and not (reply and np.array_equal(reply.counts, counts)):
                return []
            if reply:
                window_sizes += reply.window_sizes
            if reply and reply.draws:
                items, ids, chances = reply.draws
                # The split that was really used, whatever the shard's mass has become since.
                draws = Draws(items, ids | link.stamp, chances * share.repeat(counts))
                parts.append((draws, [0, *counts.cumsum().tolist()]))
        check_alike([draws.items for draws, _ in parts])
        first = parts[0][0]
        self.item_bytes = sum(leaf.nbytes for leaf in first.items.leaves) // len(first.ids)
        beta = self.schedule("beta") if self.has_priorities else 0.0
        return [self._batch(parts, b, ck, beta) for b, ck in enumerate(window_sizes.tolist())]

    def _batch(self, parts: list[tuple[Draws, list[int]]], b: int, ck: int, beta: float) -> Any:
        spans = [(draws, edges[b], edges[b + 1]) for draws, edges in parts]
        fields = as_fields([d.items.between(start, stop) for d, start, stop in spans], self._device)
        ids = np.concatenate([draws.ids[start:stop] for draws, start, stop in spans])
        chances = np.concatenate([draws.chances[start:stop] for draws, start, stop in spans])
        weights = torch.from_numpy(((chances.min() / chances) ** beta).astype(np.float32))
        kind = SequenceBatch if "state" in fields else Batch
        return kind(
            **fields, per_weights=weights.to(self._device), idxs=torch.from_numpy(ids), ck=ck
        )

    def _room_per_lane(self) -> float:
        """Shared out anew with each message, so an idle writer's part passes to the others."""
        if self._limit is None:
            return math.inf
        room = self._limit.room(self.inserted, self.demand)
        if not self.total("num_items"):  # such as before the first sequence is complete
            room = max(room, self._limit.slack)
        return room / max(1, sum(link.num_lanes for link in self.links if link.is_up))
