"""Cut a stream of text into records, holding none that is past the size limit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from smokyquartz.sources.content import Content
from smokyquartz.sources.records import TOO_LARGE, Chunks, DamageError, Mark, Record
from smokyquartz.text.kernel import Offsets

# Where each frame of a block ends, and whether it is a row or only what lies between rows.
Ends = tuple[Offsets, NDArray[np.bool_]]


class Framing(ABC):
    """A format whose records follow one another in the text. It can start afresh after any."""

    start: int  # where the first record is, in `Content.text_head`

    @abstractmethod
    def find_ends(self, block: bytes) -> Ends:
        """Called on each block in turn."""

    @abstractmethod
    def parse(self, data: bytes, starts: Offsets, ends: Offsets) -> list[Record]: ...

    def is_cut_short(self, tail: bytes) -> bool:
        """Whether a file may not end here, with `tail` after its last frame."""
        return bool(tail.strip())


def read_frames(content: Content, framing: Framing) -> Chunks:
    held: list[bytes] = []  # the start of the next frame, unless that is already too large
    held_size, limit = 0, content.record_limit
    ends_file = content.span.stop is None  # if so, close its last line and paragraph
    for block in chain(content.text_blocks(framing.start), [b"\n\n"] if ends_file else []):
        ends, is_row = framing.find_ends(block)
        if not len(ends):
            held_size += len(block)
            held = [*held, block] if held_size <= limit else [b"?"]
            continue
        too_large = (np.diff(ends, prepend=-held_size) > limit)[is_row]
        data = b"".join([*held, block])
        ends += len(data) - len(block)
        starts = np.concatenate([[0], ends[:-1]])
        held, held_size = [data[ends[-1] :]], len(data) - ends[-1]
        records = framing.parse(data, starts[is_row][~too_large], ends[is_row][~too_large])
        for place in np.flatnonzero(too_large):
            records.insert(place, TOO_LARGE)
        yield records
    if ends_file and framing.is_cut_short(b"".join(held)):
        raise DamageError("it ends in the middle of a record, or a quote is never closed")


def frame_marks(content: Content, framing: Framing) -> Iterator[Mark]:
    if content.source.encoding != "utf-8":  # places in its text are not places in the file
        return
    position, rows = framing.start, 0
    for block in content.text_blocks(framing.start):
        ends, is_row = framing.find_ends(block)
        if is_row.any():
            rows += int(is_row.sum())
            end = position + int(ends[is_row][-1])
            yield Mark(end, rows, end)
        position += len(block)
    yield Mark(position, rows, position)


def slices(data: bytes, starts: Offsets, ends: Offsets) -> list[bytes]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def decode(data: bytes) -> str | None:
    """With Unix line ends, or None if it is not UTF-8."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def line_ends(block: bytes) -> Ends:
    """Only `\\n` ends a line: U+2028 and its like are text."""
    ends = [0]
    while end := block.find(b"\n", ends[-1]) + 1:  # on long lines, several times NumPy's speed
        ends.append(end)
    return np.array(ends[1:], np.int64), np.ones(len(ends) - 1, np.bool_)
