import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.contestants import Calls, on_ray
from benchmarks.workloads import Workload, errors

logging.getLogger("torchrl").setLevel(logging.ERROR)
_THREADS = ThreadPoolExecutor(2)  # its calls block, so two threads keep two messages on their way
_MESSAGES = 4


def _extend(buffer: Any, chunks: Any, count: int) -> None:
    for _ in range(count):
        columns = on_ray.flat(next(chunks))
        buffer.extend(TensorDict(columns, [len(columns["rew"])]))


@functools.lru_cache(1)
def _full(workload: Workload) -> Any:
    on_ray.start_ray()
    buffer = data.RayReplayBuffer(
        storage=functools.partial(data.LazyTensorStorage, workload.capacity),
        sampler=functools.partial(data.PrioritizedSampler, workload.capacity, 0.6, 0.4),
        remote_config={"num_cpus": 0},
        ray_init_config={},
        transport="ray",
    )
    _extend(buffer, on_ray.chunks(workload), len(on_ray.chunks_to_fill(workload)))
    return buffer


def _on_threads(calls: list[Any]) -> Any:
    return lambda: [future.result() for future in list(map(_THREADS.submit, calls))]


def insert(workload: Workload) -> Calls:
    buffer = _full(workload)
    calls = [functools.partial(_extend, buffer, on_ray.chunks(workload), _MESSAGES) for _ in "ab"]
    count = _MESSAGES * on_ray.chunk_rows(workload) * workload.envs
    return {f"one thread {count}": calls[0], f"two threads {2 * count}": _on_threads(calls)}


def sample(workload: Workload, batch_size: int) -> Calls:
    buffer = _full(workload)

    def learn(size: int) -> Any:
        reported = torch.from_numpy(errors(size))

        def call() -> None:
            for _ in range(_MESSAGES):
                batches, info = buffer.sample(size, return_info=True)
                batches.split(batch_size)
                buffer.update_priority(info["index"], reported)

        return call

    many = batch_size * on_ray.batches_per_fetch(workload)
    return {
        f"one batch a message {_MESSAGES * batch_size}": learn(batch_size),
        f"many batches {_MESSAGES * many}": learn(many),
        f"many batches, two threads {2 * _MESSAGES * many}": _on_threads([learn(many)] * 2),
    }
