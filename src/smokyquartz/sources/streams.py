"""A file's bytes as a stream of blocks: decompressed, and as UTF-8."""

import bz2
import codecs
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

from isal import igzip_lib

from smokyquartz.sources.records import DAMAGE, DamageError, is_the_systems

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 2**20
_FEED_BYTES = 2**16  # a decompressor copies what it leaves over, once for each small member

Blocks = Iterator[bytes]

# By their first bytes and not by name: browsers unpack a download and keep its name.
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
_CORRUPT: tuple[Any, ...] = (*DAMAGE, igzip_lib.IsalError, zstd.ZstdError)


def read_blocks(file: IO[bytes], length: int | None = None) -> Blocks:
    """The next `length` bytes, or all that are left."""
    left = sys.maxsize if length is None else length
    while left and (block := file.read(min(BLOCK_BYTES, left))):
        left -= len(block)
        yield block


def decompressor_for(head: bytes) -> Callable[[], Any] | None:
    return next((new for magic, new in _MAGICS if magic.match(head)), None)


def decompressed(blocks: Blocks, new_decompressor: Callable[[], Any]) -> Blocks:
    """Whole blocks. All that precedes damage is given before the error, to find the last row."""
    pieces: list[bytes] = []
    size = 0
    try:
        for piece in _pieces(blocks, new_decompressor):
            pieces.append(piece)
            size += len(piece)
            if size >= BLOCK_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
    except _CORRUPT as error:
        if is_the_systems(error):
            raise
        if size:
            yield b"".join(pieces)
        raise DamageError(str(error)) from error
    yield b"".join(pieces)


def _pieces(blocks: Blocks, new_decompressor: Callable[[], Any]) -> Blocks:
    member = None  # a file may be many streams end to end, with zeros between them
    for block in blocks:
        for start in range(0, len(block), _FEED_BYTES):
            data = block[start : start + _FEED_BYTES]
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
        raise DamageError("its compressed data ends too early")


def transcoded(blocks: Iterable[bytes], encoding: str) -> Blocks:
    """As UTF-8. What is not valid in `encoding` stays invalid, and so faults only its record."""
    try:
        for text in codecs.iterdecode(blocks, encoding, "surrogateescape"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError as error:
        raise DamageError(f"it is not {encoding} text. Check `encoding` (--encoding)") from error


class BlockFile(io.RawIOBase):
    """Blocks as a file, for libraries that want one."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._left = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count
