"""Decorators for lazily compiled Numba kernels, and the UTF-8 string buffer that they read.

Numba is imported only when a kernel is first called, because importing it takes longer than all the
work of a build that has nothing to do.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cache, cached_property, partial, update_wrapper
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.core import progress
from smokyquartz.core.errors import QuartzError

UInt8Array = NDArray[np.uint8]
UInt32Array = NDArray[np.uint32]
Offsets = NDArray[np.int64]

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, and odd

Function = TypeVar("Function", bound=Callable[..., object])


_log_once = cache(progress.log)


class StringBuffer(NamedTuple):
    """A batch of valid UTF-8 strings: string `i` is `data[offsets[i]:offsets[i + 1]]`."""

    data: UInt8Array
    offsets: Offsets


def view_strings(strings: pa.Array) -> StringBuffer:
    """View an Arrow string array that has no nulls, without copying its bytes."""
    _, offset_buffer, data_buffer = strings.buffers()
    width = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    offsets = np.frombuffer(offset_buffer, width, strings.offset + len(strings) + 1)
    offsets = offsets[strings.offset :].astype(np.int64)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    # Numba would compile each kernel twice, for buffers that can and cannot be written.
    data.flags.writeable = False
    return StringBuffer(data, offsets - offsets[0])


def kernel(function: Function) -> Function:
    """Declare a kernel: compiled on first call, cached on disk, and run without the GIL."""
    return cast(Function, _LazyKernel(partial(_jit, nogil=True, cache=True), function))


def inline(function: Function) -> Function:
    """Declare a helper that is inlined into kernels, since a call would refcount its arrays."""
    return cast(Function, _LazyKernel(partial(_jit, inline="always"), function))


def inline_loop(function: Function) -> Function:
    """Declare an inlined helper that has a loop. It cannot allocate, or be called from Python.

    With `inline`, Numba would still refcount the arrays of such a helper.
    """
    declare = partial(_jit, forceinline=True, _nrt=False, no_cpython_wrapper=True)
    return cast(Function, _LazyKernel(declare, function))


def intrinsic(function: Callable[..., object]) -> Any:
    """Declare a helper that emits its own LLVM IR. It must import Numba inside its body."""
    return _LazyKernel(_declare_intrinsic, function)


def kernel_source_files() -> list[Path]:
    """List this file and all in the package that import it, as any that declares a kernel must."""
    root = Path(str(files(__name__.partition(".")[0])))
    package, _, module = map(re.escape, __name__.rpartition("."))
    imports = re.compile(rf"{package}(\.| import (\([^)]*|.*)\b){module}\b".encode())
    others = (path for path in sorted(root.rglob("*.py")) if imports.search(path.read_bytes()))
    return [Path(__file__), *others]


class _LazyKernel:
    """A proxy that calls `declare(function)` on first use, by Python or by Numba's compiler."""

    def __init__(self, declare: Callable[[Any], Any], function: Callable[..., object]) -> None:
        update_wrapper(self, function)
        self._declare, self._function = declare, function

    @cached_property
    def _declared(self) -> Any:
        return self._declare(self._function)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        try:
            return self._declared(*arguments, **keywords)
        except OSError as error:  # a kernel touches no file but its cache
            raise QuartzError(
                f"Cannot keep compiled code in {self._declared.stats.cache_path} "
                f"({error.strerror}). Set NUMBA_CACHE_DIR to a folder of yours that has space."
            ) from error

    def __getattr__(self, name: str) -> Any:
        """Forward the attributes from which the compiler learns whether to inline a call."""
        if name not in ("targetoptions", "py_func"):
            raise AttributeError(name)
        return getattr(self._declared, name)

    @property
    def _numba_type_(self) -> Any:
        from numba.core.registry import cpu_target

        declared = self._declared
        cpu_target.typing_context.refresh()  # or it would not know a new intrinsic
        return cpu_target.typing_context.resolve_value_type(declared)


def _jit(function: Callable[..., object], **options: object) -> Any:
    """Apply `numba.njit`, with an on-disk cache that any kernel's source invalidates."""
    import numba

    _announce_compiling()
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True}  # a wrapper is compiled too
    try:
        declared = numba.njit(function, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        _log_once(
            "There is no folder to keep compiled code in, so each command compiles it again. "
            "Set NUMBA_CACHE_DIR to a folder of yours to save that time."
        )
        return numba.njit(function, **options | {"cache": False})
    if cache_file := getattr(getattr(declared, "_cache", None), "_cache_file", None):
        # Numba checks only the kernel's own file, and would miss a change to an inlined helper.
        cache_file._source_stamp = cache_file._source_stamp, _kernel_sources_digest()
    if resolve := getattr(declared, "get_call_template", None):
        # Numba would compile a helper again for each integer constant that a kernel passes it.
        declared.get_call_template = lambda types, keywords: resolve(
            [*map(numba.types.unliteral, types)], keywords
        )
    return declared


@cache
def _kernel_sources_digest() -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, kernel_source_files()))).digest()


@cache
def _announce_compiling() -> None:
    """Log a line when Numba first compiles, or the command would seem to hang for ten seconds."""
    from numba.core import event

    class Announcer(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            _log_once("Compiling for this machine, which takes some seconds the first time.")

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Announcer())


def _declare_intrinsic(function: Callable[..., object]) -> Any:
    from numba.extending import intrinsic

    return intrinsic(function)


# It comes last because its decorator needs the definitions above.
@intrinsic
def prefetch(_: object, array: Any, index: Any) -> Any:
    """Prefetch the element at a flat index into the CPU cache. Any index is safe.

    It is called as `prefetch(array, index)`, by kernels with random access to large arrays.
    """
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, _: object, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        offset = context.cast(builder, arguments[1], index, types.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        hints = [cgutils.int32_t(value) for value in (0, 3, 1)]  # read, high locality, data
        signature = cgutils.ir.FunctionType(
            cgutils.ir.VoidType(), [address.type, *[hints[0].type] * 3]
        )
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, *hints])
        return context.get_dummy_value()

    return types.void(array, index), generate
