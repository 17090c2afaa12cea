"""What the tasks of one matching share: its blocks, and a folder where they leave each other data.

Documents are numbered through the blocks in order, and of two copies the lower number survives.
"""

import os
import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import ceil, prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smokyquartz.dedup.blocks import Block
from smokyquartz.dedup.segments import Segment, cut
from smokyquartz.text.kernel import Offsets
from smokyquartz.workers import Workers

Result = TypeVar("Result")

# A task's tables take up to three times its share, and Python and Arrow need room too.
_SHARES_IN_MEMORY = 6
# Shares smaller than memory allows are faster and keep more workers busy, but more of them
# exchange more pieces, so there must not be many more than memory calls for.
_QUICK_SHARE_BYTES, _QUICK_SHARES = 16 * 2**20, 64
_MOST_SHARE_BYTES = 2**30  # an Arrow array of strings holds twice as much
_BYTES_PER_DOCUMENT = 500  # of hashes and bucket keys
_WRITE_BYTES = 2**20


@dataclass(frozen=True)
class Desk:
    folder: Path
    blocks: Sequence[Block]
    memory: float  # bytes for each worker

    def __reduce__(self) -> tuple[Callable[[Path], "Desk"], tuple[Path]]:
        """Each task is sent only the folder, however many blocks there are."""
        return _load, (self.folder,)

    @cached_property
    def starts(self) -> Offsets:
        """The number of each block's first document, and last the count of all."""
        return np.cumsum([0, *(block.documents for block in self.blocks)])

    @cached_property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(block.source for block in self.blocks))

    @property
    def share(self) -> float:
        """The most bytes that one task should hold."""
        return _most_share(self.memory)

    def homes(self, documents: Offsets) -> Offsets:
        """The number of each one's block."""
        return np.searchsorted(self.starts, documents, "right") - 1

    def rows_among(self, number: int, documents: Offsets) -> Offsets:
        """The rows of one block that are among these documents, which ascend."""
        start, stop = np.searchsorted(documents, self.starts[number : number + 2])
        return documents[start:stop] - int(self.starts[number])

    def by_block(self, documents: Offsets) -> Iterator[tuple[int, Offsets, Offsets]]:
        """For each block that has any of them: its number, their places, and their rows in it."""
        order, done = np.argsort(documents), 0
        for number, rows in cut(documents[order], self.starts):
            yield number, order[done : done + len(rows)], rows
            done += len(rows)

    def partitions(self, size: float) -> int:
        """Into how many parts to cut this many bytes."""
        return ceil(size / _share_bytes(size, self.memory)) or 1

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An array in memory or, if that is too large, in a file that the system pages."""
        size = prod(shape) * np.dtype(dtype).itemsize
        if size <= self.share:
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            # A full disk is an error here. In a hole of a mapped file it would be a SIGBUS.
            for start in range(0, size, _WRITE_BYTES):
                file.write(bytes(min(size - start, _WRITE_BYTES)))
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))

    def map_blocks(
        self,
        workers: Workers,
        function: Callable[["Desk", int], Result],
        label: str,
        numbers: Sequence[int] | None = None,
    ) -> list[Result]:
        """Call `function(desk, number)` for these blocks, or for all."""
        numbers = range(len(self.blocks)) if numbers is None else numbers
        sizes = [self.blocks[number].size for number in numbers]
        return workers.map(partial(function, self), numbers, sizes, label)

    def map_partitions(
        self, workers: Workers, function: Callable[["Desk", int], Result], label: str, count: int
    ) -> list[Result]:
        """Call `function(desk, number)` for so many equal parts of the work."""
        size = sum(block.size for block in self.blocks) // count
        return workers.map(partial(function, self), range(count), [size] * count, label)

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """A file to write, which then appears whole at `path`: a task may be run twice."""
        unfinished = self.folder / uuid.uuid4().hex
        yield unfinished
        path.parent.mkdir(exist_ok=True)
        unfinished.replace(path)

    def post(self, topic: str, sender: int, pieces: Iterable[object]) -> None:
        """Leave them all in one file, which ends with their places, backwards, and their count."""
        places = []
        with self.replacing(self.folder / topic / str(sender)) as path, path.open("wb") as file:
            for piece in pieces:
                places.append(file.tell())
                pickle.dump(piece, file, protocol=5)
            file.write(np.array([*places[::-1], len(places)], "<i8").tobytes())

    def fetch(self, topic: str, sender: int, piece: int = 0) -> Any:
        return next(self.fetch_every(topic, sender, piece, 1))

    def fetch_every(self, topic: str, sender: int, first: int, step: int) -> Iterator[Any]:
        with self.folder.joinpath(topic, str(sender)).open("rb") as file:

            def from_end(words: int) -> int:
                file.seek(-8 * words, os.SEEK_END)
                return int.from_bytes(file.read(8), "little")

            for piece in range(first, from_end(1), step):
                file.seek(from_end(piece + 2))
                yield pickle.load(file)


def _most_share(memory: float) -> float:
    return min(memory / _SHARES_IN_MEMORY, _MOST_SHARE_BYTES)


def _share_bytes(size: float, memory: float) -> float:
    """How much of this many bytes one task should take."""
    return min(max(size / _QUICK_SHARES, _QUICK_SHARE_BYTES), _most_share(memory))


def as_blocks(segments: Sequence[Segment], memory: float) -> list[Block]:
    weights = [segment.size + segment.documents * _BYTES_PER_DOCUMENT for segment in segments]
    most, runs, load = _share_bytes(sum(weights), memory), list[list[Segment]](), 0
    for segment, weight in zip(segments, weights, strict=True):
        if not runs or runs[-1][0].source != segment.source or load + weight > most:
            runs.append([])
            load = 0
        runs[-1].append(segment)
        load += weight
    return [*map(Block, runs)]


@contextmanager
def open_desk(scratch: Path, blocks: Sequence[Block], memory: float) -> Iterator[Desk]:
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        desk = Desk(Path(folder), blocks, memory)
        (desk.folder / "desk").write_bytes(pickle.dumps((desk.blocks, desk.memory)))
        yield desk


@lru_cache(maxsize=1)
def _load(folder: Path) -> Desk:
    return Desk(folder, *pickle.loads((folder / "desk").read_bytes()))
