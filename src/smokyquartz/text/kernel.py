"""How Numba kernels are declared, and the arrays that they read."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Offsets = NDArray[np.int64]

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # for hashing: 2**64 over the golden ratio, and odd

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile on first call, keep the machine code on disk, and run without the GIL."""
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def inline(function: Function) -> Function:
    """A step of a kernel's inner loop, where a call would count references to its arrays."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def step(function: Function) -> Function:
    """Like `inline`, for one with a loop, where Numba would still count. It can make no array."""
    options = {"forceinline": True, "_nrt": False, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))


class Texts(NamedTuple):
    """Strings end to end: string `i` is `data[offsets[i]:offsets[i + 1]]`, valid UTF-8."""

    data: Bytes
    offsets: Offsets


def view_texts(strings: pa.Array) -> Texts:
    """Look at an Arrow array of strings, with no null among them, in place."""
    _, offset_buffer, data_buffer = strings.buffers()
    width = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    offsets = np.frombuffer(offset_buffer, width, strings.offset + len(strings) + 1)
    offsets = offsets[strings.offset :].astype(np.int64)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    # Numba would compile each kernel twice, for buffers that can and cannot be written.
    data.flags.writeable = False
    return Texts(data, offsets - offsets[0])
