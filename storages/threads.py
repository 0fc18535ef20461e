"""Sharing a large copy among torch's own OpenMP threads.

They wake within microseconds, where a Python thread takes as long as the copy. A second OpenMP
pool, such as Numba's, would spin after each copy and take a core from the learner.
"""

import ctypes
import os
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types

from storages.lowlevel import inline, intrinsic, pointer_to

MIN_SHARED_BYTES = 256 << 10  # below this, waking a thread costs more than it saves
_MAX_THREADS = 4  # a few threads use up the memory bandwidth
_PROCESS_ID = os.getpid()  # OpenMP's threads do not survive a fork

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_TORCH = ctypes.CDLL(torch._C.__file__)
OPENMP = tuple(
    pointer_to(getattr(_TORCH, name, None))
    for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
)
OPENMP_TYPE = types.UniTuple(types.intp, len(OPENMP))


def available() -> int:
    """How many threads a copy may use now."""
    usable = all(OPENMP) and os.getpid() == _PROCESS_ID
    return min(torch.get_num_threads(), _MAX_THREADS) if usable else 1


@intrinsic
def run_on_threads(_: Any, openmp: Any, count: Any, entry: Any, job: Any) -> Any:
    """Have `count` threads call the C function at `entry` with the address of the tuple `job`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _INT32, _INT32]).as_pointer()
        parallel = builder.inttoptr(builder.extract_value(values[0], 0), kind)
        shared = builder.ptrtoint(cgutils.alloca_once_value(builder, values[3]), _INT64)
        builder.call(parallel, [values[2], shared, builder.trunc(values[1], _INT32), _INT32(0)])

    return types.void(openmp, types.intp, types.intp, job), generate


@intrinsic
def job_at(_: Any, address: Any, kind: Any) -> Any:
    """The tuple, of the type `kind`, that `run_on_threads` shared."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = context.get_value_type(signature.return_type)
        return builder.load(builder.inttoptr(values[0], stored.as_pointer()))

    return kind.instance_type(types.intp, kind), generate


@intrinsic
def _ask(_: Any, function: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_INT32, []).as_pointer()
        return builder.call(builder.inttoptr(values[0], kind), [])

    return types.int32(types.intp), generate


@inline
def own_share(openmp: tuple[int, ...], count: int) -> tuple[int, int]:
    """The calling thread's part of `range(count)`."""
    thread, num_threads = _ask(openmp[1]), _ask(openmp[2])
    return count * thread // num_threads, count * (thread + 1) // num_threads
