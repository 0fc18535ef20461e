"""The learner's end of a sharded buffer."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import numpy as np
import ray

from storages import checks
from storages.batch import Batch
from storages.distributed.cluster import reservation, result
from storages.distributed.fetcher import Fetcher, Maker
from storages.distributed.limits import RateLimit
from storages.distributed.links import Link
from storages.distributed.recipe import SHARED_OUT, Recipe
from storages.distributed.shard import Shard
from storages.distributed.writer import Writer
from storages.files.archive import FilePath
from storages.samplers.sampler import NONE_ACCEPTED, NothingToDraw
from storages.sharing import Lock, signals_postponed
from storages.source import Source, as_errors, as_item_ids

_FETCH_BYTES = 16 << 20  # larger messages are no faster
_MAX_QUEUED_UPDATES = 256
_POLL_SECONDS = 0.005

type _Wait[Result] = Callable[[], Result]  # to be called once


class _Wish(NamedTuple):
    """What a learner asks for."""

    batch_size: int
    view: Any
    k: int
    num_batches: int

    def later(self, count: int) -> _Wish:
        return _Wish(*self[:2], (self.k + count) % self.num_batches, self.num_batches)


class ShardedBuffer[Default = Batch](Source[Default]):
    """The buffer of a factory, spread over Ray actors. Every call is safe from several threads.

    Args:
        factory: From a buffer's `create_factory`. Its capacity is that of all shards together.
        device, actor, algorithm, envs: As the factory takes them. `envs` are like each writer's.
        writers: How many writers there are. Each adds an equal part to its shard's capacity.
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
        ray_options: Options of the shards' Ray actors, such as `num_cpus` or `memory`.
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
        writers = checks.integer("writers", writers)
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
        self.sequences: Any = self._model.sequences
        self.device = checks.device("device", factory.options.get("device", device))
        folder = None if checkpoint_dir is None else Path(checkpoint_dir).expanduser().resolve()
        if not ray.is_initialized():  # or Ray would start a cluster that listens on the network
            raise ValueError("connect to Ray first, with storages.distributed.connect or ray.init")

        shard_class: Any = ray.remote(max_restarts=-1)(Shard)
        room = rate_limit.room(0, 0) / writers if rate_limit else math.inf
        self._links = []
        remote = shard_class.options(**reservation() | dict(ray_options or {}))
        for own in (range(index, writers, shards) for index in range(shards)):
            arguments = self._recipe, own, folder, checkpoint_seconds, room * len(own)
            self._links.append(Link(remote.remote(*arguments), own))
        seed = self._recipe.options.get("seed")
        self._fetcher = Fetcher(self._links, rate_limit, patience, seed)

        self._lock, self._thread = Lock(), ThreadPoolExecutor(1, "relive-prefetch")
        self._ready: deque[Maker] = deque()
        self._coming: _Wait[list[Maker]] | None = None
        self._next_wish: _Wish | None = None  # that `_ready[0]` would answer
        self._num_sampled, self._is_closed, self._folder = 0, False, folder
        try:
            self._submit(self._fetcher.exchange, (), self._timeout)()
            if not all(link.is_up for link in self._links):
                raise TimeoutError(f"a shard failed, or found no free CPU, within {timeout:g} s")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __len__(self) -> int:
        """The transitions in the shards that are up, as of their last answers."""
        return self._fetcher.total("num_steps")

    @property
    def num_items(self) -> int:
        """How many items can be drawn, as of the shards' last answers."""
        return self._fetcher.total("num_items")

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
        index = checks.integer("index", index, 0, self._recipe.num_writers - 1)
        shard = self.shards[index % len(self._links)]
        return Writer(shard, index, self._recipe.options, self._chunk_rows)

    def update_priorities(self, idxs: Any, errors: Any) -> None:
        """Queue errors for the next message. Ids from before a shard's restart are dropped."""
        ids, sequences = as_item_ids(idxs), self.sequences
        errors = self._check_report(ids, errors)
        if not (getattr(self._model, "alpha", 0) or self._recipe.options.get("sampler")):
            return
        by_step = np.empty((sequences.length if sequences else 1, len(ids)))
        by_step[:] = errors
        self._fetcher.reports.append((ids.copy(), by_step))
        if len(self._fetcher.reports) > _MAX_QUEUED_UPDATES:
            self._exchange()

    def update_storage_parameter(self, name: str, value: Any) -> None:
        """Set `alpha`, `beta`, `eta` or `cmin` in every shard, and again in one that restarts."""
        value = self._recipe.part_of(name, value) if name in SHARED_OUT else value
        with self._lock:
            self._model.update_storage_parameter(name, value)
            times_set = self._fetcher.parameters.get(name, (0,))[0] + 1
            self._fetcher.parameters = self._fetcher.parameters | {name: (times_set, value)}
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

    def _check_report(self, ids: np.ndarray, errors: Any) -> np.ndarray:
        errors = as_errors(errors, len(ids), self.sequences and self.sequences.length)
        if ids.min(initial=0) < 0:
            raise ValueError("idxs must be ids from this buffer's batches")
        if not np.isfinite(errors).all():
            raise ValueError("errors must be finite, but some are NaN or infinite")
        return errors

    def _schedules(self) -> dict[str, float]:
        return {name: self._fetcher.schedules.get(name, 0.0) for name in self._model._schedules()}

    def _submit[Result](self, call: Callable[..., Result], *arguments: Any) -> _Wait[Result]:
        """Ctrl-C could leave a lock of the pool or of a future taken, but none of this queue."""
        if self._is_closed:
            raise ValueError("the buffer is closed")
        done: SimpleQueue[Future[Result]] = SimpleQueue()
        with signals_postponed():
            self._thread.submit(call, *arguments).add_done_callback(done.put)
        return lambda: done.get().result()

    def _exchange(self) -> None:
        self._submit(self._fetcher.exchange)()

    def _sample(self, batch_size: int, view: Any, k: int, num_batches: int, out: Any = None) -> Any:
        """With a rate limit it waits for inserts, and so also for a first item."""
        view = None if view is None else self._model._chosen(view)
        with self._lock:
            recent = self._model._recent  # without it, every window is the whole buffer
            wish = _Wish(batch_size, view, *(recent.place(k, num_batches) if recent else (0, 1)))
            if wish != self._next_wish:
                self._drop_prefetched()
            if self._next_wish and view != self._next_wish.view:
                self._fetcher.item_bytes = 0
            self._next_wish, deadline = wish, time.monotonic() + self._timeout
            self._await_inserts(batch_size, deadline)
            while not self._ready:
                self._refill(wish, deadline)
            self._next_wish = wish.later(1)
            self._num_sampled += batch_size
            batch = self._ready.popleft()()
        return batch if self.device.type == "cpu" else batch.to(self.device)

    def _await_inserts(self, batch_size: int, deadline: float) -> None:
        fetcher = self._fetcher
        fetcher.demand = self._num_sampled + batch_size
        while self._limit and fetcher.inserted < self._limit.inserts_needed(fetcher.demand):
            self._exchange()
            if fetcher.inserted < self._limit.inserts_needed(fetcher.demand):
                self._pause(deadline, "the writers added too little for the rate limit")

    def _refill(self, wish: _Wish, deadline: float) -> None:
        coming, self._coming = self._coming, None
        self._ready += (coming or self._fetch(wish))()
        if self._ready and self._prefetch:
            self._coming = self._fetch(wish.later(len(self._ready)))
        elif not self._ready and not coming:
            if self._fetcher.found_nothing and not self._limit:
                empty = "the buffer holds nothing to draw; check can_sample first"
                raise NothingToDraw(NONE_ACCEPTED if self.num_items else empty)
            self._pause(deadline, "no shard had anything to draw")

    def _fetch(self, wish: _Wish) -> _Wait[list[Maker]]:
        fitting = _FETCH_BYTES // (self._fetcher.item_bytes * wish.batch_size or _FETCH_BYTES)
        ahead = range(wish.k, wish.k + max(1, min(self._prefetch, fitting)))
        rounds = tuple((k % wish.num_batches, wish.num_batches) for k in ahead)
        return self._submit(self._fetcher.fetch, wish.batch_size, rounds, wish.view)

    def _drop_prefetched(self) -> None:
        coming, self._coming = self._coming, None
        self._ready.clear()
        if coming:
            coming()  # it may hold the error of an update

    def _pause(self, deadline: float, reason: str) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{reason} within {self._timeout:g} s")
        time.sleep(_POLL_SECONDS)
