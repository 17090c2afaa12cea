"""Functions that Numba is told of only when they are first needed.

Importing Numba takes longer than all the work of a build that has nothing to do.
"""

from collections.abc import Callable
from functools import cache, cached_property, update_wrapper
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
        return numba.njit(function, error_model="numpy", **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        _say_once(
            "There is no folder to keep compiled code in, so each command compiles it again. "
            "Set NUMBA_CACHE_DIR to a folder of yours to save that time."
        )
        return numba.njit(function, error_model="numpy", **options | {"cache": False})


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
