"""What the readers of all formats give, and where in a file they start and stop."""

import errno
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from smokyquartz.store.files import Json


class Fault(NamedTuple):
    """Stands in for a record that gives no document."""

    rule: str  # its name in `removed/`
    why: str


def unreadable(why: str) -> Fault:
    return Fault("unreadable", why)


UNDECODABLE = unreadable("its bytes are not in the source's encoding")
TOO_LARGE = Fault("too_large", "it is larger than `max_record_mb`")

# A record's fields, a fault, or None for a blank line, which has a number but is no record.
# A long string may be left as UTF-8 bytes, which spares decoding it only to encode it again.
Record = Json | Fault | None
Chunk: TypeAlias = list[Record] | pa.RecordBatch
Chunks = Iterator[Chunk]


class DamageError(Exception):
    """The rest of a file cannot be read."""


# That, and what the libraries raise for a broken file.
DAMAGE = (
    DamageError,
    EOFError,
    NotImplementedError,  # a version or a type that does not exist
    OSError,
    RecursionError,
    UnicodeDecodeError,  # in the name of a member or a column
    lzma.LZMAError,
    pa.ArrowException,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def is_the_systems(error: BaseException) -> bool:
    """Whether the disk failed, and not the file. A broken index can ask for an invalid seek."""
    return getattr(error, "errno", None) not in (None, 0, errno.EINVAL)


class Span(NamedTuple):
    """A stretch of a file, in what its format is cut by: bytes, row groups or members."""

    start: int
    stop: int | None  # None at the end of the file
    first_row: int
    size: int  # bytes, roughly


WHOLE = Span(0, None, 1, 0)


class Mark(NamedTuple):
    """A place between two records, where a span could start."""

    position: int
    rows_before: int
    bytes_before: int


def cut(marks: Iterable[Mark], size: int) -> list[Span]:
    """Spans of at least `size` bytes that cover a file whose last mark is its end."""
    starts, end = [Mark(0, 0, 0)], Mark(0, 0, 0)
    for end in marks:
        if end.bytes_before - starts[-1].bytes_before >= size:
            starts.append(end)
    if len(starts) > 1 and end.bytes_before - starts[-1].bytes_before < size / 4:
        starts.pop()
    return [
        Span(
            start.position,
            None if stop is end else stop.position,
            start.rows_before + 1,
            stop.bytes_before - start.bytes_before,
        )
        for start, stop in zip(starts, [*starts[1:], end], strict=True)
    ]
