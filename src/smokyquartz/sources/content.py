"""An open file, with its first bytes at hand so that its format can be told."""

import shutil
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import IO

from smokyquartz.recipe.reading import SourceReading
from smokyquartz.sources.layouts import Layouts, layouts_for
from smokyquartz.sources.records import Span
from smokyquartz.sources.streams import (
    BlockFile,
    Blocks,
    decompressed,
    decompressor_for,
    read_blocks,
    transcoded,
)


class Content:
    """One span of one file, which can be read once."""

    def __init__(
        self, name: str, file: IO[bytes], seekable: bool, span: Span, source: SourceReading
    ) -> None:
        self.name, self.file, self.span, self.source = name, file, span, source
        self.record_limit = source.max_record_bytes
        self.layouts: Layouts = layouts_for(source.text, source.url, source.likes)
        stored = read_blocks(file)
        first = next(stored, b"")
        self._decompressor = decompressor_for(first)
        self.random_access = seekable and not self._decompressor
        self._rest = self._unpacked(chain([first], stored))
        self.head = next(self._rest)

    def _unpacked(self, stored: Blocks) -> Blocks:
        return decompressed(stored, self._decompressor) if self._decompressor else stored

    def _as_utf8(self, blocks: Blocks) -> Blocks:
        encoding = self.source.encoding
        return blocks if encoding == "utf-8" else transcoded(blocks, encoding)

    @cached_property
    def text_head(self) -> bytes:
        return next(self._as_utf8(iter([self.head])), b"")

    @property
    def text_start(self) -> int:
        return len(BOM_UTF8) if self.text_head.startswith(BOM_UTF8) else 0

    def blocks(self) -> Blocks:
        """The bytes of a span that is measured in bytes."""
        start, stop = self.span.start, self.span.stop
        if start == 0 and stop is None:
            return chain([self.head], self._rest)
        self.file.seek(start)
        return self._unpacked(read_blocks(self.file, stop and stop - start))

    def text_blocks(self, start: int) -> Blocks:
        """The same as UTF-8, less what lies before `start`, a place in `text_head`."""
        blocks = self._as_utf8(self.blocks())
        return blocks if self.span.start else chain([next(blocks, b"")[start:]], blocks)

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The whole file, for formats whose index is at the end: if need be, a copy on disk."""
        if self.random_access:
            yield self.file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(BlockFile(self.blocks()), copy)
                yield copy
