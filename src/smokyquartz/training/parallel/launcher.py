"""Launch and coordinate the ranks of distributed training, under torchrun or with `--devices N`.

With `--devices N`, the build starts one process for each local device and supervises them. Each
runs this module with `python -m`, so the training loop must not import it.

Under torchrun, rank 0 builds the run, and the other ranks wait for it to send them jobs. With
`--max-restarts`, the agent's store outlives the processes and still holds all that they wrote. The
restart count cannot tell attempts apart, since each node keeps its own. So no rank trusts a key
that an earlier attempt could have written: a waiting rank makes up a random key for its next
message, and each message names a random prefix for all keys that follow from it.

torch is imported lazily, since every build imports this module.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, NamedTuple
from uuid import uuid4

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.process import relax_garbage_collector
from smokyquartz.core.store.facts import Json, StepMetrics
from smokyquartz.core.store.files import digest_json
from smokyquartz.core.store.run import Run
from smokyquartz.core.workers.executor import core_count
from smokyquartz.training.job import DIST_TIMEOUT, StopSignal, TrainJob, catch_stop_signals
from smokyquartz.training.plan import TrainPlan, open_train_plan

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_IDLE_TIMEOUT = timedelta(days=20)  # rank 0 may have a corpus to clean first
_FAILURE_TIMEOUT = timedelta(seconds=5)  # the others may be dead, or stuck in a collective
_POLL_SECONDS = 0.02
_has_sent_job = Event()  # whether this build has sent a job

_TICK_SECONDS = 0.1
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_RankProcesses = dict[Connection, "subprocess.Popen[bytes]"]


class TorchrunEnv(NamedTuple):
    """What torchrun's environment variables say about this process."""

    rank: int
    local_rank: int
    world_size: int
    nodes: int


def torchrun_env() -> TorchrunEnv | None:
    """Read torchrun's environment variables, or return None if torchrun is not in use."""
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE")
    return (
        TorchrunEnv(*(int(os.environ[n]) for n in names))
        if os.environ.keys() >= set(names)
        else None
    )


def launch_local_ranks(folder: Path, job: TrainJob, report: Callable[[StepMetrics], None]) -> None:
    """Train `job` in one new process for each device of this machine.

    The first failure ends them all. A stop signal is passed on to them, and they save first.
    """
    world_size = job.dims.devices
    default_env = {"OMP_NUM_THREADS": str(max(core_count() // world_size, 1))}
    default_env |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    processes: _RankProcesses = {}
    with catch_stop_signals() as stop, ExitStack() as stack:
        store_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "dist_store")
        for rank in range(world_size):
            parent_end, child_end = Pipe()
            arguments = (folder, job.dumps(), rank, store_file, child_end.fileno())
            with child_end:
                process = subprocess.Popen(
                    [sys.executable, "-Pm", __name__, *map(str, arguments)],
                    env=default_env | dict(os.environ),
                    stdout=2,  # what a library prints must not mix with --json
                    pass_fds=[child_end.fileno()],
                    process_group=0,  # Ctrl-C is this process's to handle
                )
            processes[stack.enter_context(parent_end)] = stack.enter_context(process)
            stack.callback(process.kill)
        _supervise(processes, stop, report)


@contextmanager
def coordinate_ranks() -> Iterator[None]:
    """On rank 0, tell the other ranks how the block ends, so that they exit in the same way.

    An agent whose processes had all succeeded would not join a restart.
    """
    _rendezvous_store()
    _has_sent_job.clear()
    try:
        yield
    except BaseException as error:
        end = "failed" if isinstance(error, Exception) else "stopped"
        with suppress(QuartzError, RuntimeError):  # An error here would hide the cause.
            _broadcast({"end": end, "has_sent_job": _has_sent_job.is_set()}, _FAILURE_TIMEOUT)
        raise
    _broadcast({"end": "finished"}, DIST_TIMEOUT)


def broadcast_and_train(
    torchrun: TorchrunEnv, run: Run, job: TrainJob, report: Callable[[StepMetrics], None]
) -> None:
    """On rank 0, send `job` to the other ranks and train it with them."""
    dist_store = _broadcast({"job": job.dumps()}, DIST_TIMEOUT)
    _has_sent_job.set()
    run_rank(run.folder, job, torchrun.rank, torchrun.local_rank, dist_store, report)


def follow_rank_zero(torchrun: TorchrunEnv, folder: Path) -> None:
    """On any other rank, train each job that rank 0 sends, until the build ends."""
    has_trained = False
    while True:
        message, dist_store = _receive(torchrun.rank)
        if "job" in message:
            job, has_trained = TrainJob.loads(message["job"]), True
            run_rank(folder, job, torchrun.rank, torchrun.local_rank, dist_store, lambda _: None)
        # A node that has restarted first may hear of the end of the attempt that it left.
        elif has_trained or not message.get("has_sent_job"):
            break
    if message["end"] == "failed":
        raise QuartzError(
            f"Rank {torchrun.rank} ends because rank 0 failed, whose log has the cause."
        )
    if message["end"] == "stopped":
        raise SystemExit(128 + signal.SIGTERM)


def run_rank(
    folder: Path,
    job: TrainJob,
    rank: int,
    local_rank: int,
    dist_store: "Store",
    report: Callable[[StepMetrics], None],
) -> None:
    """Train `job` as one rank. Everything else that it needs is read from the run's folder."""
    import torch

    from smokyquartz.model.device import best_device
    from smokyquartz.training.loop import train
    from smokyquartz.training.parallel.context import ParallelContext

    run, device = Run(folder), best_device()
    device = torch.device("cuda", local_rank) if device.type == "cuda" else device
    train_plan = open_train_plan(run, job.training)
    parallel = ParallelContext(device, job.dims, rank, dist_store)
    parallel.check_agreement(_job_fingerprint(train_plan, job))
    with parallel.process_groups():
        train(train_plan, job, run.store, parallel, report)


def _job_fingerprint(train_plan: TrainPlan, job: TrainJob) -> dict[str, str]:
    """Describe the job as this node sees the run's folder, which may be another or out of date."""
    files = sorted(job.weights.glob("*.safetensors")) if job.weights else []
    sizes = {file.name: file.stat().st_size for file in files}
    return {
        "the phase": job.phase,
        "the step": str(job.step),
        "the keys of the phase": ", ".join(train_plan.keys.get(job.phase, ["none"])),
        "when to save and validate": train_plan.training.monitoring.model_dump_json(),
        f"the files in {job.weights}": f"{len(sizes)} ({digest_json(sizes)[:8]})",
    }


def _broadcast(message: Json, timeout: timedelta) -> "Store":
    """Deliver `message` to every other rank, and return a fresh prefix of the store."""
    store, prefix = _rendezvous_store(), uuid4().hex
    dist_store, deadline = _prefix_store(prefix), time.monotonic() + timeout.total_seconds()
    waiting = set(range(1, int(os.environ["WORLD_SIZE"])))
    while True:
        for rank in sorted(waiting):
            # The key may be a dead process's, so it is read again until the rank answers. It is
            # read first, or it could be one that the rank made up after it had answered.
            address = f"quartz inbox of {rank}"
            inbox = store.get(address).decode() if store.check([address]) else None
            if dist_store.check([f"received {rank}"]):
                waiting.remove(rank)
            elif inbox:
                store.set(inbox, json.dumps(message | {"prefix": prefix}))
        if not waiting:
            return dist_store
        if time.monotonic() > deadline:
            raise QuartzError(
                f"Rank {min(waiting)} has not answered in {timeout}. See its node's log."
            )
        time.sleep(_POLL_SECONDS)


def _receive(rank: int) -> tuple[Json, "Store"]:
    """Wait for rank 0's next message, and return it with the store prefix that it names."""
    store, inbox = _rendezvous_store(), f"quartz inbox {uuid4().hex}"
    store.set(f"quartz inbox of {rank}", inbox)
    store.wait([inbox], _IDLE_TIMEOUT)
    message = json.loads(store.get(inbox))
    dist_store = _prefix_store(message["prefix"])
    dist_store.set(f"received {rank}", "")
    return message, dist_store


def _prefix_store(prefix: str) -> "Store":
    from torch._C._distributed_c10d import PrefixStore

    return PrefixStore(f"quartz {prefix}", _rendezvous_store())


@cache
def _rendezvous_store() -> "Store":
    from torch.distributed.rendezvous import rendezvous

    store: Store = next(rendezvous("env://"))[0]
    return store


def _supervise(
    processes: _RankProcesses, stop: StopSignal, report: Callable[[StepMetrics], None]
) -> None:
    """Pass rank 0's metrics to `report` until all processes end, and raise any rank's error."""
    running, unsignalled = list(processes), list(processes.values())
    while running:
        while stop.requested and unsignalled:
            unsignalled.pop().terminate()
        for connection in wait(running, _TICK_SECONDS):
            assert isinstance(connection, Connection)
            try:
                message = connection.recv()
            except EOFError:
                running.remove(connection)
                if processes[connection].wait() == -signal.SIGTERM and stop.requested:
                    return  # before its first step or after the last save, so nothing is lost
                _check_alive(processes)
                continue
            if isinstance(message, Exception):
                time.sleep(_TICK_SECONDS)  # a lost connection may be seen before its cause
                _check_alive(processes)
                raise message
            report(message)


def _check_alive(processes: _RankProcesses) -> None:
    """Raise if any rank's process has failed."""
    for rank, process in enumerate(processes.values()):
        if code := process.poll():
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with the status {code}"
            raise QuartzError(
                f"The process of device {rank} ended {how}. If memory ran out, try --recompute or "
                "other --devices. Run the command again to resume from the last checkpoint."
            )


def _rank_main(folder: str, job: str, rank: str, store_file: str, pipe: str) -> None:
    """Run one rank in a process that `launch_local_ranks` started."""
    relax_garbage_collector()
    connection = Connection(int(pipe))

    def exit_with_parent() -> None:  # The parent's lock on the run ends with it.
        with suppress(EOFError, OSError):
            connection.recv()
        os._exit(1)

    watcher = threading.Thread(target=exit_with_parent, daemon=True)
    watcher.start()
    from torch._C._distributed_c10d import FileStore

    report = connection.send if rank == "0" else lambda _: None
    try:
        run_rank(
            Path(folder), TrainJob.loads(job), int(rank), int(rank), FileStore(store_file), report
        )
    except Exception as error:
        is_expected = isinstance(error, QuartzError | OSError)
        connection.send(
            error if is_expected else RuntimeError(f"Device {rank}: {traceback.format_exc()}")
        )
        watcher.join()  # Otherwise the other ranks would report a lost connection.
    os._exit(0)  # torch takes a second to shut down, with nothing left to save


if __name__ == "__main__":
    _rank_main(*sys.argv[1:])
