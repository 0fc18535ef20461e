from typing import Any

import numpy as np
from tianshou import data

from benchmarks.contestants import Calls, after
from benchmarks.workloads import (
    Steps,
    Workload,
    bare,
    by_env,
    endless,
    episode,
    errors,
    saved,
    scattered,
    tile,
)

_PER = {"alpha": 0.6, "beta": 0.4}


def _batch(steps: Steps) -> Any:
    flags = {"terminated": steps.done, "truncated": steps.done & False}
    obs = {"obs": bare(steps.obs), "obs_next": bare(steps.next_obs)}
    return data.Batch(act=steps.action, rew=steps.reward, **obs, **flags)


def _fill(buffer: Any, workload: Workload) -> Any:
    def copy(target: Any, source: Any) -> None:
        for name, leaf in source.items():
            (copy if isinstance(leaf, data.Batch) else tile)(target[name], leaf)

    batch = _batch(by_env(episode(workload)))
    buffer.add(batch[: workload.envs] if hasattr(buffer, "buffers") else batch[0])
    copy(buffer._meta, batch)
    buffer._size = buffer.maxsize
    if hasattr(buffer, "weight"):
        buffer.init_weight(np.arange(buffer.maxsize))
    return buffer


def sample(workload: Workload, batch_size: int) -> Calls:
    buffer = _fill(data.ReplayBuffer(workload.capacity), workload)
    return {"": lambda: buffer.sample(batch_size)}


def per_sample(workload: Workload, batch_size: int) -> Calls:
    buffer = _fill(data.PrioritizedReplayBuffer(workload.capacity, **_PER), workload)
    reported = errors(batch_size)
    return {"": lambda: buffer.update_weight(buffer.sample(batch_size)[1], reported)}


def _adding(single: Any, vector: Any, workload: Workload, **options: Any) -> Calls:
    if workload.torch_inputs:  # it takes flags and rewards only as arrays
        return {}
    if workload.envs == 1:
        buffer = single(workload.capacity, **options)
        rows = endless(workload, lambda row: _batch(row)[0])
    else:
        buffer = vector(workload.capacity, workload.envs, **options)
        rows = endless(workload, _batch)
    _fill(buffer, workload)
    return {"": lambda: buffer.add(next(rows))}


def add(workload: Workload) -> Calls:
    return _adding(data.ReplayBuffer, data.VectorReplayBuffer, workload)


def per_add(workload: Workload) -> Calls:
    kinds = data.PrioritizedReplayBuffer, data.PrioritizedVectorReplayBuffer
    return _adding(*kinds, workload, **_PER)


def get(workload: Workload, batch_size: int) -> Calls:
    buffer = _fill(data.ReplayBuffer(workload.capacity), workload)
    places = scattered(workload, batch_size)
    return {"": lambda: buffer[next(places)]}


def save(workload: Workload) -> Calls:
    buffer = _fill(data.ReplayBuffer(workload.capacity), workload)
    return {"": lambda: buffer.save_hdf5(str(saved("tianshou.hdf5")))}


def load(workload: Workload) -> Calls:
    return after(
        save(workload), {"": lambda: data.ReplayBuffer.load_hdf5(str(saved("tianshou.hdf5")))}
    )
