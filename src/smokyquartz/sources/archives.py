"""Zip and tar archives, read as folders."""

import io
import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Self

from smokyquartz.sources.content import Content
from smokyquartz.sources.names import Chooser, as_text
from smokyquartz.sources.records import DamageError, Mark
from smokyquartz.sources.streams import BLOCK_BYTES, BlockFile

# A member's name, and its bytes or the reason to skip it.
Members = Iterator[tuple[str, IO[bytes] | str]]
_EXTENSIONS = (b"L", b"K", b"x", b"X", b"g")  # the types of tar entry that extend a header


class _Names:
    """An archive may hold one name twice, and ids must differ."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        name = as_text(name).removeprefix("./")
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{self._seen[name]}~{name}"


def zip_members(content: Content) -> Members:
    with content.seekable() as file, _open_zip(file, content) as archive:
        unique = _Names().unique
        members = [(unique(m.filename), m) for m in archive.infolist() if not m.is_dir()]
        chooser = Chooser([name for name, _ in members])
        for name, member in members[content.span.start : content.span.stop]:
            if reason := chooser.reason_to_skip(name):
                yield name, reason
                continue
            try:
                opened = archive.open(member)
            except RuntimeError as error:  # a password, or a method that Python lacks
                raise DamageError(f"{name} cannot be unpacked here: unzip it first") from error
            with opened:
                yield name, opened


def _open_zip(file: IO[bytes], content: Content) -> zipfile.ZipFile:
    """A zip made on Chinese Windows has its names in the encoding of its files."""
    encoding = content.source.encoding
    return zipfile.ZipFile(file, metadata_encoding="gb18030" if "gb" in encoding else None)


def zip_marks(content: Content) -> Iterator[Mark]:
    size = 0
    with _open_zip(content.file, content) as archive:
        for number, member in enumerate((m for m in archive.infolist() if not m.is_dir()), 1):
            size += member.file_size
            yield Mark(number, 0, size)


class _CheckedHeader(tarfile.TarInfo):
    """Left alone, `tarfile` takes a broken or missing header for the end of the archive, and
    holds a long name whole however long it says that it is.
    """

    def _proc_member(self, archive: tarfile.TarFile) -> Self:
        if self.type in _EXTENSIONS and self.size > BLOCK_BYTES:
            raise DamageError(f"a member's header is {self.size:,} bytes long")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if "end of file" in str(error):
                raise
            raise DamageError(f"a member's header is missing or broken ({error})") from error


def _tar_files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it keeps them all
        if not member.isdir():
            yield member


def tar_members(content: Content) -> Members:
    # A stream shows its names only as it is read, so the first ones must speak for it.
    names: list[str] = []
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(content.head)) as start:
        names.extend(member.name for member in _tar_files(start))
    chooser, unique = Chooser(names), _Names().unique
    end_mark = [bytes(tarfile.RECORDSIZE)] if content.span.stop else []
    blocks = chain(content.blocks(), end_mark)
    with tarfile.open(mode="r|", fileobj=BlockFile(blocks), tarinfo=_CheckedHeader) as archive:
        for member in _tar_files(archive):
            name = unique(member.name)
            reason = chooser.reason_to_skip(name) if member.isfile() else "not a plain file"
            yield name, reason or archive.extractfile(member) or ""
    if any(block.strip(b"\0") for block in blocks):  # reading on also checks a gzip's checksum
        raise DamageError("data follows its end mark")


def tar_marks(content: Content) -> Iterator[Mark]:
    content.file.seek(0)
    seen = set()
    with tarfile.open(mode="r:", fileobj=content.file) as archive:
        for member in _tar_files(archive):
            if member.name in seen:
                raise DamageError("only one reader of it all can tell equal names apart")
            seen.add(member.name)
            yield Mark(archive.offset, 0, archive.offset)
