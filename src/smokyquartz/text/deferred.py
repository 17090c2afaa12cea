"""Functions that Numba is told of only when they are first needed.

Importing Numba takes longer than all the work of a build that has nothing to do.
"""

import hashlib
from collections.abc import Callable
from functools import cache, cached_property, update_wrapper
from pathlib import Path
from typing import Any

from smokyquartz import progress
from smokyquartz.errors import QuartzError

_say_once = cache(progress.say)


class Deferred:
    """To Python and to Numba's compiler, it is what `declare` makes of the function."""

    def __init__(self, declare: Callable[[Any], Any], function: Callable[..., object]) -> None:
        update_wrapper(self, function)
        self._declare, self._function = declare, function

    @cached_property
    def _declared(self) -> Any:
        return self._declare(self._function)

    def __call__(self, *arguments: object, **named: object) -> object:
        try:
            return self._declared(*arguments, **named)
        except OSError as error:  # a kernel touches no file but its cache
            raise QuartzError(
                f"Cannot keep compiled code in {self._declared.stats.cache_path} "
                f"({error.strerror}). Set NUMBA_CACHE_DIR to a folder of yours that has space."
            ) from error

    def __getattr__(self, name: str) -> Any:
        """The compiler looks here to see whether a call is to be inlined."""
        if name not in ("targetoptions", "py_func"):
            raise AttributeError(name)
        return getattr(self._declared, name)

    @property
    def _numba_type_(self) -> Any:
        from numba.core.registry import cpu_target

        declared = self._declared
        cpu_target.typing_context.refresh()  # or it would not know a new intrinsic
        return cpu_target.typing_context.resolve_value_type(declared)


def jit(function: Callable[..., object], **options: object) -> Any:
    import numba

    _announce_compiling()
    try:
        declared = numba.njit(function, error_model="numpy", **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        _say_once(
            "There is no folder to keep compiled code in, so each command compiles it again. "
            "Set NUMBA_CACHE_DIR to a folder of yours to save that time."
        )
        return numba.njit(function, error_model="numpy", **options | {"cache": False})
    if stored := getattr(getattr(declared, "_cache", None), "_cache_file", None):
        # Numba looks only at the kernel's own file, so after an update it would run old steps.
        stored._source_stamp = stored._source_stamp, _digest_of_kernels()
    return declared


@cache
def _digest_of_kernels() -> bytes:
    sources = map(Path.read_bytes, sorted(Path(__file__).parent.parent.rglob("*.py")))
    return hashlib.sha256(b"".join(text for text in sources if b"text.kernel" in text)).digest()


@cache
def _announce_compiling() -> None:
    """Or a first command would seem to hang for ten seconds."""
    from numba.core import event

    class Announcer(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            _say_once("Compiling for this machine, which takes some seconds the first time.")

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Announcer())


def lower(function: Callable[..., object]) -> Any:
    from numba.extending import intrinsic

    return intrinsic(function)
