import logging
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data

from benchmarks.contestants import Calls, after
from benchmarks.workloads import (
    IMAGES,
    LATENT,
    RELABELLED_SHARE,
    Steps,
    Workload,
    by_env,
    endless,
    episode,
    errors,
    goal_reward,
    latents,
    saved,
    scattered,
)

logging.getLogger("torchrl").setLevel(logging.ERROR)
_PER = {"alpha": 0.6, "beta": 0.4}


def _tensors(steps: Steps, with_next_obs: bool = True) -> Any:
    return TensorDict(steps.map(torch.as_tensor).columns(with_next_obs), [len(steps.reward)])


def _full(workload: Workload, sampler: Any = None, with_next_obs: bool = True) -> Any:
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(workload.capacity), sampler=sampler)
    return _fill(buffer, workload, _tensors(by_env(episode(workload)), with_next_obs))


def _fill(buffer: Any, workload: Workload, steps: Any) -> Any:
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


def hindsight_sample(workload: Workload, batch_size: int) -> Calls:
    achieved = "next", "achieved_goal"

    def reward(batch: Any) -> torch.Tensor:
        return torch.from_numpy(goal_reward(batch[achieved].numpy(), batch["desired_goal"].numpy()))

    storage = data.LazyTensorStorage(workload.capacity)
    buffer = data.HERReplayBuffer(
        reward, her_ratio=RELABELLED_SHARE, achieved_goal_key=achieved, storage=storage
    )
    steps = by_env(episode(workload)).map(torch.as_tensor)
    following = steps.next_obs | {"reward": steps.reward, "done": steps.done}
    nested = TensorDict(steps.obs | {"action": steps.action, "next": following}, len(steps.done))
    buffer.extend(nested[torch.arange(workload.capacity) % len(nested)])
    return {"": partial(buffer.sample, batch_size)}


def _slicing(storage: Any, count: int, rows: int, **options: Any) -> Calls:
    def call(compiled: Any) -> Any:
        sampler = data.SliceSampler(**_slices(rows) | options, compile=compiled)
        return partial(data.ReplayBuffer(storage=storage, sampler=sampler).sample, count * rows)

    # With dynamic shapes it fails to compile for a second batch size.
    return {"slices": call(False), "compiled slices": call({"dynamic": False})}


def _expanding(storage: Any, count: int, unit: Any) -> Calls:
    buffer = data.ReplayBuffer(storage=storage, sample_unit=unit)
    return {"sample unit": partial(buffer.sample, count)}


def window_sample(workload: Workload, count: int, length: int) -> Calls:
    return _slicing(_full(workload, with_next_obs=False).storage, count, length + 1)


def chunk_sample(workload: Workload, count: int, length: int) -> Calls:
    """It reads every observation of a chunk, as it cannot leave any out."""
    storage, rows = _full(workload, with_next_obs=False).storage, length + 1
    padded = data.Sequence(rows, "pad", "done")
    return _slicing(storage, count, rows) | _expanding(storage, count, padded)


def _crossing(workload: Workload, count: int, rows: int, **extras: Any) -> tuple[Any, Calls]:
    """A storage, and the ways to draw rows that run on across episodes from it."""
    steps = _tensors(by_env(episode(workload)), with_next_obs=False)
    if workload.kind == IMAGES:  # indexing goes element by element, and viewing back is free
        steps["obs"] = steps["obs"].flatten(1).view(torch.int64)
    for name, value in extras.items():
        steps[name] = value.expand(len(steps), -1)
    storage = data.LazyTensorStorage(workload.capacity)
    _fill(data.ReplayBuffer(storage=storage), workload, steps)
    one_end = torch.arange(workload.capacity) == workload.capacity - 1
    calls = _slicing(storage, count, rows, end_key=None, ends=one_end)
    return storage, calls | _expanding(storage, count, data.Sequence(rows, "include_reset", None))


def cross_sample(workload: Workload, count: int, length: int) -> Calls:
    return _crossing(workload, count, length + 1)[1]


def write_back_sample(workload: Workload, count: int, length: int) -> Calls:
    """It writes straight into the stored tensor, without the checks of `update_if_present`."""
    storage, draws = _crossing(workload, count, length + 1, latent=torch.zeros(LATENT))
    stored, values = storage[:]["latent"], torch.from_numpy(latents(count * (length + 1)))

    def call(draw: Any) -> None:
        stored[draw(return_info=True)[1]["index"]] = values

    return {name: partial(call, draw) for name, draw in draws.items()}


def mixture_sample(workload: Workload, batch_size: int) -> Calls:
    ensemble = data.ReplayBufferEnsemble(_full(workload), _full(workload), sample_from_all=True)
    return {"": partial(ensemble.sample, batch_size)}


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
