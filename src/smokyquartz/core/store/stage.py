"""The interface of a pipeline stage, and how its output and its shards are found or made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from smokyquartz.core.store.artifacts import Artifact, Facts_co, PartFacts_co, StageOutput, Store
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.digest_cache import DigestCache, FileSnapshot, check_unchanged
from smokyquartz.core.store.files import SpillBuffer
from smokyquartz.core.workers import Executor, report_progress

Args = TypeVar("Args")
Facts = TypeVar("Facts")
Made = TypeVar("Made")


class ShardPiece(NamedTuple, Generic[Args]):
    """One of the shards that a task's input is cut into."""

    args: Args
    size: int  # its share of the task's size
    is_last: bool
    buffer: SpillBuffer | None  # the input that `args` holds, if any


class Cutter(NamedTuple, Generic[Args]):
    """Cuts a task into shards while it runs, for input that can be read only in order."""

    cut: Callable[[Args], Iterator[ShardPiece[Args]]]  # must always give the same pieces
    max_workers: int  # about how many workers it is fast enough to supply


@dataclass(frozen=True)
class ShardTask(Generic[Args]):
    """The work of making one shard, or several if it has a `cutter`."""

    cache_key: CacheKey
    args: Args  # pickled, and passed to the shard function
    size: int  # bytes of input, for the progress bar and for starting the largest first
    cutter: Cutter[Args] | None = None
    buffer: SpillBuffer | None = None  # discarded once the shard is stored


@dataclass(frozen=True)
class StageContext:
    """The store and the executor that a stage runs with. Nothing here may change its output."""

    store: Store
    executor: Executor
    # The user's files whose digests are in the stage's key.
    input_snapshots: Mapping[Path, FileSnapshot] = field(default_factory=dict)
    salt: Mapping[str, str] = field(default_factory=dict)  # added to the inputs of each shard's key

    def make_shards(
        self, function: Callable[[Args, Path], Facts], tasks: Sequence[ShardTask[Args]], label: str
    ) -> list[Artifact[Facts]]:
        """Return the tasks' artifacts in order, making those that are not in the store in parallel.

        `function(args, folder)` fills an empty folder and returns the shard's facts.
        """
        check_unchanged(self.input_snapshots)  # the tasks were planned from those files
        if self.salt:
            keys = (replace(t.cache_key, inputs={**t.cache_key.inputs, **self.salt}) for t in tasks)
            tasks = [replace(task, cache_key=key) for task, key in zip(tasks, keys, strict=True)]
        unique = {task.cache_key.key: task for task in tasks}
        shards = {key: _find_shards(self.store, task) for key, task in unique.items()}
        missing = [task for key, task in unique.items() if not shards[key]]
        make = partial(_make_shards, self.store, function)
        for task, made in self._run_tasks(make, missing, label):
            shards[task.cache_key.key] += made
        return [shard for task in tasks for shard in shards[task.cache_key.key]]

    def _run_tasks(
        self, make: Callable[[ShardTask[Args]], Made], tasks: Sequence[ShardTask[Args]], label: str
    ) -> Iterator[tuple[ShardTask[Args], Made]]:
        """Call `make` on each task or on each of its pieces, and pair the results with their tasks.

        A task that would keep one worker busy long after the rest is cut in this process, which
        hands out the pieces as workers become free. Any other is cut by its own worker, since
        with many such tasks one process could not supply all workers.
        """
        sizes = [task.size for task in tasks]
        total, owners = sum(sizes), list[ShardTask[Args]]()

        def is_straggler(task: ShardTask[Args]) -> bool:
            return bool(task.cutter and task.size * task.cutter.max_workers > total)

        def calls() -> Iterator[tuple[Callable[[], Made], int]]:
            for task in sorted(tasks, key=lambda task: (is_straggler(task), -task.size)):
                for piece in _cut_task(task) if is_straggler(task) else [task]:
                    if piece.buffer and self.store.find(piece.cache_key):
                        piece.buffer.discard()
                    elif piece.buffer:  # a file costs less than the pipe to a worker
                        piece.buffer.spill(self.store.scratch)
                    owners.append(task)
                    yield partial(make, piece), piece.size

        if any(map(is_straggler, tasks)) and self.executor.is_parallel(total):
            return zip(owners, self.executor.call_on_workers(calls(), total, label), strict=True)
        return zip(tasks, self.executor.map(make, tasks, sizes, label), strict=True)


@dataclass(frozen=True)
class Stage(Generic[Facts_co, PartFacts_co]):
    """A stage that is ready to run. Preparing one is cheap: every build does, to learn its key."""

    cache_key: CacheKey
    # It fills the empty folder, or returns shards, or both.
    run: Callable[[StageContext, Path], StageOutput[Facts_co, PartFacts_co]]

    def find_or_make(self, store: Store, executor: Executor) -> Artifact[Facts_co, PartFacts_co]:
        """Return the stage's stored artifact, running the stage first if there is none."""
        return store.find_or_make(self.cache_key, partial(self.run, StageContext(store, executor)))


def watch_inputs(
    prepare: Callable[[], Stage[Facts_co, PartFacts_co]], digest_cache: DigestCache
) -> Stage[Facts_co, PartFacts_co]:
    """Prepare a stage that stores nothing if a file that `prepare` hashed has since changed."""
    with digest_cache.tracking_reads() as snapshots:
        stage = prepare()
    digest_cache.record_input_files(stage.cache_key.address, snapshots)

    def run(context: StageContext, folder: Path) -> StageOutput[Facts_co, PartFacts_co]:
        output = stage.run(replace(context, input_snapshots=snapshots), folder)
        check_unchanged(snapshots)
        return output

    return Stage(stage.cache_key, run)


def _piece_key(cache_key: CacheKey, number: int, is_last: bool) -> CacheKey:
    return replace(cache_key, settings=cache_key.settings | {"piece": number, "last": is_last})


def _cut_task(task: ShardTask[Args]) -> Iterator[ShardTask[Args]]:
    """Yield a task for each of its shards."""
    if not task.cutter:
        yield task
        return
    for number, (args, size, is_last, buffer) in enumerate(task.cutter.cut(task.args)):
        yield ShardTask(_piece_key(task.cache_key, number, is_last), args, size, buffer=buffer)


def _find_shards(store: Store, task: ShardTask[Args]) -> list[Artifact[Any]]:
    """Return a task's stored shards without reading its input, or none if any is missing."""
    if not task.cutter:
        return list(filter(None, [store.find(task.cache_key)]))
    shards = list[Artifact[Any]]()
    while shard := store.find(_piece_key(task.cache_key, len(shards), is_last=False)):
        shards.append(shard)
    last = store.find(_piece_key(task.cache_key, len(shards), is_last=True))
    return [*shards, last] if last else []


def _make_shards(
    store: Store, function: Callable[[Args, Path], Facts], task: ShardTask[Args]
) -> list[Artifact[Facts]]:
    """Make those of a task's shards that are not stored, as some are after a kill or a retry."""

    def write(args: Args, folder: Path) -> StageOutput[Facts]:
        return StageOutput(function(args, folder))

    shards, done = [], 0
    for piece in _cut_task(task):
        shards.append(store.find_or_make(piece.cache_key, partial(write, piece.args)))
        if piece.buffer:
            piece.buffer.discard()
        if task.cutter:
            report_progress((done := done + piece.size) / task.size)
    return shards
