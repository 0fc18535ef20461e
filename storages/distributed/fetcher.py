"""Drawing several batches from all the shards, in two rounds of messages."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray import cloudpickle

from storages.distributed.limits import RateLimit
from storages.distributed.links import NUM_LIVES, Link
from storages.distributed.messages import Draws, Reply, Request, Round
from storages.mixing import Joiner, deal, places_in_cat
from storages.native.intrinsics import Random
from storages.samplers.sampler import importance_weights


class Fetcher:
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
        self._random, self._joiner = Random(seed), functools.lru_cache(1)(Joiner)
        self.id_base = len(links) * NUM_LIVES
        self.parameters: dict[str, tuple[int, Any]] = {}
        self.demand = 0  # the items that the learner has taken, or waits for
        self.found_nothing = False  # all shards answered the last request, with no item for it
        self.item_bytes = 0  # known after the first draw

    @property
    def inserted(self) -> int:
        """The transitions that the shards have reported storing."""
        return sum(link.inserted for link in self.links)

    def total(self, name: str) -> int:
        """The sum of a count over the shards that are up."""
        return sum(getattr(link.status, name) for link in self.links if link.is_up)

    def schedule(self, name: str) -> float:
        """The mean of beta, eta or reward_gradient over the shards."""
        values = [link.status.schedules.get(name, 0.0) for link in self.links]
        return sum(values) / len(values)

    def exchange(
        self, requests: Sequence[Request] = (), patience: float | None = None
    ) -> list[Reply | None]:
        """One message to each shard."""
        room = self._room_per_writer()
        for link, request in zip(self.links, requests or [Request()] * len(self.links)):
            link.ask(self.parameters, room * len(link.writers), request)
        deadline = time.monotonic() + (patience or self._patience)
        replies, faults = [], []
        for link in self.links:  # all are heard, or an old answer would pass for the next one
            try:
                replies.append(link.listen(deadline))
            except Exception as error:
                faults.append(error)
        if faults:
            raise faults[0]
        if requests:
            self.found_nothing = all(reply and not reply.masses.any() for reply in replies)
        return replies

    def fetch(self, batch_size: int, rounds: tuple[Round, ...], view: Any) -> list[Any]:
        """A batch for each round, or none if a shard failed on the way or all are empty."""
        masses = np.ones((len(rounds), len(self.links)))
        view = None if view is None else cloudpickle.dumps(view)
        if len(self.links) > 1:
            for shard, reply in enumerate(
                self.exchange([Request(rounds, None, view)] * len(self.links))
            ):
                masses[:, shard] = reply.masses if reply else 0
            if not masses.any(1).all():
                return []
        dealt = [deal(batch_size, row, self._random) for row in masses]
        owners, counts = map(np.array, zip(*dealt))
        replies = self.exchange([Request(rounds, own, view) for own in counts.T])

        # The shares that were really used, whatever the shards' masses have become since.
        shares, parts = masses / masses.sum(1, keepdims=True), []
        for shard in (asked := np.flatnonzero(counts.any(0)).tolist()):
            if not (reply := replies[shard]) or not (draws := reply.draws):
                return []
            chances = draws.chances * shares[:, shard].repeat(counts[:, shard])
            parts.append(draws._replace(chances=chances))
        cks = np.sum([reply.cks for reply in replies if reply], 0).tolist()
        tags = np.array([self.links[shard].tag for shard in asked])
        return self._batches(parts, tags, np.searchsorted(asked, owners), cks)

    def _batches(
        self, parts: list[Draws], tags: np.ndarray, owners: np.ndarray, cks: list[int]
    ) -> list[Any]:
        """`owners[b, i]` is the part that fills place i of batch b."""
        forms, batch_size = tuple(part.form for part in parts), owners.shape[1]
        joiner = self._joiner("the writers add unlike steps", forms, batch_size)
        self.item_bytes = joiner.nbytes // batch_size
        addresses = np.array([[leaf.ctypes.data for leaf in part.leaves] for part in parts])
        places = places_in_cat(owners.ravel(), [len(part.chances) for part in parts])
        chances = np.concatenate([part.chances for part in parts])[places].reshape(owners.shape)
        beta = sum(link.status.beta for link in self.links) / len(self.links)
        batches, taken = [], np.zeros(len(parts), np.int64)
        for own, its_chances, ck in zip(owners, chances, cks):
            batch = joiner.join(addresses, own, taken, (self.id_base, tags), ck)
            if beta and hasattr(batch, "per_weights"):
                batch.per_weights = torch.from_numpy(importance_weights(its_chances, beta)).float()
            batches.append(batch if self._device.type == "cpu" else batch.to(self._device))
        return batches

    def _room_per_writer(self) -> float:
        """Shared out anew with each message, so an idle writer's part passes to the others."""
        if self._limit is None:
            return math.inf
        room = self._limit.room(self.inserted, self.demand)
        if not self.total("num_items"):  # such as before the first sequence is complete
            room = max(room, self._limit.slack)
        return room / max(1, sum(len(link.writers) for link in self.links if link.is_up))
