import functools
from collections.abc import Callable

import torch

from benchmarks.contestants import Calls
from benchmarks.contestants.on_ray import batches_per_fetch, chunk_rows, start_ray
from benchmarks.workloads import FRAMES, Workload, bare, endless, errors
from storages import PERBuffer
from storages.distributed import ShardedBuffer


def sharded(workload: Workload, writers: int = 1) -> ShardedBuffer:
    start_ray()
    frames = FRAMES if workload.kind == "pixels" else 1
    options = {"num_proc": workload.envs, "autoreset": "disabled", "frame_stack": frames}
    factory = PERBuffer.create_factory(workload.capacity, gamma=0.99, **options)
    return ShardedBuffer(factory, writers=writers)


def adding(buffer: ShardedBuffer, workload: Workload, index: int = 0) -> Callable[[int], None]:
    """A function that adds some rows, and returns once they are stored."""
    writer = buffer.writer(index)
    rows = endless(
        workload, lambda s: (bare(s.obs), s.action, bare(s.next_obs), s.reward, s.done, s.done)
    )

    def add(count: int) -> None:
        for _ in range(count):
            writer.add(*next(rows))
        writer.flush()

    return add


@functools.lru_cache(1)
def _full(workload: Workload) -> tuple[ShardedBuffer, Callable[[int], None]]:
    buffer = sharded(workload)
    add = adding(buffer, workload)
    add(workload.rows)
    return buffer, add


def insert(workload: Workload) -> Calls:
    count = 16 * chunk_rows(workload)
    return {f"{count * workload.envs}": functools.partial(_full(workload)[1], count)}


def sample(workload: Workload, batch_size: int) -> Calls:
    buffer, count = _full(workload)[0], 16 * batches_per_fetch(workload)
    reported = {"errors": torch.from_numpy(errors(batch_size))}

    def call() -> None:
        for batch in buffer.generate_batches(count, batch_size):
            buffer.after_gradients(batch, reported)
        buffer.sync()  # so that no batch is fetched outside our own turn

    return {f"{count * batch_size}": call}
