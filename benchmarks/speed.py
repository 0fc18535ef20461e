"""Time relive beside other replay buffers, and print a table of times and ratios."""

import functools
import math
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.turns import print_head, print_row, take_turns
from benchmarks.worker import Worker, checkout
from benchmarks.workloads import Workload

PEERS = ("cpprb", "tianshou", "flashbax", "stable_baselines3", "torchrl")
Suite = Literal["core", "sequences", "pixels", "range", "bulk"]
Row = tuple[Workload, str, tuple[int, ...]]

_ONE, _EIGHT, _PIXELS = Workload(), Workload(envs=8), Workload(20_000, kind="pixels")
# What the peers do in place of an operation that they lack.
_PEERS_OPERATION = {"per_ere_sample": "per_sample", "ring_sample": "sample", "ring_store": "add"}


def _rows(workload: Workload, operations: str, *sizes: int) -> list[Row]:
    """Operations that read batches get the sizes."""
    names = operations.split()
    return [(workload, name, sizes if name.endswith(("sample", "get")) else ()) for name in names]


_ALL = "sample n_step_sample per_sample per_ere_sample add per_add"
_USUAL = "sample per_sample add per_add"
_SEQUENCES = "sequence_sample per_sequence_sample"
SUITES = {
    "core": _rows(_ONE, _ALL, 256) + _rows(_EIGHT, _ALL, 64),
    "sequences": [
        *_rows(_EIGHT, _SEQUENCES, 64, 120),
        *_rows(_ONE, _SEQUENCES, 64, 120),
        *_rows(_EIGHT, _SEQUENCES, 32, 16),
        *_rows(Workload(10_000_000, 8), _SEQUENCES, 64, 120),
        *_rows(Workload(250_000, 32, "dict"), _SEQUENCES, 16, 64),
        *_rows(Workload(20_000, 4, "pixels"), _SEQUENCES, 8, 30),
    ],
    "pixels": [
        *_rows(_PIXELS, _USUAL, 32),
        *_rows(_PIXELS, "sample per_sample", 512),
        *_rows(Workload(40_000, 16, "pixels", torch_inputs=True), _USUAL, 128),
    ],
    "range": [
        *_rows(Workload(10_000, kind="tiny"), _USUAL, 32),
        *_rows(Workload(10_000_000, 16, "tiny"), "sample per_sample per_add", 256),
        *_rows(Workload(envs=4096), _USUAL, 32_768),
        *_rows(Workload(envs=128, torch_inputs=True), _USUAL, 4096),
        *_rows(Workload(300_000, 4, "dict"), _USUAL, 512),
        *_rows(Workload(200_000, 2, "wide"), _USUAL, 1024),
        *_rows(Workload(100_000, 32), "sample per_sample", 128),
        *_rows(Workload(2_000_000, 512, "dict"), _USUAL, 8192),
    ],
    "bulk": [
        *_rows(Workload(300_000, 8), "get extend save load", 256),
        *_rows(Workload(5000, kind="pixels"), "get extend save load", 32),
        *_rows(Workload(200_000), "ring_sample ring_store", 256),
    ],
}


def _python(library: str, environments: Path) -> str:
    """The library's own environment, or else the peers' shared one, or else this one."""
    names = [] if library == "relive" else [f".venv-{library}", ".venv-peers"]
    found = (environments.absolute() / name / "bin" / "python" for name in names)
    return next((str(path) for path in found if path.exists()), sys.executable)


def _measure(workers: dict[str, Worker], row: Row) -> dict[str, float]:
    """Each contestant's microseconds in its fastest configuration."""
    workload, operation, sizes = row
    timers = {}
    for name, worker in workers.items():
        asked = (
            operation if worker.library == "relive" else _PEERS_OPERATION.get(operation, operation)
        )
        if name == "copy":
            asked = "cold_copy" if sizes else "none"
        for configuration in worker.prepare(asked, workload, sizes):
            timers[name, configuration] = functools.partial(worker.time, configuration)
    best: dict[str, float] = {}
    for (name, _), seconds in take_turns(timers).items():
        best[name] = min(best.get(name, math.inf), seconds * 1e6)
    return best


def main(
    suites: tyro.conf.Positional[tuple[Suite, ...]] = ("core",),
    peers: tuple[str, ...] = PEERS,
    only: str = "",
    environments: Path = Path(),
    earlier: str = "",
) -> None:
    """Print microseconds a call. The ratio is the fastest peer's time over ours.

    Args:
        suites: Which tables to measure.
        peers: The libraries to run beside relive.
        only: Measure only the rows whose first two cells hold this text.
        environments: The folder that holds .venv-peers, and any .venv-LIBRARY.
        earlier: A commit of relive to run too. The last column is our time over its time.
    """
    libraries = {name: name for name in ("relive", *peers)} | {"copy": "relive"}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(library, _python(library, environments))))
            for name, library in libraries.items()
        }
        if earlier:
            worker = Worker("relive", sys.executable, checkout(earlier))
            workers[earlier] = stack.enter_context(closing(worker))
        for suite in suites:
            last = ["cold copy", f"of {earlier}"][: 1 + bool(earlier)]
            print_head("workload", "operation", "relive", *peers, "ratio", *last)
            for row in SUITES[suite]:
                labels = str(row[0]), f"{row[1]} {' x '.join(map(str, row[2]))}".strip()
                if only not in " ".join(labels):
                    continue
                times = _measure(workers, row)
                *cells, copy = (f"{times[n]:,.1f}" if n in times else "" for n in libraries)
                fastest = min((times[peer] for peer in peers if peer in times), default=None)
                ratio = f"**{fastest / times['relive']:.1f}x**" if fastest else ""
                change = f"{times['relive'] / times[earlier]:.2f}" if earlier in times else ""
                print_row(*labels, *cells, ratio, copy, *[change] * bool(earlier))


if __name__ == "__main__":
    tyro.cli(main)
