"""Read WARC and WET web crawls. Each response, resource or conversion is a record."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fastwarc.warc import ArchiveIterator, WarcRecord
from w3lib.encoding import html_to_unicode

from smokyquartz.data.readers.records import (
    TOO_LARGE,
    DamagedFileError,
    RawRecord,
    ReadError,
    RecordChunks,
    SizedRecords,
    SplitPoint,
    unreadable,
)
from smokyquartz.data.readers.streams import BLOCK_BYTES, InputFile
from smokyquartz.data.readers.text_files import html_record

_DOCUMENT_TYPES = ("response", "resource", "conversion")
_NOT_A_PAGE = ReadError("not_a_page", "it is an error, a redirect, or neither HTML nor text")
_HEADER = re.compile(rb"\s*(WARC/\d\.\d+\r?\n(?:[^\r\n][^\n]*\n)+\r?\n)")
_FIELD = re.compile(r"\n([\w-]+):[ \t]*([^\r\n]*)")
_NEXT_RECORD = re.compile(rb"(?:\A\s*|\n\r?\n)(?=WARC/\d\.\d+\r?\n)")
_RECORD_BOUNDARY = re.compile(rb"\s*(WARC/\d|\Z)")
_LOOK_AHEAD = 2**16
_META_FIELDS = {"warc-target-uri": "url", "warc-date": "date", "warc-record-id": "id"}


class _WarcEntry(NamedTuple):
    fields: dict[str, str]
    header: bytes
    body: bytes | None  # None if it is too large
    size: int  # in the file, with the blank lines before it


def read_warc(input_file: InputFile) -> RecordChunks:
    """Yield a crawl's records in chunks. Those before any damage are yielded before the error."""
    records, sizes, size = list[RawRecord](), list[int](), 0
    try:
        for entry in _read_entries(input_file):
            if entry.fields.get("warc-type") in _DOCUMENT_TYPES:
                records.append(_entry_record(entry, input_file.max_record_bytes))
                sizes.append(entry.size)
                size += entry.size
            else:
                input_file.syntax_bytes += entry.size
            if size >= BLOCK_BYTES:
                yield SizedRecords(records, sizes)
                records, sizes, size = [], [], 0
    except DamagedFileError:
        yield SizedRecords(records, sizes)
        raise
    yield SizedRecords(records, sizes)


def warc_split_points(input_file: InputFile) -> Iterator[SplitPoint]:
    """Yield the start of each entry.

    A compressed crawl can be split too, if each entry is its own gzip member, as is customary.
    """
    input_file.file.seek(0)
    rows = size = 0
    position = -1
    for record in ArchiveIterator(input_file.file, parse_http=False):
        if record.stream_pos <= position:
            raise DamagedFileError("its records are not compressed one by one")
        position = record.stream_pos
        yield SplitPoint(position, rows, size)
        rows += record.headers.get("WARC-Type") in _DOCUMENT_TYPES
        size += record.content_length
    yield SplitPoint(input_file.file.tell(), rows, size)


def stream_split_points(input_file: InputFile) -> Iterator[SplitPoint]:
    """Yield the end of each entry after decompression, for a crawl compressed as one stream."""
    rows = position = 0
    for entry in _read_entries(input_file):
        rows += entry.fields.get("warc-type") in _DOCUMENT_TYPES
        position += entry.size
        # An entry with a wrong length ends at the next header, which must be in its span too.
        if entry.body is not None and len(entry.body) == int(entry.fields["content-length"]):
            yield SplitPoint(position, rows, position)
    yield SplitPoint(input_file.bytes_read, rows, input_file.bytes_read)


def _read_entries(input_file: InputFile) -> Iterator[_WarcEntry]:
    """Split a stream into WARC entries, searching for the next header where a length is wrong.

    FastWARC is not used here, because it loses records once a tool has changed the line ends
    without updating the lengths.
    """
    blocks, limit = input_file.counted(input_file.blocks()), input_file.max_record_bytes
    buffer = bytearray()
    damage: list[DamagedFileError] = []

    def fill(size: int) -> bool:
        try:
            while len(buffer) < size and (block := next(blocks, None)) is not None:
                buffer.extend(block)
        except DamagedFileError as error:  # the whole records before it are still good
            damage.append(error)
        return len(buffer) >= size

    while fill(_LOOK_AHEAD) or buffer.strip():
        match = _HEADER.match(buffer)
        header = bytes(match[1]) if match else b""
        fields = {k.lower(): v for k, v in _FIELD.findall(header.decode("utf-8", "replace"))}
        if not match or not fields.get("content-length", "").isdecimal():
            raise DamagedFileError("a record's header is broken")
        size = match.end()
        del buffer[:size]
        length = int(fields["content-length"])
        too_large = length > limit
        while too_large and length > BLOCK_BYTES and fill(BLOCK_BYTES):
            del buffer[:BLOCK_BYTES]
            length, size = length - BLOCK_BYTES, size + BLOCK_BYTES
        ends_file = not fill(length + _LOOK_AHEAD)
        if length > len(buffer) or not _RECORD_BOUNDARY.match(buffer, length):
            if following := _NEXT_RECORD.search(buffer):
                length = following.start()
            elif ends_file and length <= len(buffer):
                length = len(buffer)
            else:
                raise DamagedFileError("a record is not as long as its header says")
        yield _WarcEntry(
            fields, header, None if too_large else bytes(buffer[:length]), size + length
        )
        del buffer[:length]
    if damage:
        raise damage[0]
    input_file.syntax_bytes += len(buffer)


def _entry_record(entry: _WarcEntry, limit: int) -> RawRecord:
    """Decode an entry's HTTP response or body, and extract its text."""
    if (body := entry.body) is None:
        return TOO_LARGE
    media_type, content_type = entry.fields.get("content-type", ""), "text/plain; charset=utf-8"
    if media_type.startswith("application/http"):
        try:
            response = WarcRecord.from_bytes(entry.header + body)
            response.parse_http(auto_decode="all", quirks_mode=True)
            body = response.reader.read(limit + 1)
        except (OSError, ValueError):
            return unreadable("its HTTP response is broken")
        if len(body) > limit:
            return TOO_LARGE
        if response.http_headers is None or response.http_headers.status_code != 200:
            return _NOT_A_PAGE
        media_type = (response.http_content_type or "text/html").lower()
        content_type = response.http_headers.get("Content-Type") or ""
    if "html" not in media_type and not media_type.startswith("text/plain"):
        return _NOT_A_PAGE
    # A crawl mixes encodings, so each page is decoded by its own charset, not by `encoding`.
    _, text = html_to_unicode(content_type, body)
    meta = {
        name: entry.fields[key].strip("<>")
        for key, name in _META_FIELDS.items()
        if key in entry.fields
    }
    record = html_record(text) if "html" in media_type else {"text": text.strip()}
    return record if isinstance(record, ReadError) else meta | record
