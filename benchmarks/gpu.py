"""Sampling to a GPU, beside a plain buffer that keeps every column there and uses index_select."""

from typing import Any

import torch
import tyro

from benchmarks.contestants.relive import full
from benchmarks.turns import print_head, print_row, race
from benchmarks.workloads import Workload, by_env, episode
from storages import PERBuffer, ReplayBuffer

ROWS = [(Workload(envs=8), 256), (Workload(envs=8), 32_768), (Workload(50_000, kind="pixels"), 512)]


def _measure(workload: Workload, batch_size: int, device: str) -> dict[str, float]:
    steps = by_env(episode(workload)).map(lambda leaf: torch.as_tensor(leaf, device=device))
    columns = [torch.cat([leaf] * workload.num_episodes) for leaf in steps.columns().values()]

    def plain() -> Any:
        rows = torch.randint(workload.capacity, (batch_size,), device=device)
        return [column.index_select(0, rows) for column in columns]

    def waited_for(call: Any, *arguments: Any) -> Any:
        return lambda: (call(*arguments), torch.get_device_module(device).synchronize())

    buffers = {
        "in RAM": full(ReplayBuffer, workload, device=device),
        "on the device": full(ReplayBuffer, workload, device=device, storage_device=device),
        "PER on the device": full(PERBuffer, workload, device=device, storage_device=device),
    }
    calls = {name: waited_for(buffer.sample, batch_size) for name, buffer in buffers.items()}
    return race(calls | {"index_select": waited_for(plain)})


def main(device: str = "cuda") -> None:
    """Print the microseconds until a batch is on `device`."""
    print_head("workload", "batch", "in RAM", "on the device", "PER on the device", "index_select")
    for workload, batch_size in ROWS:
        times = _measure(workload, batch_size, device).values()
        print_row(workload, batch_size, *(f"{seconds * 1e6:,.1f}" for seconds in times))


if __name__ == "__main__":
    tyro.cli(main)
