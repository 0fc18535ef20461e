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
from benchmarks.workloads import IMAGES, Workload

PEERS = ("cpprb", "tianshou", "flashbax", "stable_baselines3", "torchrl")
_OWN = "relive", "cold"
Suite = Literal["core", "sequences", "pixels", "range", "bulk", "async", "views"]
Row = tuple[Workload, str, tuple[int, ...]]

_ONE, _EIGHT, _PIXELS = Workload(), Workload(envs=8), Workload(20_000, kind="pixels")
_ASYNC, _IMAGES = Workload(envs=64, group=16), Workload(100_000, 8, IMAGES)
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
    "async": _rows(_ASYNC, "async_sample async_add async_per_sample async_per_add", 256),
    "views": [
        *_rows(Workload(kind="goals", horizon=50), "hindsight_sample", 256),
        *_rows(Workload(envs=64, kind="goals", horizon=50), "hindsight_sample", 256),
        *_rows(_EIGHT, "window_sample", 256, 3),
        *_rows(_EIGHT, "chunk_sample", 256, 16),
        *_rows(_EIGHT, "cross_sample write_back_sample", 16, 64),
        *_rows(_IMAGES, "cross_sample write_back_sample", 16, 64),
        *_rows(_EIGHT, "mixture_sample", 256),
    ],
}
_SUITES_PEERS = {"async": ("tianshou",), "views": (*PEERS, "rlox")}
_NOTES = {
    "views": "cpprb relabels as it stores five rows a step, so its time is a plain draw.\n"
    "rlox takes no reward function, and uses the same reward built in.\n"
    "Flashbax's windows ignore the ends of episodes."
}


def _python(library: str, environments: Path) -> str:
    """The library's own environment, or else the peers' shared one, or else this one."""
    names = [] if library in _OWN else [f".venv-{library}", ".venv-peers"]
    found = (environments.absolute() / name / "bin" / "python" for name in names)
    return next((str(path) for path in found if path.exists()), sys.executable)


def _labels(row: Row) -> tuple[str, str]:
    workload, operation, sizes = row
    return str(workload), f"{operation} {' x '.join(map(str, sizes))}".strip()


def _measure(workers: dict[str, Worker], row: Row) -> dict[str, float]:
    """Each contestant's microseconds in its fastest configuration."""
    workload, operation, sizes = row
    timers = {}
    for name, worker in workers.items():
        asked = operation if worker.library in _OWN else _PEERS_OPERATION.get(operation, operation)
        for configuration in worker.prepare(asked, workload, sizes):
            timers[name, configuration] = functools.partial(worker.time, configuration)
    best: dict[str, float] = {}
    for (name, _), seconds in take_turns(timers).items():
        best[name] = min(best.get(name, math.inf), seconds * 1e6)
    return best


def _table(rows: list[Row], peers: tuple[str, ...], environments: Path, earlier: str) -> None:
    libraries = "relive", *peers, "cold"
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(closing(Worker(name, _python(name, environments))))
            for name in libraries
        }
        if earlier:
            worker = Worker("relive", sys.executable, checkout(earlier))
            workers[earlier] = stack.enter_context(closing(worker))
        last = ["cold copy", f"of {earlier}"][: 1 + bool(earlier)]
        print_head("workload", "operation", "relive", *peers, "ratio", *last)
        for row in rows:
            times = _measure(workers, row)
            *cells, copy = (f"{times[n]:,.1f}" if n in times else "" for n in libraries)
            fastest = min((times[peer] for peer in peers if peer in times), default=None)
            ratio = f"**{fastest / times['relive']:.1f}x**" if fastest else ""
            change = f"{times['relive'] / times[earlier]:.2f}" if earlier in times else ""
            print_row(*_labels(row), *cells, ratio, copy, *[change] * bool(earlier))


def main(
    suites: tyro.conf.Positional[tuple[Suite, ...]] = ("core",),
    peers: tuple[str, ...] | None = None,
    only: str = "",
    environments: Path = Path(),
    earlier: str = "",
) -> None:
    """Print microseconds a call. The ratio is the fastest peer's time over ours.

    Args:
        suites: Which tables to measure.
        peers: The libraries to run beside relive, in place of each suite's own choice.
        only: Measure only the rows whose first two cells hold this text.
        environments: The folder that holds .venv-peers, and any .venv-LIBRARY.
        earlier: A commit of relive to run too. The last column is our time over its time.
    """
    for suite in suites:
        rows = [row for row in SUITES[suite] if only in " ".join(_labels(row))]
        chosen = _SUITES_PEERS.get(suite, PEERS) if peers is None else peers
        _table(rows, chosen, environments, earlier)
        if suite in _NOTES:
            print(f"\n{_NOTES[suite]}")


if __name__ == "__main__":
    tyro.cli(main)
