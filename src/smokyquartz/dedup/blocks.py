"""Blocks: as many segments of one source as a task can hold, read and written as one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.dedup.minhash import Signatures
from smokyquartz.dedup.segments import HASH_BYTES, Segment, cut
from smokyquartz.store.tables import read_table
from smokyquartz.text.kernel import Offsets


@dataclass(frozen=True)
class Block:
    """Its rows are numbered through its segments. Those given to a method must ascend."""

    segments: Sequence[Segment]

    @property
    def source(self) -> str:
        return self.segments[0].source

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def documents(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> Offsets:
        return np.cumsum([0, *(segment.documents for segment in self.segments)])

    def hashes(self, column: str, rows: Offsets) -> NDArray[np.int64]:
        """For each row, the words of its `sha256`, or of its `url` (zeros for none)."""
        return self._matrix(column, rows).view(np.int64)

    def signatures(self, rows: Offsets) -> Signatures:
        return self._matrix("signature", rows).view(np.uint16)

    def _matrix(self, column: str, rows: Offsets) -> NDArray[np.uint8]:
        matrices = [np.empty((0, HASH_BYTES[column]), np.uint8)]
        for segment, own in self._cut(rows):
            data = read_table(segment.hash_file)[column].chunk(0).buffers()[1]
            matrices.append(np.frombuffer(data, np.uint8).reshape(segment.documents, -1)[own])
        return np.concatenate(matrices)

    def ids(self) -> pa.Array:
        return _joined(read_table(segment.hash_file)["id"].chunk(0) for segment in self.segments)

    def texts(self, rows: Offsets) -> pa.Array:
        return _joined(texts for segment, own in self._cut(rows) for texts in segment.texts(own))

    def _cut(self, rows: Offsets) -> Iterator[tuple[Segment, Offsets]]:
        return ((self.segments[number], own) for number, own in cut(rows, self._starts))

    def kept_rows(self, *except_for: Offsets) -> Offsets:
        wanted = np.ones(self.documents, bool)
        for segment, start in zip(self.segments, self._starts, strict=False):
            for file in segment.removed_files:
                wanted[start + read_table(file)["row"].to_numpy()] = False
        for rows in except_for:
            wanted[rows] = False
        return np.flatnonzero(wanted)

    def held_rows(self, *splits: str) -> Offsets:
        """Those that the block's own run has given one of these splits."""
        found = [np.empty(0, np.int64)]
        for segment, start in zip(self.segments, self._starts, strict=False):
            if segment.held_file:
                held = read_table(segment.held_file).filter(pc.field("split").isin(splits))
                found.append(start + held["row"].to_numpy())
        return np.concatenate(found)

    def tables(self, rows: Offsets, columns: dict[str, pa.Array]) -> Iterator[tuple[str, pa.Table]]:
        """What is said of these rows, as a table for each segment with its file's name."""
        places = np.searchsorted(rows, self._starts)
        for number, segment in enumerate(self.segments):
            own = np.arange(places[number], places[number + 1])
            taken = {name: column.take(own) for name, column in columns.items()}
            yield segment.file_name, pa.table({"row": rows[own] - self._starts[number]} | taken)


def _joined(strings: Iterable[pa.Array]) -> pa.Array:
    return pa.concat_arrays([pa.array([], pa.string()), *strings])
