"""Worker processes on this machine."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from typing import Any

from smokyquartz.errors import QuartzError

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")


def core_count() -> int:
    """Those that this process may use, within a container's limit."""
    import loky

    return int(loky.cpu_count())


class Processes:
    def __init__(self, count: int) -> None:
        import loky  # slow to import, and most commands start no process

        self.most_tasks = 2 * count  # so that none waits to be handed its next
        # Unlike multiprocessing, loky does not run the user's script again in each worker.
        self._pool = loky.ProcessPoolExecutor(
            count,
            initializer=_start_worker,
            initargs=(os.getpid(),),
            # Where psutil is installed, loky would take a larger shard for a leak, and warn.
            env=ONE_THREAD | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"},
        )

    def submit(self, call: Callable[[], object]) -> Future[Any]:
        future: Future[Any] = self._pool.submit(call)
        return future

    @contextmanager
    def explaining(self, label: str) -> Iterator[None]:
        try:
            yield
        except BrokenExecutor as error:
            raise QuartzError(
                f"A worker died during '{label}', most often for lack of memory. Finished "
                "shards are kept: run the command again, with fewer --workers if it recurs."
            ) from error

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _start_worker(parent: int) -> None:
    gc.set_threshold(100_000)  # short documents make many objects, and no cycles
    _exit_with_parent(parent)


def _exit_with_parent(parent: int) -> None:
    """A build killed with SIGKILL cannot end its workers, so they watch for it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
