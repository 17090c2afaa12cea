"""Interpreter settings for the command and its workers. It imports nothing slow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_GC_THRESHOLD = 100_000  # allocations between collections


def relax_garbage_collector() -> None:
    """Make the cyclic garbage collector run less often.

    Imports and short documents make many objects and few cycles, so searching them wastes time.
    """
    gc.set_threshold(_GC_THRESHOLD)


@contextmanager
def relaxed_garbage_collector() -> Iterator[None]:
    """Relax the garbage collector within the block, in a process that is the caller's."""
    thresholds = gc.get_threshold()
    relax_garbage_collector()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
