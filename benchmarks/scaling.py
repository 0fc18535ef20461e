"""How relive's own times grow with the capacity, the number of envs and the batch size."""

from collections.abc import Callable

from benchmarks.contestants import Calls, relive
from benchmarks.turns import print_head, print_row, race
from benchmarks.workloads import Workload

_SAMPLING = relive.sample, relive.per_sample, relive.per_ere_sample
_ADDING = relive.add, relive.per_add
Case = tuple[Workload, int]


def _table(
    varied: str, cases: dict[int, Case], operations: tuple[Callable[..., Calls], ...]
) -> None:
    print_head(varied, *(f"{value:,}" for value in cases))
    for operation in operations:
        calls = {
            value: operation(workload, *[batch_size] * (operation in _SAMPLING))[""]
            for value, (workload, batch_size) in cases.items()
        }
        print_row(operation.__name__, *(f"{s * 1e6:,.1f}" for s in race(calls).values()))


def main() -> None:
    """Print microseconds a call, around a million vectors, 8 envs and batches of 256."""
    capacities = {10**power: (Workload(10**power, 8), 256) for power in (4, 5, 6, 7)}
    _table("capacity", capacities, _SAMPLING + _ADDING)
    envs = {count: (Workload(envs=count), 256) for count in (1, 8, 64, 512, 4096)}
    _table("envs", envs, _SAMPLING + _ADDING)
    batches = {size: (Workload(envs=8), size) for size in (32, 256, 2048, 8192, 32_768)}
    _table("batch size", batches, _SAMPLING)


if __name__ == "__main__":
    main()
