"""Stream a file as blocks of bytes: decompress it, transcode it to UTF-8, and cut it into frames.

A frame is the bytes of one record. Each text format supplies a `Framing` that finds and parses its
frames, and `read_frames` drives it.
"""

import bz2
import codecs
import io
import lzma
import re
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import IO, Any

import numpy as np
from isal import igzip_lib
from numpy.typing import NDArray
from w3lib.encoding import html_body_declared_encoding

from smokyquartz.core.recipe.data import SourceReadingConfig
from smokyquartz.core.store.files import SpillBuffer
from smokyquartz.core.text.kernel import Offsets
from smokyquartz.data.readers.layouts import LayoutMatcher, layout_matcher
from smokyquartz.data.readers.records import (
    DAMAGE_ERRORS,
    TOO_LARGE,
    DamagedFileError,
    FileSpan,
    RawRecord,
    RecordChunks,
    SizedRecords,
    SplitPoint,
    is_system_error,
)
from smokyquartz.data.readers.selection import file_type

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 2**20
_FEED_BYTES = 2**16  # small, since a decompressor copies its unused input after each member

ByteBlocks = Iterator[bytes]

# Compression is detected by magic bytes, because browsers unpack a download and keep its name.
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        zstd.ZstdDecompressor,
        options={zstd.DecompressionParameter.window_log_max: 31},  # for `zstd --long`
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
}
_MAGICS = [(re.compile(magic), new) for magic, new in _DECOMPRESSORS.items()]
_DECOMPRESSION_ERRORS: tuple[Any, ...] = (*DAMAGE_ERRORS, igzip_lib.IsalError, zstd.ZstdError)
# UTF-32's little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-8": (BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_MARKUP = re.compile(rb"\s*<(\?xml|!doctype html|html)", re.IGNORECASE)
_END_OF_FILE = b"\n\n"  # is added to end a file's last line and paragraph

# Where each frame of a block ends, and whether it is a record or only a separator between records.
FrameEnds = tuple[Offsets, NDArray[np.bool_]]


def read_blocks(file: IO[bytes], length: int | None = None) -> ByteBlocks:
    """Yield the next `length` bytes in blocks, or all that are left if it is None."""
    remaining = sys.maxsize if length is None else length
    while remaining and (block := file.read(min(BLOCK_BYTES, remaining))):
        remaining -= len(block)
        yield block


def slice_blocks(blocks: Iterable[bytes], start: int, stop: int | None) -> ByteBlocks:
    """Yield the bytes from `start` to `stop` of the blocks, counted as if they were joined."""
    position = 0
    for block in blocks:
        if position + len(block) > start:
            yield block[max(start - position, 0) : stop and stop - position]
        position += len(block)
        if stop and position >= stop:
            return


class BlockFile(io.RawIOBase):
    """A readable file over an iterator of blocks, for libraries that need a file object."""

    def __init__(self, blocks: ByteBlocks) -> None:
        self._blocks, self._unread = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count


class InputFile:
    """One span of an open file, which can be read once.

    `head` is the file's first block after decompression, from which the format is detected.
    `bytes_read` is measured on the stream, and the format's reader says what each byte was: part
    of a record, by `SizedRecords`, or else `syntax_bytes`. `unpacked` has the span's bytes, if they
    have been decompressed already.
    """

    def __init__(
        self,
        name: str,
        file: IO[bytes],
        seekable: bool,
        span: FileSpan,
        source: SourceReadingConfig,
        unpacked: SpillBuffer | None = None,
    ) -> None:
        self.name, self.file, self.span, self.source = name, file, span, source
        self._unpacked = unpacked
        self.max_record_bytes = source.max_record_bytes
        self.matcher: LayoutMatcher = layout_matcher(source.text, source.url, source.likes)
        self.bytes_read = self.syntax_bytes = self._unpacked_from = 0
        raw_blocks = read_blocks(file)
        # Every shard of a Parquet file reads its head, and only for the magic number.
        first = file.read(_FEED_BYTES if name.endswith(".parquet") else BLOCK_BYTES)
        self._decompressor = _detect_decompressor(first)
        self.is_compressed = bool(self._decompressor)
        self.random_access = seekable and not self.is_compressed
        self._rest = self._decompressed(chain([first], raw_blocks))
        self.head = next(self._rest)

    def _decompressed(self, raw_blocks: ByteBlocks) -> ByteBlocks:
        if not self._decompressor:
            return raw_blocks
        return _decompress(self._feed(raw_blocks), self._decompressor)

    def _feed(self, raw_blocks: ByteBlocks) -> ByteBlocks:
        for block in raw_blocks:
            for start in range(0, len(block), _FEED_BYTES):
                self._unpacked_from += len(piece := block[start : start + _FEED_BYTES])
                yield piece

    @property
    def stored_position(self) -> int:
        """How many of the stored bytes of a whole file have been taken in."""
        return self._unpacked_from if self._decompressor else self.file.tell()

    def unread_bytes(self, file_size: int) -> int:
        """Count the span's bytes that were not reached: as stored, unless its size is known."""
        is_read_from_start = not self.span.start or (self.span.is_unpacked and not self._unpacked)
        if is_read_from_start and self.span.stop is None:
            return max(file_size - self.stored_position, 0)
        return max(self.span.size - self.bytes_read, 0)

    @cached_property
    def encoding(self) -> str:
        """The encoding that a byte order mark or a `charset` declares, or else the source's."""
        for encoding, marks in _BYTE_ORDER_MARKS.items():
            if self.head.startswith(marks):
                return encoding
        is_html = (self.source.format or file_type(self.name).format) == "html"
        if (is_html or _MARKUP.match(self.head)) and (
            declared := html_body_declared_encoding(self.head)
        ):
            # A page that is saved again, in UTF-8 or in `encoding`, often keeps its old tag.
            is_ascii = self.head.isascii() and not declared.startswith(("utf-16", "utf-32"))
            for encoding in [declared] if is_ascii else ["utf-8", declared]:
                if _starts_as(self.head, encoding):
                    return encoding
        return self.source.encoding

    def _as_utf8(self, blocks: ByteBlocks) -> ByteBlocks:
        return blocks if self.encoding == "utf-8" else _transcode(blocks, self.encoding)

    @cached_property
    def text_head(self) -> bytes:
        """The first block as UTF-8."""
        return next(self._as_utf8(iter([self.head])), b"")

    @property
    def text_start(self) -> int:
        """The offset in `text_head` just after any byte order mark."""
        return len(BOM_UTF8) if self.text_head.startswith(BOM_UTF8) else 0

    def blocks(self) -> ByteBlocks:
        """Return the decompressed blocks of the span, which must be measured in bytes."""
        start, stop = self.span.start, self.span.stop
        if self._unpacked:
            return self._unpacked.read()
        if start == 0 and stop is None:
            return chain([self.head], self._rest)
        if self.span.is_unpacked:
            return slice_blocks(chain([self.head], self._rest), start, stop)
        self.file.seek(start)
        return self._decompressed(read_blocks(self.file, stop and stop - start))

    def text_blocks(self, start: int) -> ByteBlocks:
        """Return the span as UTF-8. A file's first span begins at offset `start` of `text_head`."""
        blocks = self.counted(self._as_utf8(self.blocks()))
        if self.span.start:
            return blocks
        first = next(blocks, b"")
        self.syntax_bytes += min(start, len(first))
        return chain([first[start:]], blocks)

    def copy_blocks(self, keep: Callable[[bytes], None]) -> None:
        """Pass the head to `keep`, and each later block when it is read."""

        def copied(block: bytes) -> bytes:
            keep(block)
            return block

        keep(self.head)
        self._rest = map(copied, self._rest)

    def counted(self, blocks: ByteBlocks) -> ByteBlocks:
        """Pass blocks on, and add them to `bytes_read`."""
        for block in blocks:
            self.bytes_read += len(block)
            yield block

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Provide the whole file with random access, for formats whose index is at the end.

        A compressed or unseekable file is first copied to a temporary file.
        """
        if self.random_access:
            yield self.file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(BlockFile(self.blocks()), copy)
                yield copy


class Framing(ABC):
    """Finds and parses the records of a text format in which they follow one another.

    A new instance can start after a record, which lets a file be split across workers.
    """

    start: int  # where the first record is, in `InputFile.text_head`

    @abstractmethod
    def find_ends(self, block: bytes) -> FrameEnds:
        """Return the offsets at which frames end in `block`. Blocks are passed in order."""

    @abstractmethod
    def parse(self, data: bytes, starts: Offsets, ends: Offsets) -> list[RawRecord]:
        """Parse each frame `data[start:end]` into a record."""

    def find_last_ends(self) -> FrameEnds:
        """Like `find_ends`, for the line breaks that are added at the end of the file."""
        return self.find_ends(_END_OF_FILE)

    def can_restart(self, block: bytes, ends: Offsets) -> NDArray[np.bool_]:
        """Tell at which of these `ends` a new instance would be in the same state as this one."""
        return np.ones(len(ends), np.bool_)

    def is_truncated(self, tail: bytes) -> bool:
        """Tell whether the file ends too early, given the `tail` after its last frame."""
        return bool(tail.strip())


def read_frames(
    input_file: InputFile, framing: Framing, blocks: ByteBlocks | None = None
) -> RecordChunks:
    """Yield the records of each block. A record past the size limit is never held in memory.

    `blocks` are the file's `text_blocks`, if the caller has already begun to read them.
    """
    pending: list[bytes] = []  # the start of the next frame, unless that is already too large
    pending_size, limit = 0, input_file.max_record_bytes
    ends_file = input_file.span.stop is None
    for text in chain(blocks or input_file.text_blocks(framing.start), [None] * ends_file):
        block, size = (_END_OF_FILE, 0) if text is None else (text, len(text))
        ends, is_row = framing.find_last_ends() if text is None else framing.find_ends(block)
        if not len(ends):
            pending_size += size
            pending = [*pending, block] if pending_size <= limit else [b"?"]
            continue
        sizes = np.diff(np.minimum(ends, size), prepend=-pending_size)
        input_file.syntax_bytes += int(sizes[~is_row].sum())
        too_large, pending_size = sizes[is_row] > limit, max(size - int(ends[-1]), 0)
        data = b"".join([*pending, block])
        ends += len(data) - len(block)
        starts = np.concatenate([[0], ends[:-1]])
        pending = [data[ends[-1] :]]
        records = framing.parse(data, starts[is_row][~too_large], ends[is_row][~too_large])
        for index in np.flatnonzero(too_large):
            records.insert(index, TOO_LARGE)
        yield SizedRecords(records, sizes[is_row].tolist())
    if not ends_file:
        return  # such a span ends with a frame, so any rest is counted as unexplained
    if framing.is_truncated(b"".join(pending)):
        raise DamagedFileError("it ends in the middle of a record, or a quote is never closed")
    input_file.syntax_bytes += pending_size


def frame_split_points(input_file: InputFile, framing: Framing) -> Iterator[SplitPoint]:
    """Yield a split point near the end of each block, without parsing any record."""
    if input_file.encoding != "utf-8":  # offsets in the text are then not file offsets
        return
    position, rows = framing.start, 0
    for block in input_file.text_blocks(framing.start):
        ends, is_row = framing.find_ends(block)
        row_ends = ends[is_row]
        for last in np.flatnonzero(framing.can_restart(block, row_ends))[-1:].tolist():
            end = position + int(row_ends[last])
            yield SplitPoint(end, rows + last + 1, end)
        position, rows = position + len(block), rows + len(row_ends)
    yield SplitPoint(position, rows, position)


def slice_frames(data: bytes, starts: Offsets, ends: Offsets) -> list[bytes]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def decode_text(data: bytes) -> str | None:
    """Decode UTF-8 and convert line ends to LF. Return None if the bytes are invalid."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def find_line_ends(block: bytes) -> FrameEnds:
    """Find the end of each line. Only a line feed ends one: U+2028 and its like are text."""
    ends = [0]
    while end := block.find(b"\n", ends[-1]) + 1:  # on long lines, several times NumPy's speed
        ends.append(end)
    return np.array(ends[1:], np.int64), np.ones(len(ends) - 1, np.bool_)


def _detect_decompressor(head: bytes) -> Callable[[], Any] | None:
    return next((new for magic, new in _MAGICS if magic.match(head)), None)


def _decompress(blocks: ByteBlocks, new_decompressor: Callable[[], Any]) -> ByteBlocks:
    """Yield the decompressed data in blocks of `BLOCK_BYTES`, as a plain file is read.

    Split points follow the blocks, so those must not depend on the library. The data before any
    corruption is yielded before the error is raised, so that the message names the last good row.
    """
    pieces: list[bytes] = []
    size = 0
    try:
        for piece in _decompress_members(blocks, new_decompressor):
            pieces.append(piece[: (room := BLOCK_BYTES - size)])
            size += len(piece)
            if size >= BLOCK_BYTES:
                yield b"".join(pieces)
                pieces, size = [piece[room:]], size - BLOCK_BYTES
    except _DECOMPRESSION_ERRORS as error:
        if is_system_error(error):
            raise
        if size:
            yield b"".join(pieces)
        raise DamagedFileError(str(error)) from error
    yield b"".join(pieces)


def _decompress_members(blocks: ByteBlocks, new_decompressor: Callable[[], Any]) -> ByteBlocks:
    member = None  # a file may be many streams end to end, with zeros between them
    for block in blocks:
        data = block
        while member or (data := data.lstrip(b"\0")):
            member = member or new_decompressor()
            yield member.decompress(data, BLOCK_BYTES)
            if member.eof:
                data, member = member.unused_data, None
            elif member.needs_input:
                break
            else:
                data = b""
    if member:
        raise DamagedFileError("its compressed data ends too early")


def _starts_as(head: bytes, encoding: str) -> bool:
    """Tell whether the start of a file, which may end inside a character, is in an encoding."""
    try:
        codecs.getincrementaldecoder(encoding)().decode(head)
    except (UnicodeError, LookupError):
        return False
    return True


def _transcode(blocks: Iterable[bytes], encoding: str) -> ByteBlocks:
    """Convert blocks to UTF-8. Invalid bytes stay invalid, so that only their own record fails."""
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogateescape"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError as error:
        raise DamagedFileError(
            f"it is not {encoding} text. Check `encoding` (--encoding)"
        ) from error
