"""The learner's end of a sharded buffer."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import ray

from storages import checks
from storages.distributed.cluster import result, spread
from storages.distributed.lane import Recipe
from storages.distributed.limits import RateLimit
from storages.distributed.links import Link
from storages.distributed.messages import MAX_LANES, lanes_of
from storages.distributed.sampler import Sampler
from storages.distributed.shard import Shard
from storages.distributed.writer import Writer
from storages.ere import EREBuffer
from storages.fields import as_ids, as_numpy
from storages.files.archive import FilePath
from storages.replay import batches
from storages.samplers.recent import ERE_BATCHES

_FETCH_BYTES = 16 << 20  # larger messages are no faster
_MAX_QUEUED_UPDATES = 256
_POLL_SECONDS = 0.005


class NothingToDraw(ValueError):
    """Every shard is empty. That can follow `can_sample`, if a shard has restarted since."""


class ShardedBuffer:
    """The buffer of a factory, spread over Ray actors. Every call is safe from several threads.

    Args:
        factory: From a buffer's `create_factory`. Its capacity is that of all shards together.
        device, actor, algorithm, envs: As the factory takes them. `envs` are like each writer's.
        writers: How many writers there are. Each fills an equal part of the capacity.
        shards: How many processes hold the data. Writer i writes to shard `i % shards`.
        chunk_rows: The rows that a writer sends at once, or fewer if they pass 4 MiB.
        prefetch: The batches that are fetched at once, or fewer if they pass 16 MiB. The next
            fetch runs while they are used. At 0 each batch is drawn when it is asked for.
        rate_limit: Holds back whichever side runs ahead.
        checkpoint_dir: Where shards save themselves, and where they start from if it holds a
            checkpoint. Without it, a killed shard comes back empty.
        checkpoint_seconds: The time between a shard's checkpoints.
        patience: The seconds after which the learner goes on without a silent shard.
        timeout: The seconds that the learner waits for any shard or for inserts, before it raises.
        ray_options: Options of the shards' Ray actors, such as `resources` or `num_gpus`.
    """

    def __init__(
        self,
        factory: Any,
        device: Any = "cpu",
        actor: Any = None,
        algorithm: Any = None,
        envs: Any = None,
        *,
        writers: int,
        shards: int = 1,
        chunk_rows: int = 256,
        prefetch: int = 32,
        rate_limit: RateLimit | None = None,
        checkpoint_dir: FilePath | None = None,
        checkpoint_seconds: float = 300.0,
        patience: float = 30.0,
        timeout: float = 600.0,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        writers = checks.integer("writers", writers, high=MAX_LANES)
        shards = checks.integer("shards", shards)
        if shards > writers:
            raise ValueError(f"{shards} shards need at least as many writers, got {writers}")
        if not isinstance(rate_limit, RateLimit | None):
            raise ValueError(f"rate_limit must be a RateLimit, got {rate_limit!r}")
        if algorithm is None and "gamma" not in getattr(factory, "options", ["gamma"]):
            raise ValueError("give gamma to create_factory, or an algorithm that has it")
        self._chunk_rows = checks.integer("chunk_rows", chunk_rows)
        self._prefetch = checks.integer("prefetch", prefetch, low=0)
        self._limit, self._timeout = rate_limit, checks.positive("timeout", timeout)
        patience = checks.positive("patience", patience)
        if checkpoint_seconds != math.inf:
            checks.number("checkpoint_seconds", checkpoint_seconds, low=0)
        self._recipe = Recipe.of(factory, actor, algorithm, envs, writers)
        self._model: Any = self._recipe.model()
        self.device = checks.device("device", factory.options.get("device", device))
        self._folder = (
            None if checkpoint_dir is None else Path(checkpoint_dir).expanduser().resolve()
        )
        if not ray.is_initialized():  # or Ray would start a cluster that listens on the network
            raise ValueError("connect to Ray first, with storages.distributed.connect or ray.init")

        shard_class: Any = ray.remote(max_restarts=-1)(Shard)
        room = rate_limit.room(0, 0) / writers if rate_limit else math.inf
        self._links = []
        for index, place in enumerate(spread(shards)):
            remote = shard_class.options(**place | dict(ray_options or {}))
            lanes = range(index, writers, shards)
            arguments = self._recipe, lanes, self._folder, checkpoint_seconds, room * len(lanes)
            self._links.append(Link(index, remote.remote(*arguments), len(lanes)))
        seed = self._recipe.options.get("seed")
        self._sampler = Sampler(self._links, rate_limit, patience, self.device, seed)
        self._sampler.has_priorities = self._has_priorities

        self._lock, self._thread = threading.RLock(), ThreadPoolExecutor(1, "relive-prefetch")
        self._ready: deque[Any] = deque()
        self._coming: Future[list[Any]] | None = None
        self._next_request: tuple[int, int, int] | None = None  # that `_ready[0]` would answer
        self._num_sampled = self._num_queued = self._walk = 0
        self._is_closed = False
        try:
            self._thread.submit(self._sampler.exchange, patience=self._timeout).result()
            if not all(link.is_up for link in self._links):
                raise TimeoutError(f"a shard failed, or did not start within {timeout:g} s")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "ShardedBuffer":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __len__(self) -> int:
        """The transitions in the shards that are up, as of their last answers."""
        return self._sampler.total("num_steps")

    @property
    def num_items(self) -> int:
        """How many items can be drawn, as of the shards' last answers."""
        return self._sampler.total("num_items")

    @property
    def can_sample(self) -> bool:
        """Whether anything can be drawn. While nothing can, it asks the shards."""
        if not self.num_items:
            self._exchange()
        return self.num_items > 0

    @property
    def shards(self) -> list[Any]:
        """The shards' Ray actors."""
        return [link.shard for link in self._links]

    def writer(self, index: int) -> Writer:
        """A writer for actor `index`. Once it writes, an earlier one of that index is refused."""
        index = checks.integer("index", index, 0, self._recipe.num_lanes - 1)
        return Writer(self.shards[index % len(self._links)], index, self._recipe, self._chunk_rows)

    def sample(self, batch_size: int) -> Any:
        """Draw one batch. With a rate limit it waits for inserts, and so also for a first item."""
        return self._sample(checks.integer("batch_size", batch_size), 0, 1)

    def generate_batches(
        self, num_mini_batch: int, mini_batch_size: int, num_epochs: int = 1
    ) -> Iterator[Any]:
        """Yield `num_mini_batch * num_epochs` batches."""
        return batches(self._sample, num_mini_batch, mini_batch_size, num_epochs)

    def update_priorities(self, idxs: Any, errors: Any) -> None:
        """Queue errors for the next message. Ids from before a shard's restart are dropped."""
        ids, errors = as_ids("idxs", idxs), as_numpy("errors", errors)
        sequences = self._model.sequences
        shape = sequences.length if sequences else 1, ids.size
        if errors.shape in ((ids.size,), (ids.size, 1)):
            errors = np.broadcast_to(errors.reshape(-1), shape)
        elif not sequences or errors.shape != shape:
            raise ValueError(f"errors has shape {errors.shape}, but there are {ids.size} ids")
        lanes = lanes_of(ids)
        if (
            ids.ndim != 1
            or ids.min(initial=0) < 0
            or lanes.max(initial=0) >= self._recipe.num_lanes
        ):
            raise ValueError("idxs must be one axis of ids from this buffer's batches")
        if not np.isfinite(errors).all():
            raise ValueError("errors must be finite, but some are NaN or infinite")
        if not self._has_priorities:
            return
        owners = lanes % len(self._links)
        for link in self._links:
            link.report(np.where(owners == link.index, ids, -1), errors)
        self._num_queued += 1
        if self._num_queued > _MAX_QUEUED_UPDATES:
            self._exchange()

    def after_gradients(self, batch: Any, info: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Pass `info["errors"]` to `update_priorities`, and return `info` plus the schedules."""
        info, names = dict(info or {}), ["beta"] * self._has_priorities
        if info.get("errors") is not None:
            self.update_priorities(batch.idxs, info["errors"])
        elif self._has_priorities:
            raise ValueError("after_gradients needs info['errors'], or priorities never change")
        if isinstance(self._model, EREBuffer):
            info["ck"] = batch.ck
            names += ["eta"] + ["reward_gradient"] * (
                self._model.settings["eta_schedule"] == "adaptive"
            )
        return info | {name: self._sampler.schedule(name) for name in names}

    def update_storage_parameter(self, name: str, value: Any) -> None:
        """Set `alpha`, `beta`, `eta` or `cmin` in every shard, and again in one that restarts."""
        value, sampler = self._recipe.lane_value(name, value), self._sampler
        with self._lock:
            self._model.update_storage_parameter(name, value)
            times_set = sampler.parameters.get(name, (0,))[0] + 1
            sampler.parameters = sampler.parameters | {name: (times_set, value)}
            sampler.has_priorities = self._has_priorities
            self.sync()

    def sync(self) -> None:
        """Drop prefetched batches, deliver queued priorities, and bring the counts up to date."""
        with self._lock:
            self._drop_prefetched()
            self._exchange()

    def checkpoint(self) -> None:
        """Save every shard in `checkpoint_dir` now. It waits for one that is restarting."""
        if self._folder is None:
            raise ValueError("checkpoint needs a buffer with a checkpoint_dir")
        self._exchange()
        saving = [shard.checkpoint.options(max_task_retries=-1).remote() for shard in self.shards]
        result(saving, self._timeout)

    def close(self) -> None:
        """End the shards. It writes no checkpoint."""
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)
        for shard in self.shards if ray.is_initialized() else ():
            ray.kill(shard)

    @property
    def _has_priorities(self) -> bool:
        return getattr(self._model, "alpha", 0) > 0

    def _submit(self, call: Any, *arguments: Any) -> Future[Any]:
        if self._is_closed:
            raise ValueError("the buffer is closed")
        self._num_queued = 0
        return self._thread.submit(call, *arguments)

    def _exchange(self) -> None:
        self._submit(self._sampler.exchange).result()

    def _sample(self, batch_size: int, k: int, num_batches: int) -> Any:
        with self._lock:
            walks = num_batches == 1
            if not isinstance(self._model, EREBuffer):
                k, num_batches = 0, 1  # every window is the whole buffer
            elif walks:
                k, num_batches = self._walk, ERE_BATCHES
            if (batch_size, k, num_batches) != self._next_request:
                self._drop_prefetched()
            deadline = time.monotonic() + self._timeout
            self._await_inserts(batch_size, deadline)
            while not self._ready:
                self._refill(batch_size, k, num_batches, deadline)
            self._next_request = batch_size, (k + 1) % num_batches, num_batches
            self._walk = (self._walk + walks) % ERE_BATCHES
            self._num_sampled += batch_size
            return self._ready.popleft()

    def _await_inserts(self, batch_size: int, deadline: float) -> None:
        sampler = self._sampler
        sampler.demand = self._num_sampled + batch_size
        while self._limit and sampler.inserted < self._limit.inserts_needed(sampler.demand):
            self._exchange()
            if sampler.inserted < self._limit.inserts_needed(sampler.demand):
                self._pause(deadline, "the writers added too little for the rate limit")

    def _refill(self, batch_size: int, k: int, num_batches: int, deadline: float) -> None:
        coming, self._coming = self._coming, None
        self._ready += (coming or self._fetch(batch_size, k, num_batches)).result()
        if self._ready and self._prefetch:
            self._coming = self._fetch(batch_size, k + len(self._ready), num_batches)
        elif not self._ready and not coming:
            if all(link.is_up for link in self._links) and not (self._limit or self.can_sample):
                raise NothingToDraw("the buffer holds nothing to draw; check can_sample first")
            self._pause(deadline, "no shard had anything to draw")

    def _fetch(self, batch_size: int, k: int, num_batches: int) -> Future[list[Any]]:
        fitting = _FETCH_BYTES // (self._sampler.item_bytes * batch_size or _FETCH_BYTES)
        count = max(1, min(self._prefetch, fitting))
        windows = [((k + ahead) % num_batches, num_batches) for ahead in range(count)]
        return self._submit(self._sampler.fetch, batch_size, windows)

    def _drop_prefetched(self) -> None:
        coming, self._coming = self._coming, None
        self._ready.clear()
        if coming:
            coming.result()  # it may hold the error of an update

    def _pause(self, deadline: float, reason: str) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{reason} within {self._timeout:g} s")
        time.sleep(_POLL_SECONDS)
