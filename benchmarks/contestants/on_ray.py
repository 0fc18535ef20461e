"""What the contestants on Ray share.

A configuration's name ends with the number of transitions that one of its calls moves.
"""

import atexit
import functools
import runpy
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import ray

from benchmarks.workloads import Steps, Workload, endless


@functools.cache
def start_ray() -> None:
    """relive's private Ray, loaded by its path because a peer's environment lacks Numba."""
    ray.init = functools.partial(ray.init, log_to_driver=False)  # TorchRL's actors print a lot
    path = Path(__file__).parents[2] / "storages" / "distributed" / "cluster.py"
    cleanup = ExitStack()
    cleanup.enter_context(runpy.run_path(str(path))["connect"]())
    atexit.register(cleanup.close)


def remote(kind: type, *arguments: Any) -> Any:
    """An actor, as the shards are: it reserves no CPU."""
    start_ray()
    return ray.remote(num_cpus=0)(kind).remote(*arguments)


def chunk_rows(workload: Workload) -> int:
    """The rows in one of relive's chunks: 256, or what fits in 4 MiB."""
    return 18 if workload.kind == "pixels" else 256


def batches_per_fetch(workload: Workload) -> int:
    """The batches in one of relive's fetches: 32, or what fits in 16 MiB."""
    return 9 if workload.kind == "pixels" else 32


def chunks(workload: Workload) -> Iterator[dict[str, np.ndarray]]:
    """`[rows, envs, ...]` columns, gathered a row at a time as an actor has to."""
    rows, count = endless(workload, Steps.columns), chunk_rows(workload)
    chunk = {name: np.empty((count, *x.shape), x.dtype) for name, x in next(rows).items()}
    while True:
        for index, row in zip(range(count), rows):
            for name, leaf in row.items():
                chunk[name][index] = leaf
        yield chunk


def flat(chunk: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A chunk as `[rows * envs, ...]` columns."""
    return {name: leaf.reshape(-1, *leaf.shape[2:]) for name, leaf in chunk.items()}


def chunks_to_fill(workload: Workload) -> range:
    return range(-(-workload.rows // chunk_rows(workload)))
