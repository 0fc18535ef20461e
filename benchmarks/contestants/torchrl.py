import logging
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.contestants import Calls, after
from benchmarks.workloads import Steps, Workload, by_env, endless, episode, errors, saved, scattered

logging.getLogger("torchrl").setLevel(logging.ERROR)
_PER = {"alpha": 0.6, "beta": 0.4}


def _tensors(steps: Steps, with_next_obs: bool = True) -> Any:
    return TensorDict(steps.map(torch.as_tensor).columns(with_next_obs), [len(steps.reward)])


def _full(workload: Workload, sampler: Any = None, with_next_obs: bool = True) -> Any:
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(workload.capacity), sampler=sampler)
    steps = _tensors(by_env(episode(workload)), with_next_obs)
    for _ in range(workload.num_episodes):
        buffer.extend(steps[: workload.capacity])
    return buffer


def _learning(buffer: Any, size: int) -> Calls:
    reported = torch.from_numpy(errors(size))

    def call() -> None:
        _, info = buffer.sample(size, return_info=True)
        buffer.update_priority(info["index"], reported)

    return {"": call}


def sample(workload: Workload, batch_size: int) -> Calls:
    buffer = _full(workload)
    return {"": lambda: buffer.sample(batch_size)}


def per_sample(workload: Workload, batch_size: int) -> Calls:
    return _learning(
        _full(workload, data.PrioritizedSampler(workload.capacity, **_PER)), batch_size
    )


def _slices(rows: int) -> dict[str, Any]:
    return {"slice_len": rows, "end_key": "done", "cache_values": True, "truncated_key": None}


def sequence_sample(workload: Workload, count: int, rows: int) -> Calls:
    buffer = _full(workload, data.SliceSampler(**_slices(rows)), with_next_obs=False)
    return {"": lambda: buffer.sample(count * rows)}


def per_sequence_sample(workload: Workload, count: int, rows: int) -> Calls:
    sampler = data.PrioritizedSliceSampler(workload.capacity, **_PER, **_slices(rows))
    return _learning(_full(workload, sampler, with_next_obs=False), count * rows)


def _adding(buffer: Any, workload: Workload) -> Calls:
    rows = endless(workload, _tensors)
    return {"": lambda: buffer.extend(next(rows))}


def add(workload: Workload) -> Calls:
    return _adding(_full(workload), workload)


def per_add(workload: Workload) -> Calls:
    return _adding(_full(workload, data.PrioritizedSampler(workload.capacity, **_PER)), workload)


def get(workload: Workload, batch_size: int) -> Calls:
    buffer, places = _full(workload), scattered(workload, batch_size)
    return {"": lambda: buffer[torch.from_numpy(next(places))]}


def extend(workload: Workload) -> Calls:
    buffer, steps = _full(workload), _tensors(by_env(episode(workload)))
    return {"": lambda: buffer.extend(steps)}


def save(workload: Workload) -> Calls:
    buffer = _full(workload)
    return {"": lambda: buffer.dumps(saved("torchrl"))}


def load(workload: Workload) -> Calls:
    buffer = _full(workload)
    return after(save(workload), {"": lambda: buffer.loads(saved("torchrl"))})
