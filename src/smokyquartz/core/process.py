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


@contextmanager
def collecting_new_objects() -> Iterator[None]:
    """Collect the cycles that the block leaves, and never scan the objects that predate it.

    With torch imported, a full collection takes a third of a second, and stalls the other ranks.
    """
    gc.freeze()
    try:
        yield
        gc.collect()
    finally:
        gc.unfreeze()
