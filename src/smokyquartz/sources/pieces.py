"""Cut large files into pieces and pack small ones together, by their size alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from smokyquartz.recipe.reading import SourceReading
from smokyquartz.sources import hub
from smokyquartz.sources.content import Content
from smokyquartz.sources.files import File, Skipped, find_files
from smokyquartz.sources.formats import FORMATS, detect
from smokyquartz.sources.names import expansion
from smokyquartz.sources.records import DAMAGE, WHOLE, Span, cut
from smokyquartz.store.memo import Memo

_LEAST_BYTES = 4096  # what opening a file costs, in the time that this much text takes
INDEXED = ("parquet", "zip")  # all that can be cut without reading it, as a remote file must be


class Piece(NamedTuple):
    file: File
    span: Span


class Listing(NamedTuple):
    source: SourceReading  # with the format and the revision that the Hub gave
    files: list[File]
    skipped: Skipped


def list_source(source: SourceReading, folder: Path, memo: Memo) -> Listing:
    if source.hub:
        split = hub.find_split(source.hub, source, folder, memo)
        learnt = {"format": source.format or split.format, "revision": split.revision}
        return Listing(source.model_copy(update=learnt), split.files, {})
    paths = [source.path] if isinstance(source.path, str) else source.path or []
    return Listing(source, *find_files(paths, folder))


def whole(file: File) -> Span:
    return Span(0, None, 1, file.size * expansion(file.name))


def cut_file(file: File, source: SourceReading, size: int) -> list[Span]:
    """Spans of about `size` bytes, or the whole file where its format allows no other."""
    with file.open() as stream:
        try:
            content = Content(file.name, stream, stream.seekable(), WHOLE, source)
            name = detect(content) or "text"
            reachable = name in INDEXED or not file.is_remote
            marks = FORMATS[name].marks
            if marks and reachable and (content.random_access or name == "warc"):
                spans = cut(marks(content), size)
                return spans if spans[0].size else [whole(file)]
        except (*DAMAGE, MemoryError):
            pass  # reading it says what is wrong, and where
    return [whole(file)]


def weight(piece: Piece) -> int:
    return max(piece.span.size, _LEAST_BYTES)


def pack(pieces: Iterable[Piece], size: int) -> list[list[Piece]]:
    """Neighbours in groups of about `size` bytes."""
    groups: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if weight(piece) > 2 * room:
            groups.append([])
            room = size
        groups[-1].append(piece)
        room -= weight(piece)
    return groups
