"""Map a function over tasks in parallel, on a local process pool (loky) or on a Ray cluster."""

import hashlib
import logging
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from functools import cache, cached_property, partial
from importlib.metadata import distributions, version
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

from smokyquartz.core import progress
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.process import relax_garbage_collector, relaxed_garbage_collector

Task = TypeVar("Task")
Result = TypeVar("Result")

# Each worker has one core, so the libraries in it must not start thread pools.
SINGLE_THREAD_ENV = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1"
)
# How to reach the Hub and object stores. Variables that name a local file are not among them.
_CREDENTIALS = re.compile(
    r"HF_ENDPOINT|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL\w*)"
    r"|AZURE_STORAGE_\w+|FSSPEC_(?!CONFIG_DIR)\w+"
)
_RETRIES = 5  # of a task whose process or node is lost; an error in the task is never retried
_CONNECT_SECONDS = 10
# Starting processes takes about as long as cleaning this much in the calling process.
_MIN_PARALLEL_BYTES = 16 * 2**20
_TICK_SECONDS = 0.25  # between updates of the progress bar

_progress_callback: ContextVar[Callable[[float], object]] = ContextVar(
    "progress_callback", default=lambda _: None
)


def report_progress(fraction: float) -> None:
    """Report from inside a task what fraction of it is done, so that long tasks move the bar."""
    _progress_callback.get()(min(fraction, 1.0))


class Executor:
    """Runs tasks in parallel. Its processes start, or its cluster is joined, on first need."""

    def __init__(
        self,
        count: int | None,
        scratch: Path,
        cluster: str | None = None,
        least_bytes: int | None = None,  # below it, the caller does the work
    ) -> None:
        if count is not None and count < 1:
            raise QuartzError(f"--workers is {count}. Give 1 or more, or leave it out.")
        self._scratch, self._limit, self._address = scratch, count, cluster
        self._least_bytes = _MIN_PARALLEL_BYTES if least_bytes is None else least_bytes
        self._backend: _ProcessBackend | _RayBackend | None = None

    @cached_property
    def count(self) -> int:
        """The number of local workers."""
        return self._limit or core_count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the processes or leave the cluster. A later `map` starts them again."""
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
        """Call `function` on each task, largest first, and return the results in task order.

        `sizes` are in bytes. The first error cancels the rest. A task whose machine is lost is run
        again, so it must write its files atomically.
        """
        is_small = len(tasks) < 2 and not self._address
        if not tasks or is_small or not self.is_parallel(sum(sizes)):
            with progress.track(label, sum(sizes)) as bar:
                return _run_in_process([partial(function, task) for task in tasks], sizes, bar)
        order = sorted(range(len(tasks)), key=lambda i: -sizes[i])
        calls = ((partial(function, tasks[i]), sizes[i]) for i in order)
        results = dict(zip(order, self.call_on_workers(calls, sum(sizes), label), strict=True))
        return [results[i] for i in range(len(tasks))]

    def warm_up(self, call: Callable[[], object]) -> None:
        """Start the local processes, and let each make a call whose result is not waited for."""
        if not (self._backend or self._address) and self.count > 1:
            self._backend = _ProcessBackend(self.count)
            for _ in range(self.count):
                self._backend.submit(call)

    def is_parallel(self, total_bytes: int) -> bool:
        """Tell whether this much work goes to the workers, and is not done by the caller."""
        return bool(self._address) or (total_bytes >= self._least_bytes and self.count > 1)

    def call_on_workers(
        self, calls: Iterable[tuple[Callable[[], Result], int]], total_bytes: int, label: str
    ) -> list[Result]:
        """Run each call, given with its size, and return the results in order.

        The next call is drawn only when the workers have room, so it may be produced on demand.
        """
        backend = self._backend = self._backend or (
            _RayBackend(self._address, self._limit, self._scratch)
            if self._address
            else _ProcessBackend(self.count)
        )
        # A running task writes its progress to a file, which needs no channel to the driver.
        progress_folder = Path(tempfile.mkdtemp(dir=self._scratch))
        waiting, sizes = enumerate(calls), list[int]()
        running: dict[Future[Any], int] = {}
        results: dict[int, Result] = {}
        finished, last_update = 0, time.monotonic()
        try:
            with backend.explaining_errors(label), progress.track(label, total_bytes) as bar:
                while True:
                    for i, (call, size) in islice(waiting, backend.max_in_flight - len(running)):
                        sizes.append(size)
                        tracked = partial(_run_with_progress_file, call, progress_folder / str(i))
                        running[backend.submit(tracked)] = i
                    if not running:
                        break
                    for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                        i = running.pop(future)
                        results[i], finished = future.result(), finished + sizes[i]
                    if time.monotonic() - last_update >= _TICK_SECONDS:
                        in_progress = sum(
                            sizes[i] * _read_progress(progress_folder / str(i))
                            for i in running.values()
                        )
                        bar.update(max(bar.done, finished + in_progress))
                        last_update = time.monotonic()
        except BaseException:
            self.close()  # no task may keep writing once the run's lock is dropped
            raise
        return [results[i] for i in range(len(sizes))]


def core_count() -> int:
    """Count the CPU cores that this process may use, within a container's limit."""
    import loky

    return int(loky.cpu_count())


class _ProcessBackend:
    """Runs tasks in a pool of processes on this machine."""

    def __init__(self, count: int) -> None:
        from multiprocessing import resource_tracker

        import loky  # slow to import, and most commands start no process

        resource_tracker.ensure_running()  # starting it in `submit` would unblock SIGINT
        self.max_in_flight = 2 * count  # so that no worker waits for its next task
        # Unlike multiprocessing, loky does not run the user's script again in each worker.
        self._pool = loky.ProcessPoolExecutor(
            count,
            initializer=_init_worker,
            initargs=(os.getpid(),),
            # Where psutil is installed, loky would take a larger shard for a leak, and warn.
            env=SINGLE_THREAD_ENV | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"},
        )

    def submit(self, call: Callable[[], object]) -> Future[Any]:
        # Workers start here and inherit the mask. Ctrl-C reaches the whole process group, and each
        # would print a traceback; the caller ends them in its place.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            future: Future[Any] = self._pool.submit(call)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return future

    @contextmanager
    def explaining_errors(self, label: str) -> Iterator[None]:
        try:
            yield
        except BrokenExecutor as error:
            raise QuartzError(
                f"A worker died during '{label}', most often for lack of memory. Finished "
                "shards are kept: run the command again, with fewer --workers if it recurs."
            ) from error

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _init_worker(parent: int) -> None:
    def exit_with_parent() -> None:  # A build killed with SIGKILL cannot end its workers.
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    relax_garbage_collector()
    threading.Thread(target=exit_with_parent, daemon=True).start()


class _RayBackend:
    """Runs tasks on a Ray cluster that the user has started, whose nodes all see the run."""

    def __init__(self, address: str, max_in_flight: int | None, scratch: Path) -> None:
        try:
            import ray
        except ImportError:
            raise QuartzError("--cluster needs Ray: pip install 'smokyquartz[ray]'.") from None
        self._ray: Any = ray
        # A program that is connected already keeps its connection.
        self._connection = ExitStack()
        if not ray.is_initialized():
            _check_address(address)
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise QuartzError(f"Cannot join the Ray cluster at {address}: {error}") from error
            # Ray reports a lost node on stdout, which is for the command's result.
            self._connection.enter_context(redirect_stdout(sys.stderr))
            self._connection.callback(ray.shutdown)
        # More than there are cores, so that a cluster that can grow sees the demand.
        self.max_in_flight = max_in_flight or 2 * int(ray.cluster_resources().get("CPU", 0)) + 64
        # This goes with each task, since Ray shows a `runtime_env` in its dashboard and logs.
        check_node, environment = _make_node_check(scratch), SINGLE_THREAD_ENV | _credentials()

        # Inner functions are sent by value, so this runs even where the package is missing.
        def run_shard(pickled_call: bytes) -> object:
            if problem := check_node():
                raise ImportError(problem)
            os.environ.update(environment)
            return pickle.loads(pickled_call)()

        self._remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(run_shard)
        self._running: set[Any] = set()

    def submit(self, call: Callable[[], object]) -> Future[Any]:
        reference = self._remote.remote(self._ray.cloudpickle.dumps(call))
        self._running.add(reference)
        future: Future[Any] = reference.future()
        future.add_done_callback(lambda _: self._running.discard(reference))
        return future

    @contextmanager
    def explaining_errors(self, label: str) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ImportError):
                raise QuartzError(f"A node cannot run '{label}'. {error.cause}") from error
            raise error.cause from error
        except self._ray.exceptions.RayError as error:
            raise QuartzError(
                f"The cluster could not finish '{label}': {str(error).strip().splitlines()[0]} "
                "Finished shards are kept: run the command again."
            ) from error

    def close(self) -> None:
        for reference in list(self._running):
            self._ray.cancel(reference, force=True)
        self._connection.close()


def _credentials() -> dict[str, str]:
    """Return the environment that lets a node read the same remote sources as this process."""
    from huggingface_hub import get_token

    found = {name: value for name, value in os.environ.items() if _CREDENTIALS.fullmatch(name)}
    return found | ({"HF_TOKEN": token} if (token := get_token()) else {})


def _check_address(address: str) -> None:
    """Check that a cluster listens at the address.

    Ray would take some addresses as a request to start a cluster, and retries dead ones for long.
    """
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise QuartzError(
            f"--cluster is '{address}'. Give the HOST:PORT that `ray start --head` printed, "
            "or 'auto', and run this on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise QuartzError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). "
            "Start one with `ray start --head`, or leave out --cluster."
        ) from error


def _make_node_check(scratch: Path) -> Callable[[], str | None]:
    """Make a function that returns why the node that calls it cannot run tasks, or None."""
    release, code = version("smokyquartz"), _code_digest()

    def check_node() -> str | None:
        installed = [package.version for package in distributions(name="smokyquartz")]
        node = socket.gethostname()
        if installed[:1] != [release]:
            present = f"release {installed[0]}" if installed else "no release"
            return (
                f"{node} has {present} of Smoky Quartz. "
                f"Install {release} in the Python that Ray runs on there."
            )
        from smokyquartz.core.workers import executor  # the node's own, now that it has one

        # Two checkouts can have one release number, and a shard is stored under the driver's key.
        if executor._code_digest() != code:
            return (
                f"{node} has other code of Smoky Quartz {release}. Install the same commit there."
            )
        if not scratch.is_dir():
            return (
                f"{node} cannot see {scratch}. Put --out and the raw files on a file system "
                "that every node has at the same path."
            )
        return None

    return check_node


@cache
def _code_digest() -> str:
    """Hash the package's modules, tables and fitted models."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for file in sorted(package.rglob("[!.]*")):
        if file.suffix in (".py", ".toml", ".npz"):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _run_in_process(
    calls: Sequence[Callable[[], Result]], sizes: Sequence[int], bar: progress.Progress
) -> list[Result]:
    results, finished, size = [], 0, 0
    token = _progress_callback.set(lambda fraction: bar.update(finished + fraction * size))
    try:
        for call, size in zip(calls, sizes, strict=True):
            with relaxed_garbage_collector():
                results.append(call())
            finished += size
            bar.update(finished)
    finally:
        _progress_callback.reset(token)
    return results


def _run_with_progress_file(call: Callable[[], Result], progress_file: Path) -> Result:
    _progress_callback.set(lambda fraction: progress_file.write_text(f"{fraction:.4f}"))
    return call()


def _read_progress(progress_file: Path) -> float:
    return float(progress_file.read_text() or 0) if progress_file.exists() else 0
