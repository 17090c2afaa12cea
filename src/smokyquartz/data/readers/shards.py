"""Plan a source as shards of about equal size, and read a shard as batches of records.

Large files are split and small ones are grouped, by size alone. A compressed stream has no points
to seek to, so it is planned as one shard, which `cut_shard` divides as it decompresses it.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, cast

import pyarrow as pa

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.recipe.data import READING_FORMAT, SourceReadingConfig
from smokyquartz.core.store.digest_cache import DigestCache, file_stamp
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import SpillBuffer, digest_json, hash_in_parallel
from smokyquartz.core.store.stage import ShardPiece
from smokyquartz.core.workers import report_progress
from smokyquartz.data.readers import warc
from smokyquartz.data.readers.accounting import SkippedFile
from smokyquartz.data.readers.files import SourceFile, SourceListing, list_source, wanted_split
from smokyquartz.data.readers.layouts import known_layouts
from smokyquartz.data.readers.reader import FORMATS, SourceReader, detect_format
from smokyquartz.data.readers.records import (
    DAMAGE_ERRORS,
    WHOLE_FILE,
    DamagedFileError,
    FileSpan,
    SplitPoint,
    spans_from_split_points,
)
from smokyquartz.data.readers.selection import FileFilter, compression_ratio
from smokyquartz.data.readers.streams import InputFile, slice_blocks
from smokyquartz.data.readers.summary import (
    ReaderNotes,
    check_listing,
    reader_notes,
    summarize_reading,
)

_MIN_SPLIT_COST = 4096  # opening a file takes about as long as reading this many bytes
# Only these can be split from an index, without a full pass, which a remote file requires.
INDEXED_FORMATS = ("parquet", "zip")
# These are split by their position in the text, which a decompressor can find on its way.
_TEXT_FORMATS = ("json", "csv", "tsv", "doc", "lines", "paragraphs", "text")

VERSION = 6  # raised whenever the same file and settings give other records
SHARD_BYTES = 16 * 2**20  # of text, roughly
_TYPICAL_RECORD_BYTES = 4096


class FileSplit(NamedTuple):
    """One span of one file: the unit that shards are made of."""

    file: SourceFile
    span: FileSpan


def whole_span(file: SourceFile) -> FileSpan:
    """Return the span that covers a file, with an estimate of its text size."""
    return FileSpan(0, None, 1, file.size * compression_ratio(file.name))


def split_file(file: SourceFile, source: SourceReadingConfig, size: int) -> list[FileSpan]:
    """Split a file into spans of about `size` bytes, or return one span if it cannot be split.

    Return none if it is for `cut_shard` to split.
    """
    is_streamed = False
    # Reading the file will report what is wrong with it, and where.
    with file.open() as stream, suppress(*DAMAGE_ERRORS, MemoryError):
        input_file = InputFile(file.name, stream, stream.seekable(), WHOLE_FILE, source)
        name = detect_format(input_file) or "text"
        split_points = FORMATS[name].split_points
        if not split_points or (file.is_remote and name not in INDEXED_FORMATS):
            return [whole_span(file)]
        is_text = name in _TEXT_FORMATS and input_file.encoding == "utf-8"
        is_streamed = input_file.is_compressed and (is_text or name == "warc")
        if input_file.random_access or name == "warc":
            spans = list(spans_from_split_points(split_points(input_file), size))
            if spans[0].size and (spans[1:] or not is_streamed):
                return spans
    # `group_splits` gives a file of this size a shard of its own.
    return [] if is_streamed and whole_span(file).size > 2 * size else [whole_span(file)]


def split_cost(split: FileSplit) -> int:
    """Estimate the work of reading a split, in bytes."""
    return max(split.span.size, _MIN_SPLIT_COST)


def group_splits(splits: Iterable[FileSplit], size: int) -> list[list[FileSplit]]:
    """Group consecutive splits so that each group costs about `size` bytes."""
    groups: list[list[FileSplit]] = []
    room = 0
    for split in splits:
        if split_cost(split) > 2 * room:
            groups.append([])
            room = size
        groups[-1].append(split)
        room -= split_cost(split)
    return groups


@dataclass(frozen=True)
class SourceShard:
    """The file splits that one worker task reads."""

    source: str
    size: int  # bytes of text, roughly
    identity: Json  # everything that determines its records, for cache keys
    reading: SourceReadingConfig = field(repr=False)
    splits: list[FileSplit]
    stamps: dict[str, str]  # file name -> its stamp when its digest was taken
    # If it is for `cut_shard` to divide: about how many workers one decompressor can supply.
    max_workers: int | None = None
    unpacked: SpillBuffer | None = None  # its bytes, if `cut_shard` has decompressed them


@dataclass(frozen=True)
class SourcePlan:
    """A source's shards, with the settings and input digests that go into cache keys."""

    settings: Json
    inputs: dict[str, str]  # `source/file` -> its digest
    shards: list[SourceShard]
    skipped: list[SkippedFile]  # apart from those that only reading shows

    @property
    def skipped_inputs(self) -> dict[str, str]:
        """The input that keeps a stored account current. No shard and no record depends on it."""
        name = skipped_input_name(self.shards[0].source)
        return {name: digest_json(self.skipped)} if self.skipped else {}

    def summarize(self, notes: Sequence[Json]) -> Json:
        """Summarize the notes that `read_shard` made. Raise an error if too little was readable."""
        shard, shard_notes = self.shards[0], cast(Sequence[ReaderNotes], notes)
        return summarize_reading(shard.source, shard.reading, shard_notes, self.skipped)


class _FileScan(NamedTuple):
    stamp: str
    digest: str
    spans: list[FileSpan]


def skipped_input_name(source: str) -> str:
    """Return the name under which a cache key has the digest of a source's skipped files."""
    return f"the list of skipped files of {source}"


def list_checked(
    name: str, source: SourceReadingConfig, folder: Path, digest_cache: DigestCache
) -> SourceListing:
    """List a source's files, and raise an error if most of its bytes would be skipped."""
    listing = list_source(source, folder, digest_cache)
    if listing.skipped:
        size = sum(whole_span(file).size for file in listing.files)
        is_code = FileFilter([file.name for file in listing.files]).is_repository
        check_listing(name, source, size, listing.skipped, is_code)
    return listing


def plan_source(
    name: str,
    source: SourceReadingConfig,
    folder: Path,
    digest_cache: DigestCache,
    readers: str | None = None,
) -> SourcePlan:
    """Split a source into shards, scanning only the files that `digest_cache` does not know.

    Given the `readers` digest of an earlier release, it returns the inputs that release would have.
    """
    source, files, skipped = list_checked(name, source, folder, digest_cache)
    settings = READING_FORMAT.dump(source)
    scans = dict(
        zip([f.name for f in files], _scan_files(files, source, digest_cache), strict=True)
    )
    splits = [
        FileSplit(file, span)
        for file in files
        for span in scans[file.name].spans or [whole_span(file)]
    ]
    # Only a single reader that starts at the first record can tell where `limit` falls.
    groups = [splits] if source.limit else group_splits(splits, SHARD_BYTES)
    readers = readers or digest_json([VERSION, list(known_layouts().items())])
    shards = []
    for group in groups:
        size = sum(split.span.size for split in group)
        contents = [[file.name, scans[file.name].digest, *span[:3]] for file, span in group]
        identity = {"source": name, "readers": readers, **settings, "pieces": digest_json(contents)}
        # The split also picks among the members of an archive.
        if split := source.path and wanted_split(source):
            identity["split"] = split
        stamps = {file.name: scans[file.name].stamp for file, _ in group}
        size = min(size, source.limit * _TYPICAL_RECORD_BYTES) if source.limit else size
        max_workers = None
        if not scans[first := group[0].file.name].spans:
            identity["piece_bytes"] = SHARD_BYTES
            # Roughly how many times faster than cleaning each method is decompressed.
            max_workers = 2 if first.lower().endswith(("bz2", "xz")) else 8
        shards.append(SourceShard(name, size, identity, source, group, stamps, max_workers))
    inputs = {f"{name}/{file}": scan.digest for file, scan in scans.items()}
    for file in files:
        if not file.is_remote and not file.parts:
            digest_cache.record_location(
                f"{name}/{file.name}", scans[file.name].digest, file.location
            )
    inputs[f"the reading of {name}"] = digest_json([readers, list(scans)])
    return SourcePlan(settings | _hub_names(source), inputs, shards, skipped)


def cut_shard(shard: SourceShard) -> Iterator[ShardPiece[SourceShard]]:
    """Decompress a shard's one file, and yield its spans as shards that hold their own bytes.

    After damage, or a record too large to hold, the rest of the file is one shard with no bytes.
    Its reader decompresses the file again, and reports what it finds.
    """
    ((file, _),) = shard.splits
    held = list[bytes]()  # the blocks since the last span
    max_held, is_complete = 2 * SHARD_BYTES + shard.reading.max_record_bytes, False

    def hold(block: bytes) -> None:
        if sum(map(len, held)) > max_held:
            raise DamagedFileError("a record is too large to hold")
        held.append(block)

    def split_points(input_file: InputFile) -> Iterator[SplitPoint]:
        nonlocal is_complete
        name = detect_format(input_file) or "text"
        find_points = warc.stream_split_points if name == "warc" else FORMATS[name].split_points
        assert find_points
        with suppress(*DAMAGE_ERRORS):
            input_file.copy_blocks(hold)
            yield from find_points(input_file)
            is_complete = True

    with _require_unchanged(file, shard.stamps[file.name]), file.open() as stream:
        input_file, done = InputFile(file.name, stream, False, WHOLE_FILE, shard.reading), 0
        for span in spans_from_split_points(split_points(input_file), SHARD_BYTES):
            unpacked = None
            if span.stop:
                unpacked = SpillBuffer(list(slice_blocks(held, 0, span.stop - span.start)))
                held[:] = slice_blocks(held, span.stop - span.start, None)
            elif span.start and is_complete:
                unpacked = SpillBuffer(held)
            is_part = span.start or span.stop
            splits = [
                FileSplit(file, span._replace(is_unpacked=True) if is_part else whole_span(file))
            ]
            piece = replace(shard, splits=splits, max_workers=None, unpacked=unpacked)
            share = input_file.stored_position / file.size if span.stop else 1
            yield ShardPiece(piece, int(share * shard.size) - done, not span.stop, unpacked)
            done = int(share * shard.size)


def read_shard(
    shard: SourceShard, notes: Json | None = None, skipped: list[SkippedFile] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the shard's records in batches, then fill `notes` for `SourcePlan.summarize`.

    The files that only reading shows to be skipped, such as archive members, go to `skipped`.
    """
    reader, done_bytes = SourceReader(shard.source, shard.reading), 0
    for file, span in shard.splits:
        if reader.at_limit:
            reader.pass_over(file)
            continue
        with _require_unchanged(file, shard.stamps[file.name]), file.open() as stream:
            for _ in reader.read(file, stream, span, shard.unpacked):
                if reader.batcher.is_full:
                    yield reader.batcher.take_batch()
                    if shard.unpacked:
                        continue  # progress is reported for the whole file
                    fraction = 0 if span.start or span.stop else stream.tell() / max(file.size, 1)
                    limit = shard.reading.limit
                    report_progress(
                        reader.records / limit
                        if limit
                        else (done_bytes + fraction * span.size) / max(shard.size, 1)
                    )
        done_bytes += span.size
    if reader.batcher.size:
        yield reader.batcher.take_batch()
    if notes is not None:
        notes.update(reader_notes(reader))
    if skipped is not None:
        skipped += reader.skipped


def _hub_names(source: SourceReadingConfig) -> Json:
    """Return the Hub settings, or the split of local files, that belong in a cache key.

    A data set in a local folder has no revision, and its path must not be part of a key.
    """
    names = source.model_dump(include={"hub", "config", "split"}, exclude_none=True)
    return names if source.revision or source.path else {}


def _scan_files(
    files: Sequence[SourceFile], source: SourceReadingConfig, digest_cache: DigestCache
) -> Iterator[_FileScan]:
    return hash_in_parallel(
        lambda file: _scan_file(file, source, digest_cache),
        files,
        [file.size for file in files],
        "scan",
        lambda file: file.is_remote,
    )


def _scan_file(
    file: SourceFile, source: SourceReadingConfig, digest_cache: DigestCache
) -> _FileScan:
    """Hash a file and find its spans, or take both from the cache."""
    stamp = file.stamp()  # taken first, so that a write during the scan is noticed on reading

    def digest() -> str:
        if file.is_remote:
            return digest_json(stamp) if file.parts else stamp
        if file.parts:
            return digest_json([digest_cache.digest_at(p, file_stamp(p)) for p in file.locations])
        return digest_cache.digest_at(file.location, stamp)

    if source.limit or whole_span(file).size <= SHARD_BYTES:
        return _FileScan(stamp, digest(), [whole_span(file)])
    settings = [
        VERSION,
        SHARD_BYTES,
        source.format,
        source.encoding,
        source.text,
        source.max_record_mb,
    ]
    # Hashing and splitting run concurrently, so that they share one pass over the disk.
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(digest)
        spans = digest_cache.get_or_compute(
            f"spans {digest_json(file.location)}",
            digest_json([stamp, settings]),
            lambda: split_file(file, source, SHARD_BYTES),
        )
    return _FileScan(stamp, future.result(), [FileSpan(*span) for span in spans])


@contextmanager
def _require_unchanged(file: SourceFile, stamp: str) -> Iterator[None]:
    """Raise an error if the file's stamp has changed by the end of the block.

    It is checked after a failure too, since a file that is being written looks damaged.
    """
    try:
        yield
    except QuartzError:
        _check_stamp(file, stamp)
        raise
    _check_stamp(file, stamp)


def _check_stamp(file: SourceFile, stamp: str) -> None:
    if file.stamp() != stamp:
        raise QuartzError(
            f"{file.name} changed while it was read. Once it is complete, run the command again."
        ) from None
