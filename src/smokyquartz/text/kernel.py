"""How Numba kernels are declared, and the arrays that they read."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.text.deferred import Deferred, jit, lower

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Offsets = NDArray[np.int64]

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # for hashing: 2**64 over the golden ratio, and odd

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile on first call, keep the machine code on disk, and run without the GIL."""
    return cast(Function, Deferred(partial(jit, nogil=True, cache=True), function))


def inline(function: Function) -> Function:
    """A step of a kernel's inner loop, where a call would count references to its arrays."""
    return cast(Function, Deferred(partial(jit, inline="always"), function))


def step(function: Function) -> Function:
    """Like `inline`, for one with a loop, where Numba would still count. It can make no array."""
    return cast(Function, Deferred(partial(jit, forceinline=True, _nrt=False), function))


def intrinsic(function: Callable[..., object]) -> Any:
    """A step that writes its own LLVM code. It imports what it needs of Numba in its body."""
    return Deferred(lower, function)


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
