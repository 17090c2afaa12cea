"""Hand out tasks, follow their progress and gather their results, wherever they run."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypeVar

from smokyquartz import progress
from smokyquartz.errors import QuartzError
from smokyquartz.workers.cluster import Cluster
from smokyquartz.workers.local import Processes, core_count

Task = TypeVar("Task")
Result = TypeVar("Result")

# Starting processes takes about as long as cleaning this much in the caller's own.
_WORTH_PROCESSES_BYTES = 16 * 2**20
_TICK_SECONDS = 0.25

_listener: ContextVar[Callable[[float], object]] = ContextVar("listener", default=lambda _: None)


def report_share(share: float) -> None:
    """From inside a task: say what share of it is done, so that long tasks move the bar."""
    _listener.get()(min(share, 1.0))


class Workers:
    """Processes that start, or a cluster that is joined, on first need, and kept to the end."""

    def __init__(
        self,
        count: int | None,
        scratch: Path,
        cluster: str | None = None,
        least_bytes: int = _WORTH_PROCESSES_BYTES,  # below it, the caller does the work
    ) -> None:
        if count is not None and count < 1:
            raise QuartzError(f"--workers is {count}. Give 1 or more, or leave it out.")
        self._scratch, self._limit, self._address = scratch, count, cluster
        self._least_bytes = least_bytes
        self._backend: Processes | Cluster | None = None

    @cached_property
    def count(self) -> int:
        return self._limit or core_count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the processes or leave the cluster. A later `map` starts over."""
        if self._backend:
            self._backend.close()
            self._backend = None

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Sequence[Task],
        sizes: Sequence[int],
        label: str,
    ) -> list[Result]:
        """Results in the order of `tasks`, whose `sizes` are bytes. The first error ends it.

        A task whose machine is lost is run again, so its files must appear whole, by rename.
        """
        small = len(tasks) < 2 or sum(sizes) < self._least_bytes or self.count == 1
        in_caller = not tasks or (small and not self._address)
        calls = [partial(function, task) for task in tasks]
        with progress.track(label, sum(sizes)) as bar:
            return (_call_here if in_caller else self._call_on_workers)(calls, sizes, bar)

    def _call_on_workers(
        self, calls: Sequence[Callable[[], Result]], sizes: Sequence[int], bar: progress.Bar
    ) -> list[Result]:
        backend = self._backend = self._backend or (
            Cluster(self._address, self._limit, self._scratch)
            if self._address
            else Processes(self.count)
        )
        # A running task reports its share in a file, which needs no channel back to here.
        shares = Path(tempfile.mkdtemp(dir=self._scratch))
        largest_first = iter(sorted(range(len(calls)), key=lambda i: -sizes[i]))
        running: dict[Future[Any], int] = {}
        results: dict[int, Result] = {}
        finished, drawn = 0, monotonic()
        try:
            with backend.explaining(bar.label):
                while len(results) < len(calls):
                    for i in islice(largest_first, backend.most_tasks - len(running)):
                        call = partial(_call_reporting, calls[i], shares / str(i))
                        running[backend.submit(call)] = i
                    for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                        i = running.pop(future)
                        results[i], finished = future.result(), finished + sizes[i]
                    if monotonic() - drawn >= _TICK_SECONDS:
                        partly = sum(sizes[i] * _share(shares / str(i)) for i in running.values())
                        bar.update(max(bar.done, finished + partly))
                        drawn = monotonic()
        except BaseException:
            self.close()  # no task may go on writing once the run's lock is dropped
            raise
        return [results[i] for i in range(len(calls))]


def _call_here(
    calls: Sequence[Callable[[], Result]], sizes: Sequence[int], bar: progress.Bar
) -> list[Result]:
    results, finished, size = [], 0, 0
    token = _listener.set(lambda share: bar.update(finished + share * size))
    try:
        for call, size in zip(calls, sizes, strict=True):
            results.append(call())
            finished += size
            bar.update(finished)
    finally:
        _listener.reset(token)
    return results


def _call_reporting(call: Callable[[], Result], share_file: Path) -> Result:
    _listener.set(lambda share: share_file.write_text(f"{share:.4f}"))
    return call()


def _share(share_file: Path) -> float:
    return float(share_file.read_text() or 0) if share_file.exists() else 0
