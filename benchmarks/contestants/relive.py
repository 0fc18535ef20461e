from typing import Any

import numpy as np
import torch

import storages
from benchmarks.contestants import Calls, after
from benchmarks.workloads import (
    FRAMES,
    Steps,
    Workload,
    bare,
    endless,
    episode,
    errors,
    saved,
    scattered,
)
from storages import EREBuffer, PERBuffer, ReplayBuffer, Ring, Sequences


def arguments(steps: Steps) -> tuple[Any, ...]:
    never = steps.done & False
    return bare(steps.obs), steps.action, bare(steps.next_obs), steps.reward, steps.done, never


def full(kind: type[ReplayBuffer], workload: Workload, **options: Any) -> Any:
    frames = FRAMES if workload.kind == "pixels" else 1
    options |= {"num_proc": workload.envs, "autoreset": "disabled", "frame_stack": frames}
    buffer = kind(workload.capacity, seed=0, **options)
    for _ in range(workload.num_episodes):
        buffer.extend(*arguments(episode(workload)))
    return buffer


def _sampling(buffer: ReplayBuffer, batch_size: int) -> Calls:
    return {"": lambda: buffer.sample(batch_size)}


def _learning(buffer: ReplayBuffer, batch_size: int) -> Calls:
    reported = torch.from_numpy(errors(batch_size))
    return {"": lambda: buffer.update_priorities(buffer.sample(batch_size).idxs, reported)}


def _adding(buffer: ReplayBuffer, workload: Workload) -> Calls:
    rows = endless(workload, arguments)
    return {"": lambda: buffer.add(*next(rows))}


def _sequences(rows: int) -> Sequences:
    """Sequences of `rows` rows in all: a third of burn-in, and one to bootstrap from."""
    length = rows - rows // 3 - 1
    return Sequences(length, rows // 3, length // 2)


def sample(workload: Workload, batch_size: int) -> Calls:
    return _sampling(full(ReplayBuffer, workload), batch_size)


def n_step_sample(workload: Workload, batch_size: int) -> Calls:
    return _sampling(full(ReplayBuffer, workload, n_step=3), batch_size)


def per_sample(workload: Workload, batch_size: int) -> Calls:
    return _learning(full(PERBuffer, workload), batch_size)


def per_ere_sample(workload: Workload, batch_size: int) -> Calls:
    return _learning(full(EREBuffer, workload, alpha=0.6), batch_size)


def add(workload: Workload) -> Calls:
    return _adding(full(ReplayBuffer, workload), workload)


def per_add(workload: Workload) -> Calls:
    return _adding(full(PERBuffer, workload), workload)


def sequence_sample(workload: Workload, count: int, rows: int) -> Calls:
    return _sampling(full(ReplayBuffer, workload, sequences=_sequences(rows)), count)


def per_sequence_sample(workload: Workload, count: int, rows: int) -> Calls:
    return _learning(full(PERBuffer, workload, sequences=_sequences(rows)), count)


def get(workload: Workload, batch_size: int) -> Calls:
    buffer, places = full(ReplayBuffer, workload), scattered(workload, batch_size)
    oldest = int(buffer.item_ids()[0])
    return {"": lambda: buffer.get(oldest + next(places))}


def extend(workload: Workload) -> Calls:
    buffer, steps = full(ReplayBuffer, workload), arguments(episode(workload))
    return {"": lambda: buffer.extend(*steps)}


def save(workload: Workload) -> Calls:
    buffer = full(ReplayBuffer, workload)
    return {"": lambda: buffer.save(saved("relive"))}


def load(workload: Workload) -> Calls:
    return after(save(workload), {"": lambda: storages.load(saved("relive"))})


def _full_ring(workload: Workload) -> tuple[Ring, Any]:
    ring, rows = Ring(workload.capacity), endless(workload, lambda r: r.map(np.squeeze).columns())
    for _ in range(workload.capacity):
        ring.store(**next(rows))
    return ring, rows


def ring_sample(workload: Workload, batch_size: int) -> Calls:
    ring, _ = _full_ring(workload)
    return {"": lambda: ring.sample(batch_size)}


def ring_store(workload: Workload) -> Calls:
    ring, rows = _full_ring(workload)
    return {"": lambda: ring.store(**next(rows))}


def cold_copy(workload: Workload, count: int, rows: int | None = None) -> Calls:
    """One plain copy of as many bytes as the batch has, from memory that no cache holds."""
    columns = episode(workload).columns(with_next_obs=rows is None).values()
    nbytes = count * (rows or 1) * sum(leaf[0, 0].nbytes for leaf in columns)
    sources = np.ones((max(2, (512 << 20) // nbytes), nbytes), np.uint8)
    target, turn = np.ones(nbytes, np.uint8), iter(range(0, 2**62, 7919))
    return {"": lambda: np.copyto(target, sources[next(turn) % len(sources)])}
