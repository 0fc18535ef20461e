"""Copying a step's arrays in one call. From Python, checking each takes longer than the step.

The kernel reads the array objects themselves, through the fields that NumPy's C API fixes.
"""

import numpy as np

from storages.native.compiling import inline, kernel
from storages.native.intrinsics import copy_bytes, load, same_bytes, store

# Offsets in any object, in a tuple, and in NumPy's `PyArrayObject_fields`.
_TYPE, _ITEMS = object.__basicsize__ - 8, tuple.__basicsize__
_DATA, _NDIM, _SHAPE, _, _, _DTYPE, _FLAGS = range(_TYPE + 8, _TYPE + 64, 8)
_C_CONTIGUOUS = 1

KNOWN_OBJECTS = np.array([id(np.ndarray), *(id(np.dtype(code)) for code in "?fd")])


@inline
def _are_alike(source: int, target: int, array_type: int) -> bool:
    if not load(source + _TYPE, np.intp) == load(target + _TYPE, np.intp) == array_type:
        return False
    ndim, shape = load(target + _NDIM, np.int32), load(target + _SHAPE, np.intp)
    if (
        load(source + _NDIM, np.int32) != ndim
        or not load(source + _FLAGS, np.int32) & _C_CONTIGUOUS
    ):
        return False
    return same_bytes(load(source + _SHAPE, np.intp), shape, 8 * ndim)


@kernel
def copy_plain(sources: int, count: int, targets: int, sizes: np.ndarray, known: np.ndarray) -> int:
    """Copy between two tuples, given by `id`, where an array fits its contiguous target as it is.

    Bools and float32 also go into float64. `sizes` are the targets' bytes. Returns a bit for each
    source that is left to the caller, where the sign stands for all from the 63rd on.
    """
    left = -1 << 63 if count > 63 else 0
    for i in range(min(count, 63)):
        item = _ITEMS + 8 * i
        source, target = load(sources + item, np.intp), load(targets + item, np.intp)
        if not _are_alike(source, target, known[0]):
            left |= 1 << i
            continue
        given, wanted = load(source + _DTYPE, np.intp), load(target + _DTYPE, np.intp)
        source, target = load(source + _DATA, np.intp), load(target + _DATA, np.intp)
        if given == wanted:
            copy_bytes(target, source, sizes[i])
        elif wanted == known[3] and given == known[1]:
            for j in range(sizes[i] // 8):
                store(target + 8 * j, np.float64(load(source + j, np.uint8) != 0))
        elif wanted == known[3] and given == known[2]:
            for j in range(sizes[i] // 8):
                store(target + 8 * j, np.float64(load(source + 4 * j, np.float32)))
        else:
            left |= 1 << i
    return left
