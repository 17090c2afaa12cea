"""Detect each file's format, and read it with that format's reader.

`FORMATS` is the table of readers. `SourceReader` runs them, also on the members of archives, and
counts what became of every byte.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.recipe.data import SourceReadingConfig
from smokyquartz.core.store.files import SpillBuffer
from smokyquartz.data.readers import accounting, archives, tables, text_files, warc
from smokyquartz.data.readers.accounting import SkippedFile, add_bytes
from smokyquartz.data.readers.batches import RecordBatcher
from smokyquartz.data.readers.csv_files import CsvFraming
from smokyquartz.data.readers.fields import get_field, resolve_field
from smokyquartz.data.readers.files import SourceFile
from smokyquartz.data.readers.json_files import detect_json_framing, looks_like_json
from smokyquartz.data.readers.layouts import layout_matcher
from smokyquartz.data.readers.records import (
    DAMAGE_ERRORS,
    WHOLE_FILE,
    DamagedFileError,
    FileSpan,
    ReadStats,
    RecordChunk,
    RecordChunks,
    SizedRecords,
    SplitPoint,
    is_system_error,
    report_damage,
    unreadable,
)
from smokyquartz.data.readers.selection import file_type
from smokyquartz.data.readers.streams import Framing, InputFile, frame_split_points, read_frames
from smokyquartz.data.readers.summary import configured_fields
from smokyquartz.data.readers.tables import table_records

_SplitPointFinder = Callable[[InputFile], Iterator[SplitPoint]]

_MAGIC = re.compile(
    rb"(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\0|\xff\xff\xff\xff)|(?P<zip>PK\x03\x04)"
    rb"|(?P<warc>WARC/\d\.\d+\r?\n)|(?P<tar>.{257}ustar[\0 ][0 ][0\0])",
    re.DOTALL,
)
_MARKUP_START = re.compile(
    rb"\s*(<\?xml[^>]*>\s*)?"
    rb"((?P<doc>(<\w+>\s*)?<doc[ >])|(?P<html><!doctype html|<html)|(?P<dump><mediawiki ))",
    re.IGNORECASE,
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_OFFICE_SUFFIXES = (".pdf", ".docx", ".xlsx", ".pptx", ".odt", ".ods", ".epub")
_MIN_BOOK_BYTES = 20_000
_MAX_ARCHIVE_DEPTH = 4
_TABLE_FORMATS = ("parquet", "arrow")
_MARKUP_FORMATS = ("html", "warc")
_EMPTY = re.compile(rb"|\[\s*\]|\{\s*\}")
_PARTS_TITLE = "large text files, in parts"


class RecordFormat(NamedTuple):
    """A file format that holds records. Without `split_points`, one worker reads each file."""

    read: Callable[[InputFile], RecordChunks]
    split_points: _SplitPointFinder | None
    title: str | None = None  # shown in summaries, for a format whose records have no layout


class ArchiveFormat(NamedTuple):
    """A file format that holds other files."""

    members: Callable[[InputFile], archives.ArchiveMembers]
    split_points: _SplitPointFinder


def _framed(framing: Callable[[InputFile], Framing], title: str | None = None) -> RecordFormat:
    """Make a format from a function that builds a file's `Framing`."""
    return RecordFormat(
        lambda input_file: read_frames(input_file, framing(input_file)),
        lambda input_file: frame_split_points(input_file, framing(input_file)),
        title,
    )


FORMATS: dict[str, RecordFormat | ArchiveFormat] = {
    "json": _framed(detect_json_framing),
    "csv": _framed(partial(CsvFraming, delimiter=",")),
    "tsv": _framed(partial(CsvFraming, delimiter="\t")),
    "doc": _framed(text_files.DocTagFraming),
    "lines": _framed(text_files.LineFraming, "lines"),
    "paragraphs": _framed(text_files.ParagraphFraming, "paragraphs"),
    "text": RecordFormat(text_files.read_text, text_files.text_split_points, "text files"),
    "code": RecordFormat(
        partial(text_files.read_whole_file, text_files.code_record), None, "source files"
    ),
    "html": RecordFormat(partial(text_files.read_whole_file, text_files.html_record), None, "HTML"),
    "warc": RecordFormat(warc.read_warc, warc.warc_split_points, "WARC"),
    "parquet": RecordFormat(tables.read_parquet, tables.parquet_split_points),
    "arrow": RecordFormat(tables.read_arrow, tables.arrow_split_points),
    "zip": ArchiveFormat(archives.zip_members, archives.zip_split_points),
    "tar": ArchiveFormat(archives.tar_members, archives.tar_split_points),
}


def detect_format(input_file: InputFile) -> str | None:
    """Return the file's key in `FORMATS`, or None for an unknown binary format.

    Magic bytes decide first, then the `format` setting, then the suffix, then the start of the
    text.
    """
    if input_file.head.startswith(_LFS_POINTER):
        raise QuartzError(f"{input_file.name} is only a Git LFS pointer. Run `git lfs pull` first.")
    # Most office files are zips, whose XML would pass for text.
    if input_file.name.lower().endswith(_OFFICE_SUFFIXES):
        raise QuartzError(
            f"{input_file.name} is in a format that is not read. Convert it to text, HTML or CSV."
        )
    if magic := _MAGIC.match(input_file.head):
        return magic.lastgroup
    declared = input_file.source.format or file_type(input_file.name).format
    if declared:
        return (
            "code"
            if declared in ("text", "html") and input_file.source.kind == "code"
            else declared
        )
    head = input_file.text_head[input_file.text_start :]
    if b"\0" in head[:4096] and not input_file.name.lower().endswith(".txt"):
        return None
    if markup := _MARKUP_START.match(head):
        name = next(name for name, text in markup.groupdict().items() if text)
        if name == "dump":
            raise QuartzError(
                f"{input_file.name} is a dump in wiki markup. Run wikiextractor on it."
            )
        return name
    return "json" if looks_like_json(head) else "text"


class SourceReader:
    """Reads a source's files into `batcher`, and accounts for their bytes."""

    def __init__(self, name: str, source: SourceReadingConfig) -> None:
        self._name, self._source = name, source
        self.batcher = RecordBatcher(name, source.kind, source.max_record_bytes)
        self.account = accounting.sum_accounts()  # of all but the skipped files
        self.skipped: list[SkippedFile] = []
        self.damaged: dict[str, str] | None = {} if source.skip_damaged else None
        self.partial_stats: list[ReadStats] = []  # checked later, with the rest of their files
        self.unseen_fields = configured_fields(source)
        self.first_fields: list[str] = []

    @property
    def records(self) -> int:
        return self.account["records"]

    @property
    def at_limit(self) -> bool:
        return self.records == self._source.limit

    def read(
        self,
        file: SourceFile,
        stream: IO[bytes],
        span: FileSpan,
        unpacked: SpillBuffer | None = None,
    ) -> Iterator[None]:
        """Read one span of a file, yielding after each chunk so that a batch can be taken."""
        return self._read(file, stream, span, 0, unpacked)

    def pass_over(self, file: SourceFile) -> None:
        """Count a file that is not opened, because `limit` has been reached."""
        self.account["files"] += 1
        self._lose(accounting.BEYOND_LIMIT, file.size)

    def _read(
        self,
        file: SourceFile,
        stream: IO[bytes],
        span: FileSpan,
        depth: int,
        unpacked: SpillBuffer | None = None,
    ) -> Iterator[None]:
        """Read a file or a member, inside `depth` archives.

        An unknown format is an error if the user named the file, and is skipped otherwise.
        """
        stats, counted = ReadStats(file.name), self._files_counted
        input_file, claimed, next_row = None, 0, span.first_row
        try:
            seekable = depth == 0 and stream.seekable()
            input_file = InputFile(file.name, stream, seekable, span, self._source, unpacked)
            format_name = detect_format(input_file)
            if reason := _skip_reason(input_file, format_name, file.explicit):
                self.skipped.append(SkippedFile(file.name, reason, file.size))
                return
            assert format_name
            if isinstance(format_ := FORMATS[format_name], ArchiveFormat):
                yield from self._read_members(input_file, format_, depth)
            else:
                kind = _default_kind(input_file, format_name)
                for records in format_.read(input_file):
                    in_parts = format_name == "text" and next_row + len(records) > 2
                    title = _PARTS_TITLE if in_parts else format_.title
                    if format_name in _TABLE_FORMATS:
                        input_file.bytes_read += _chunk_bytes(records)
                    claimed += self.add(records, next_row, stats, kind, title, format_name)
                    next_row += len(records)
                    yield
                    if self.at_limit:
                        break
                self._check_stats(stats, input_file, format_name)
            stop = accounting.BEYOND_LIMIT if self.at_limit else None
        except MemoryError:
            raise QuartzError(
                f"There is not enough memory to read {file.name}. Use fewer --workers. If it is "
                "Parquet or Arrow, it may be damaged, or need saving again in smaller batches."
            ) from None
        except DAMAGE_ERRORS as error:
            if is_system_error(error):
                raise
            encoding = input_file.encoding if input_file else self._source.encoding
            self._handle_damage(file, stats, next_row, error, encoding)
            stop = accounting.DAMAGED
        is_untouched = counted == self._files_counted  # an archive counts as its members
        self.account["files"] += is_untouched and span.start == 0
        if input_file and (input_file.bytes_read or not is_untouched or not stop):
            self._close_account(file, input_file, claimed, stop)
        else:
            self._lose(accounting.DAMAGED, span.size if span.start or span.stop else file.size)

    @property
    def _files_counted(self) -> int:
        return self.account["files"] + len(self.skipped)

    def _close_account(
        self, file: SourceFile, input_file: InputFile, claimed: int, stop: str | None
    ) -> None:
        """Count a file's bytes that are in no record. `stop` is why it was not read to its end."""
        self.account["bytes"] += claimed + input_file.syntax_bytes
        add_bytes(self.account["overhead"], accounting.SYNTAX, input_file.syntax_bytes)
        rest = input_file.bytes_read - claimed - input_file.syntax_bytes
        rest += input_file.unread_bytes(file.size) if stop else 0
        self._lose(stop or accounting.UNEXPLAINED, rest)

    def _lose(self, reason: str, size: int) -> None:
        self.account["bytes"] += size
        add_bytes(self.account["lost"], reason, size)

    def _read_members(
        self, input_file: InputFile, archive: ArchiveFormat, depth: int
    ) -> Iterator[None]:
        if depth == _MAX_ARCHIVE_DEPTH:
            raise DamagedFileError(f"archives are nested more than {_MAX_ARCHIVE_DEPTH} deep")
        for member, size, content in archive.members(input_file):
            name = f"{input_file.name}!{member}"
            if isinstance(content, str):
                self.skipped.append(SkippedFile(name, content, size))
            else:
                file = SourceFile(name, "", size, explicit=False)
                yield from self._read(file, content, WHOLE_FILE, depth + 1)
            if self.at_limit:
                return

    def add(
        self,
        chunk: RecordChunk,
        first_row: int,
        stats: ReadStats,
        kind: str = "web",
        title: str | None = None,
        format_name: str | None = None,
    ) -> int:
        """Add a chunk to the batch, up to the source's `limit`. Return the input bytes it took.

        A `title` marks a format whose fields are fixed, so the source's field settings do not
        apply.
        """
        source, account = self._source, self.account
        records, text = stats.records, self.batcher.text_bytes
        if source.limit:
            chunk = _first_records(chunk, source.limit - self.records)
        if title:
            matcher = layout_matcher(None, None, None)
        else:
            matcher = layout_matcher(source.text, source.url, source.likes)
            self._track_configured_fields(chunk)
        if isinstance(chunk, list):
            is_utf8 = format_name == "json"
            self.batcher.add(chunk, first_row, stats, matcher, kind, title, is_utf8)
        elif len(chunk):
            self.batcher.add_table(chunk, first_row, stats, matcher)
        size, text = _chunk_bytes(chunk), self.batcher.text_bytes - text
        account["records"] += stats.records - records
        account["text"] += text
        rest = size - text
        for row, rule in stats.new_errors:
            add_bytes(account["lost"], rule, lost := _record_bytes(chunk, row - first_row))
            rest -= lost
        stats.new_errors.clear()
        overhead = accounting.MARKUP if format_name in _MARKUP_FORMATS else accounting.SYNTAX
        add_bytes(account["overhead"], overhead, max(rest, 0))
        account["added"] += max(-rest, 0)
        return size

    def _track_configured_fields(self, chunk: RecordChunk) -> None:
        if not self.unseen_fields:
            return
        for record in chunk if isinstance(chunk, list) else table_records(chunk):
            if isinstance(record, dict) and self.unseen_fields:
                self.first_fields = self.first_fields or list(map(str, record))
                self.unseen_fields = [n for n in self.unseen_fields if not _has_field(record, n)]

    def _handle_damage(
        self, file: SourceFile, stats: ReadStats, row: int, error: BaseException, encoding: str
    ) -> None:
        where = f"after row {row - 1}" if row > 1 else "before its first row"
        damage = f"is damaged {where}: {str(error).strip().rstrip('.')}."
        if file.parts:
            damage += f" It is joined from {len(file.parts)} parts: is a later one missing?"
        problem = stats.find_problem(encoding)  # the likelier cause, if there is one
        report_damage(self._name, stats.name, problem or damage, self.damaged)
        # One row in `removed/` stands for all that is lost.
        self.add([unreadable(damage)], row, stats)

    def _check_stats(self, stats: ReadStats, input_file: InputFile, format_name: str) -> None:
        """Report a file with too few readable records, or defer that if only a span was read."""
        problem, span = stats.find_problem(input_file.encoding), input_file.span
        # A file of no rows in these formats still has a valid header, so nothing was misread.
        if not stats.records and format_name not in (*_TABLE_FORMATS, "warc"):
            problem = "has no record."
        elif problem and format_name == "json" and not file_type(stats.name).format:
            problem += " If it is plain text and not JSON, set `format` (--format) to text."
        # A mistyped field should not take a pass over the whole file to show.
        starts_unreadable = span.start == 0 and stats.unreadable == stats.records
        if (span.start or span.stop) and not starts_unreadable:
            self.partial_stats.append(stats)
        elif problem:
            report_damage(self._name, stats.name, problem, self.damaged)


def _skip_reason(input_file: InputFile, format_name: str | None, explicit: bool) -> str | None:
    """Return the reason to skip a file that only its content shows, or None."""
    if not format_name:
        if explicit:
            raise DamagedFileError("it is not text in its `encoding`, nor in a known format")
        return accounting.UNKNOWN_TYPE
    if len(input_file.head) > 1024 or format_name in ("text", "code", "html"):
        return None  # in these formats an empty file is an empty document
    if input_file.head and format_name in (*_TABLE_FORMATS, "zip", "tar"):
        return None
    text = input_file.text_head[input_file.text_start :].strip()
    is_empty = bool(_EMPTY.fullmatch(text))
    if format_name in ("csv", "tsv") and len(text.splitlines()) == 1:  # is it only the header?
        names = re.split(r'[",;|\t]+', text.decode("utf-8", "replace").lower())
        is_empty = input_file.matcher.has_text(dict.fromkeys(names, ""))
    return accounting.EMPTY if is_empty else None


def _default_kind(input_file: InputFile, format_name: str) -> str:
    """Return the document kind for records whose layout does not set one."""
    if format_name not in ("text", "code"):
        return "web"
    is_book = len(input_file.head) >= _MIN_BOOK_BYTES or b"Project Gutenberg" in input_file.head
    return file_type(input_file.name).kind or ("book" if is_book else "web")


def _chunk_bytes(chunk: RecordChunk) -> int:
    """Return the input bytes of a chunk. Records that come from no file have none."""
    if isinstance(chunk, list):
        return sum(chunk.sizes) if isinstance(chunk, SizedRecords) else 0
    return int(chunk.nbytes)


def _record_bytes(chunk: RecordChunk, index: int) -> int:
    if isinstance(chunk, list):
        return chunk.sizes[index] if isinstance(chunk, SizedRecords) else 0
    # Each slice would count a whole dictionary.
    return sum(
        (column.dictionary_decode() if hasattr(column, "indices") else column).nbytes
        for column in chunk.slice(index, 1).columns
    )


def _first_records(chunk: RecordChunk, count: int) -> RecordChunk:
    if isinstance(chunk, list):  # blank lines do not count as records
        indices = [index for index, record in enumerate(chunk) if record is not None]
        if count >= len(indices):
            return chunk
        sizes = chunk.sizes if isinstance(chunk, SizedRecords) else [0] * len(chunk)
        return SizedRecords(chunk[: indices[count]], sizes[: indices[count]])
    return chunk[:count]


def _has_field(record: dict[str, object], name: str) -> bool:
    path = resolve_field(name, tuple(record))
    return path is not None and (len(path) == 1 or get_field(record, path) is not None)
