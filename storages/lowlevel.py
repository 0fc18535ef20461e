"""Compiling, prefetching and raw copies, under plain names for the kernels above."""

import ctypes
import functools
import math
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numpy.typing import DTypeLike

Function = TypeVar("Function", bound=Callable[..., Any])
RandomSource = tuple[int, int]

CACHE_LINE = 64
intrinsic: Any = extending.intrinsic  # callers do not pass the first parameter

# Kernels never allocate, so they run without Numba's reference counting.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)
_dispatchers: list[Any] = []  # they own the compiled code


@functools.cache
def _kernel_checksum() -> int:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    marks = b"@kernel", b"@inline", b"@intrinsic"
    return zlib.crc32(b"".join(text for text in sources if any(mark in text for mark in marks)))


def _versioned(function: Any) -> Any:
    # Numba's cache watches only a function's own file, and would miss an edit to what it calls.
    function.__qualname__ += f"_{_kernel_checksum():08x}"
    return function


def _compile(function: Any, nogil: bool) -> Any:
    dispatcher = numba.njit(cache=True, nogil=nogil, **_OPTIONS)(_versioned(function))
    _dispatchers.append(dispatcher)

    def first_call(*arguments: Any) -> Any:
        compiled = dispatcher.compile(tuple(map(numba.typeof, arguments)))
        function.__globals__[function.__name__] = compiled
        return compiled(*arguments)

    return first_call


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk.

    The compiled code then takes the function's name in its module, because Numba's dispatch by
    type would cost more than most kernels do. So call it through its module, and always with
    contiguous arrays of the same dtypes. It keeps the GIL: winning that back from a busy thread
    takes longer than index work does.
    """
    return _compile(function, nogil=False)


def kernel_without_gil(function: Function) -> Function:
    """Like `kernel`, for a long copy that other threads should not wait for."""
    return _compile(function, nogil=True)


def inline(function: Function) -> Function:
    """Compile a function that only kernels call."""
    compiled: Any = numba.njit(**_OPTIONS, **_INLINED)(function)
    return compiled


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Return zeros that start on a cache line. Pages take memory only once they are written."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """In an intrinsic, emit a call of a C function."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _BYTE_POINTER)


@inline
def address(array: np.ndarray, index: int) -> int:
    """The address of `array[index]`."""
    return int(np.intp(array.ctypes.data) + index * array.strides[0])


@intrinsic
def prefetch(_: Any, at: Any) -> Any:
    """Start loading the cache line at an address, without waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for_reading, keep_cached, as_data = _INT32(0), _INT32(3), _INT32(1)
        line = _pointer(builder, values[0])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, keep_cached, as_data)

    return types.void(types.intp), generate


@inline
def prefetch_bytes(at: int, nbytes: int) -> None:
    """Start loading a run of bytes. The processor follows a long one by itself."""
    last = min(nbytes, 8 * CACHE_LINE) - 1
    for offset in range(0, last, CACHE_LINE):
        prefetch(at + offset)
    prefetch(at + last)


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, origin = _pointer(builder, values[0]), _pointer(builder, values[1])
        cgutils.raw_memcpy(builder, to, origin, values[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@inline
def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Copy between two addresses, in pieces of a fixed size that need no call."""
    if nbytes >= 32:
        for offset in range(0, nbytes - 32, 32):
            _memcpy(target + offset, source + offset, 32)
        _memcpy(target + nbytes - 32, source + nbytes - 32, 32)
    elif nbytes >= 16:
        _memcpy(target, source, 16)
        _memcpy(target + nbytes - 16, source + nbytes - 16, 16)
    else:
        _memcpy(target, source, nbytes)


@intrinsic
def zero_bytes(_: Any, target: Any, nbytes: Any) -> Any:
    """`memset` to zero at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.memset(builder, _pointer(builder, values[0]), values[1], 0)

    return types.void(types.intp, types.intp), generate


@intrinsic
def same_bytes(_: Any, left: Any, right: Any, nbytes: Any) -> Any:
    """Whether the bytes at two addresses are equal."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second = _pointer(builder, values[0]), _pointer(builder, values[1])
        order = call(builder, "memcmp", _INT32, first, second, values[2])
        return builder.icmp_signed("==", order, _INT32(0))

    return types.boolean(types.intp, types.intp, types.intp), generate


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    """The number of set bits in a 64-bit word."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(values[0])

    return types.int64(types.int64), generate


@intrinsic
def search_eight(_: Any, at: Any, mass: Any) -> Any:
    """Of 8 floats at an address, the last that has at most `mass` before it, and how much that is.

    It uses vector instructions, since branches on random masses could not be predicted.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = ir.VectorType(ir.DoubleType(), 8)
        zeros = ir.Constant(floats, [0.0] * 8)

        def pick(vector: Any, lanes: Iterable[int]) -> Any:  # lane 8 is a zero
            return builder.shuffle_vector(vector, zeros, ir.VectorType(_INT32, 8)(list(lanes)))

        eight = builder.load(builder.inttoptr(values[0], floats.as_pointer()))
        before = pick(eight, [8, *range(7)])
        for shift in 1, 2, 4:
            before = builder.fadd(before, pick(before, [8] * shift + [*range(8 - shift)]))
        masses = pick(builder.insert_element(zeros, values[1], _INT32(0)), [0] * 8)
        reached = builder.bitcast(builder.fcmp_ordered("<=", before, masses), ir.IntType(8))
        bits = builder.zext(reached, ir.IntType(64))
        last = builder.sub(bits.type(63), builder.ctlz(bits, cgutils.false_bit))
        found = last, builder.extract_element(before, last)
        return context.make_tuple(builder, signature.return_type, found)

    return types.Tuple((types.int64, types.float64))(types.intp, types.float64), generate


def pointer_to(function: Any) -> int:
    """The address of a ctypes function, or 0 for None."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def random_source(generator: np.random.Generator) -> RandomSource:
    """What `next_random` needs to draw from a generator, which must stay alive."""
    interface = generator.bit_generator.ctypes
    return pointer_to(interface.next_double), interface.state_address


@intrinsic
def next_random(_: Any, source: Any) -> Any:
    """The generator's next number in [0, 1)."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function, state = cgutils.unpack_tuple(builder, values[0])
        next_double = ir.FunctionType(ir.DoubleType(), [_BYTE_POINTER]).as_pointer()
        return builder.call(builder.inttoptr(function, next_double), [_pointer(builder, state)])

    return types.float64(source), generate
