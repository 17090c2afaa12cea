"""The types that all format readers share: records, read errors, file spans and read counts."""

import errno
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.serialization import Serializer
from smokyquartz.core.store.facts import Json

_MAX_UNREADABLE_SHARE = 0.05
_MAX_UNREADABLE = 10
READ_STATS_FORMAT = Serializer(["name", "records", "unreadable", "undecodable", "first_fault"])
SKIP_DAMAGED_HINT = "To go on with what can be read, set `skip_damaged = true` (--skip-damaged)."


class ReadError(NamedTuple):
    """A value, not an exception, that takes the place of a record that yields no document."""

    rule: str  # the name under which the record is listed in `removed/`
    reason: str


def unreadable(reason: str) -> ReadError:
    return ReadError("unreadable", reason)


UNDECODABLE = unreadable("its bytes are not in the source's encoding")
TOO_LARGE = ReadError("too_large", "it is larger than `max_record_mb`")

# A record's fields, an error, or None for a blank line, which has a row number but is no record.
# A table's long strings stay as UTF-8 bytes, which saves decoding them only to encode them again.
RawRecord = Json | ReadError | None


class MainText(bytes):
    """A page's main text as a field's value, with the whole text from which it was cut.

    As a document's text it is replaced by the whole, so that cleaning logs the cuts as an edit.
    """

    whole: bytes
    cuts: list[tuple[int, int]]


class SizedRecords(list[RawRecord]):
    """Records, with the number of the file's bytes that each one was made of."""

    def __init__(self, records: Iterable[RawRecord], sizes: Sequence[int]) -> None:
        super().__init__(records)
        self.sizes = sizes


RecordChunk: TypeAlias = list[RawRecord] | pa.RecordBatch
RecordChunks = Iterator[RecordChunk]


class DamagedFileError(Exception):
    """The rest of a file cannot be read."""


# Everything that this package or a library raises for a corrupt file.
DAMAGE_ERRORS = (
    DamagedFileError,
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


def is_system_error(error: BaseException) -> bool:
    """Tell whether the disk failed, as opposed to the file being corrupt.

    EINVAL does not count, because a corrupt index can ask for an invalid seek.
    """
    return getattr(error, "errno", None) not in (None, 0, errno.EINVAL)


class FileSpan(NamedTuple):
    """A range of a file, in the unit that its format is split by: bytes, row groups or members."""

    start: int
    stop: int | None  # None at the end of the file
    first_row: int
    size: int  # approximate bytes of text
    is_unpacked: bool = False  # whether its bytes count after decompression, and not as stored


WHOLE_FILE = FileSpan(0, None, 1, 0)


class SplitPoint(NamedTuple):
    """A boundary between two records, where a span could start."""

    position: int
    rows_before: int
    bytes_before: int


def spans_from_split_points(points: Iterable[SplitPoint], size: int) -> Iterator[FileSpan]:
    """Cover a file with spans of about `size` bytes. The last point must be the file's end.

    A span is yielded once a quarter of the next is known, so that the last one is never short.
    """
    start = end = SplitPoint(0, 0, 0)
    cut: SplitPoint | None = None
    for end in points:
        if cut and end.bytes_before - cut.bytes_before >= size / 4:
            length = cut.bytes_before - start.bytes_before
            yield FileSpan(start.position, cut.position, start.rows_before + 1, length)
            start, cut = cut, None
        if not cut and end.bytes_before - start.bytes_before >= size:
            cut = end
    length = end.bytes_before - start.bytes_before
    yield FileSpan(start.position, None, start.rows_before + 1, length)


@dataclass
class ReadStats:
    """Counts of the records and the read errors in one file, or in one span of it."""

    name: str
    records: int = 0
    unreadable: int = 0
    undecodable: int = 0
    first_fault: str = ""

    def __post_init__(self) -> None:
        # The rows and rules whose bytes are not yet counted.
        self.new_errors: list[tuple[int, str]] = []

    def count_error(self, row: int, error: ReadError) -> None:
        self.new_errors.append((row, error.rule))
        if error.rule == "unreadable":
            self.unreadable += 1
            self.undecodable += error is UNDECODABLE
            self.first_fault = self.first_fault or f"row {row}: {error.reason}"

    def merge(self, later: "ReadStats") -> None:
        """Add the counts of a later span of the same file."""
        self.records += later.records
        self.unreadable += later.unreadable
        self.undecodable += later.undecodable
        self.first_fault = self.first_fault or later.first_fault

    def find_problem(self, encoding: str) -> str | None:
        """Describe why too little was readable to continue, or return None if enough was.

        The text continues a sentence that starts with the file's name.
        """
        allowed = _MAX_UNREADABLE_SHARE * self.records
        none_readable = 0 < self.unreadable == self.records
        # One undecodable record among good ones is damage. More suggest another encoding.
        if self.undecodable > (0 if none_readable else max(allowed, 1)):
            return (
                f"is not {encoding} text. Set `encoding` (--encoding): gb18030 for most Chinese "
                "files, big5 for Traditional, utf-16 or cp1252 for some from Windows, or else "
                "utf-8. It applies to a whole source, so read files in different encodings as "
                "different sources."
            )
        if none_readable:
            return f"has no readable record. At {self.first_fault}."
        if self.unreadable > max(allowed, _MAX_UNREADABLE):
            return (
                f"has {self.unreadable:,} unreadable records among {self.records:,}. "
                f"The first is {self.first_fault}."
            )
        return None


def report_damage(source: str, name: str, problem: str, damaged: dict[str, str] | None) -> None:
    """Raise an error about a file, or add it to `damaged` if the source has `skip_damaged`."""
    if damaged is None:
        raise QuartzError(f"In the source '{source}', {name} {problem} {SKIP_DAMAGED_HINT}")
    damaged.setdefault(name, problem)
