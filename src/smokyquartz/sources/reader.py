"""Read files of any format, and those inside them, keeping count of what could not be read."""

from collections.abc import Iterator
from typing import IO

from smokyquartz.errors import QuartzError
from smokyquartz.recipe.reading import SourceReading
from smokyquartz.sources.batches import Batcher
from smokyquartz.sources.content import Content
from smokyquartz.sources.fields import lookup, names_in, resolve
from smokyquartz.sources.files import Skipped
from smokyquartz.sources.formats import FORMATS, Archive, default_kind, detect
from smokyquartz.sources.layouts import layouts_for
from smokyquartz.sources.names import file_type
from smokyquartz.sources.records import (
    DAMAGE,
    WHOLE,
    Chunk,
    DamageError,
    Span,
    is_the_systems,
    unreadable,
)
from smokyquartz.sources.tables import table_records
from smokyquartz.sources.tally import Tally, stop_or_note

_DEEPEST_ARCHIVE = 4
_MAY_BE_EMPTY = ("parquet", "arrow", "warc")  # unlike a failed download, they say that they are


def named_fields(source: SourceReading) -> list[str]:
    settings = filter(None, [source.text, source.url, source.likes])
    return [name for setting in settings for name in names_in(setting)]


class Reader:
    """Fills `batcher`. Its methods yield after each chunk, for the caller to take a batch."""

    def __init__(self, name: str, source: SourceReading) -> None:
        self._name, self._source = name, source
        self.batcher = Batcher(name, source.kind, source.max_record_bytes)
        self.records = 0
        self.skipped: Skipped = {}
        self.damaged: dict[str, str] | None = {} if source.skip_damaged else None
        self.partial_tallies: list[Tally] = []  # to be judged with the rest of their files
        self.unseen_fields = named_fields(source)
        self.first_fields: list[str] = []

    @property
    def at_limit(self) -> bool:
        return self.records == self._source.limit

    def read(
        self, name: str, file: IO[bytes], span: Span, named: bool, depth: int = 0
    ) -> Iterator[None]:
        tally, next_row = Tally(name), span.first_row
        try:
            content = Content(name, file, depth == 0 and file.seekable(), span, self._source)
            if not (format_name := detect(content)):
                if named:
                    raise DamageError("it is not text in its `encoding`, nor in a known format")
                self.skipped.setdefault("of an unknown type", []).append(name)
                return
            if isinstance(format_ := FORMATS[format_name], Archive):
                yield from self._read_members(content, format_, depth)
                return
            kind = default_kind(content, format_name)
            for records in format_.read(content):
                self.add(records, next_row, tally, kind, format_.title)
                next_row += len(records)
                yield
                if self.at_limit:
                    break
        except MemoryError:
            raise QuartzError(
                f"There is not enough memory to read {name}. Use fewer --workers. If it is Parquet "
                "or Arrow, it may be damaged, or need saving again in smaller batches."
            ) from None
        except DAMAGE as error:
            if is_the_systems(error):
                raise
            self._give_up(tally, next_row, error)
            return
        self._judge(tally, span, format_name)

    def _read_members(self, content: Content, archive: Archive, depth: int) -> Iterator[None]:
        if depth == _DEEPEST_ARCHIVE:
            raise DamageError(f"archives lie more than {_DEEPEST_ARCHIVE} deep")
        for member, file in archive.members(content):
            name = f"{content.name}!{member}"
            if not isinstance(file, str):
                yield from self.read(name, file, WHOLE, False, depth + 1)
            elif file != "hidden":
                self.skipped.setdefault(file, []).append(name)
            if self.at_limit:
                return

    def add(
        self,
        chunk: Chunk,
        first_row: int,
        tally: Tally,
        kind: str = "web",
        title: str | None = None,
    ) -> None:
        """A `title` is of a format that has no fields of the user's own."""
        source, before = self._source, tally.records
        if source.limit:
            chunk = _first(chunk, source.limit - self.records)
        if title:
            layouts = layouts_for(None, None, None)
        else:
            layouts = layouts_for(source.text, source.url, source.likes)
            self._look_for_named_fields(chunk)
        if isinstance(chunk, list):
            self.batcher.add(chunk, first_row, tally, layouts, kind, title)
        elif len(chunk):
            self.batcher.add_table(chunk, first_row, tally, layouts)
        self.records += tally.records - before

    def _look_for_named_fields(self, chunk: Chunk) -> None:
        if not self.unseen_fields:
            return
        for record in chunk if isinstance(chunk, list) else table_records(chunk):
            if isinstance(record, dict) and self.unseen_fields:
                self.first_fields = self.first_fields or list(map(str, record))
                self.unseen_fields = [n for n in self.unseen_fields if not _has(record, n)]

    def _give_up(self, tally: Tally, row: int, error: BaseException) -> None:
        where = f"after row {row - 1}" if row > 1 else "before its first row"
        damage = f"is damaged {where}: {str(error).strip().rstrip('.')}."
        problem = tally.problem(self._source.encoding)  # the likelier cause, if there is one
        stop_or_note(self._name, tally.name, problem or damage, self.damaged)
        # One row in `removed/` stands for all that is lost.
        self.add([unreadable(damage)], row, tally)

    def _judge(self, tally: Tally, span: Span, format_name: str) -> None:
        problem = tally.problem(self._source.encoding)
        if not tally.records and format_name not in _MAY_BE_EMPTY:
            problem = "has no record."
        elif problem and format_name == "json" and not file_type(tally.name).format:
            problem += " If it is no JSON but plain text, set `format` (--format) to text."
        # A mistyped field should not take a pass over the whole file to show.
        starts_unreadable = span.start == 0 and tally.unreadable == tally.records
        if (span.start or span.stop) and not starts_unreadable:
            self.partial_tallies.append(tally)
        elif problem:
            stop_or_note(self._name, tally.name, problem, self.damaged)


def _first(chunk: Chunk, count: int) -> Chunk:
    if isinstance(chunk, list):  # whose blank lines are no records
        places = [place for place, record in enumerate(chunk) if record is not None]
        return chunk[: places[count]] if count < len(places) else chunk
    return chunk[:count]


def _has(record: dict[str, object], name: str) -> bool:
    path = resolve(name, tuple(record))
    return path is not None and (len(path) == 1 or lookup(record, path) is not None)
