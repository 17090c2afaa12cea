"""The formats: how each is told, read and cut."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from smokyquartz.errors import QuartzError
from smokyquartz.sources import archives, tables, text_files, warc
from smokyquartz.sources.content import Content
from smokyquartz.sources.csv_files import Csv
from smokyquartz.sources.framing import Framing, frame_marks, read_frames
from smokyquartz.sources.json_files import json_framing, opens_with_record
from smokyquartz.sources.names import file_type
from smokyquartz.sources.records import Chunks, Mark

Marks = Callable[[Content], Iterator[Mark]]


class Format(NamedTuple):
    read: Callable[[Content], Chunks]
    marks: Marks | None
    title: str | None = None  # for summaries, where records have no fields to show a layout


class Archive(NamedTuple):
    members: Callable[[Content], archives.Members]
    marks: Marks


def _framed(framing: Callable[[Content], Framing], title: str | None = None) -> Format:
    return Format(
        lambda content: read_frames(content, framing(content)),
        lambda content: frame_marks(content, framing(content)),
        title,
    )


FORMATS: dict[str, Format | Archive] = {
    "json": _framed(json_framing),
    "csv": _framed(partial(Csv, delimiter=",")),
    "tsv": _framed(partial(Csv, delimiter="\t")),
    "doc": _framed(text_files.Docs),
    "lines": _framed(text_files.Lines, "lines"),
    "paragraphs": _framed(text_files.Paragraphs, "paragraphs"),
    "text": Format(partial(text_files.read_whole, text_files.plain_text), None, "text files"),
    "code": Format(partial(text_files.read_whole, text_files.source_code), None, "source files"),
    "html": Format(partial(text_files.read_whole, text_files.main_text), None, "HTML"),
    "warc": Format(warc.read_warc, warc.warc_marks, "WARC"),
    "parquet": Format(tables.read_parquet, tables.parquet_marks),
    "arrow": Format(tables.read_arrow, tables.arrow_marks),
    "zip": Archive(archives.zip_members, archives.zip_marks),
    "tar": Archive(archives.tar_members, archives.tar_marks),
}

_MAGIC = re.compile(
    rb"(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\0|\xff\xff\xff\xff)|(?P<zip>PK\x03\x04)"
    rb"|(?P<warc>WARC/\d\.\d+\r?\n)|(?P<tar>.{257}ustar[\0 ][0 ][0\0])",
    re.DOTALL,
)
_OPENINGS = re.compile(
    rb"\s*(<\?xml[^>]*>\s*)?"
    rb"((?P<doc>(<\w+>\s*)?<doc[ >])|(?P<html><!doctype html|<html)|(?P<dump><mediawiki ))",
    re.IGNORECASE,
)
_POINTER = b"version https://git-lfs.github.com/spec/"
_OFFICE = (".pdf", ".docx", ".xlsx", ".pptx", ".odt", ".ods", ".epub")
_BOOK_BYTES = 20_000


def detect(content: Content) -> str | None:
    """The name of the file's format, or None if it is binary and none of ours."""
    if content.head.startswith(_POINTER):
        raise QuartzError(f"{content.name} is only a Git LFS pointer. Run `git lfs pull` first.")
    if content.name.lower().endswith(_OFFICE):  # most are zips, whose XML would pass for text
        raise QuartzError(
            f"{content.name} is in a format that is not read. Convert it to text, HTML or CSV."
        )
    if magic := _MAGIC.match(content.head):
        return magic.lastgroup
    named = content.source.format or file_type(content.name).format
    if named:
        return "code" if named in ("text", "html") and content.source.kind == "code" else named
    head = content.text_head[content.text_start :]
    if b"\0" in head[:4096] and not content.name.lower().endswith(".txt"):
        return None
    if opening := _OPENINGS.match(head):
        name = next(name for name, text in opening.groupdict().items() if text)
        if name == "dump":
            raise QuartzError(f"{content.name} is a dump in wiki markup. Run wikiextractor on it.")
        return name
    return "json" if opens_with_record(head) else "text"


def default_kind(content: Content, format_name: str) -> str:
    """For records whose layout shows no kind."""
    if format_name not in ("text", "code"):
        return "web"
    is_book = len(content.head) >= _BOOK_BYTES or b"Project Gutenberg" in content.head
    return file_type(content.name).kind or ("book" if is_book else "web")
