"""`RELIVE_CHECK_KERNELS=1` catches what would corrupt memory. `make test-checked` sets it."""

import os

import numpy as np
import pytest

from storages.native.compiling import inline, kernel
from storages.native.intrinsics import address
from storages.native.threads import share

pytestmark = pytest.mark.skipif(
    not os.environ.get("RELIVE_CHECK_KERNELS"), reason="make test-checked runs these"
)


@kernel
def item(values, index):
    return values[index]


@kernel
def address_of(values, index, nbytes):
    return address(values, index, nbytes)


@inline
def read_part(start, stop, values, indices, found):
    for i in range(start, stop):
        found[i] = values[indices[i]]


@kernel
def read_shared(threads, values, indices, found):
    share(threads, len(indices), read_part, (values, indices, found))


@pytest.mark.parametrize(
    ("values", "index", "message"),
    [
        (np.zeros(4, np.float32), 0, "was compiled for"),
        (np.zeros(4, ">f8"), 0, "was compiled for"),
        (np.zeros((2, 2)), 0, "was compiled for"),
        (np.zeros(4), 0.0, "was compiled for"),
        (np.zeros(8)[::2], 0, "not contiguous"),
    ],
)
def test_a_later_call_with_other_arguments_is_refused(values, index, message):
    assert item(np.arange(4.0), 3) == 3
    with pytest.raises(TypeError, match=message):
        item(values, index)


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_outside_an_array_raises(index):
    with pytest.raises(IndexError):
        item(np.zeros(4), index)


@pytest.mark.parametrize(("index", "nbytes"), [(3, 9), (4, 1), (-1, 8)])
def test_raw_bytes_outside_an_array_raise(index, nbytes):
    values = np.zeros(4)
    assert address_of(values, 3, 8) == values.ctypes.data + 24
    with pytest.raises(IndexError):
        address_of(values, index, nbytes)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("position", [0, 4, 8])
def test_a_bad_index_in_any_threads_part_raises(threads, position):
    values, indices, found = np.arange(9.0), np.arange(9), np.zeros(9)
    read_shared(threads, values, indices, found)
    assert np.array_equal(found, values)
    indices[position] = 9
    with pytest.raises(IndexError):
        read_shared(threads, values, indices, found)
