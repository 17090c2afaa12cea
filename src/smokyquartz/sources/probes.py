"""Read a little of a large file, at given places where its format lets a reader in."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from smokyquartz.recipe.reading import SourceReading
from smokyquartz.schema import RECORDS
from smokyquartz.sources.content import Content
from smokyquartz.sources.files import File
from smokyquartz.sources.formats import detect
from smokyquartz.sources.framing import line_ends
from smokyquartz.sources.json_files import JsonLines, json_framing
from smokyquartz.sources.pieces import INDEXED, Piece, cut_file, whole
from smokyquartz.sources.reader import Reader
from smokyquartz.sources.records import DAMAGE, WHOLE
from smokyquartz.sources.review import notes_of
from smokyquartz.sources.tally import stop_or_note
from smokyquartz.store.files import Json

PROBE_BYTES = 2**18
_FEWEST_RECORDS = 10  # a probe is widened until it holds this many
_WIDEST_BYTES = 2**24
_BYTES_PER_PLACE = 2**21  # on average, at most: among very long lines, fewer places are read


class Probe(NamedTuple):
    records: pa.Table
    notes: Json
    cut_short: bool
    scale: float | np.ndarray = 1  # how many records each of these stands for


def read_pieces(name: str, source: SourceReading, pieces: Sequence[Piece], most: int) -> Probe:
    """From their start, until about `most` bytes are read."""
    reader = Reader(name, source)
    for file, span in pieces:
        with file.open(PROBE_BYTES) as stream:
            if any(
                reader.batcher.size > most for _ in reader.read(file.name, stream, span, file.named)
            ):
                return _probe(reader, cut_short=True)
        if reader.at_limit:
            break
    return _probe(reader, cut_short=False)


def _probe(reader: Reader, cut_short: bool) -> Probe:
    records = pa.Table.from_batches([reader.batcher.take()] if reader.batcher.size else [], RECORDS)
    # The 5% rule is for whole files.
    return Probe(records, notes_of(reader) | {"tallies": []}, cut_short)


def probe_file(name: str, source: SourceReading, file: File, places: list[float]) -> list[Probe]:
    """Probes that together stand for the file. `places` are shares of its length."""
    with file.open(PROBE_BYTES) as stream:
        try:
            content = Content(file.name, stream, stream.seekable(), WHOLE, source)
            format_name = detect(content)
        except DAMAGE:
            return [read_pieces(name, source, [Piece(file, WHOLE)], PROBE_BYTES)]
        if format_name in (*INDEXED, "arrow"):
            return _probe_spans(name, source, file, places, format_name in INDEXED)
        is_lines = format_name == "json" and isinstance(json_framing(content), JsonLines)
        if is_lines and content.random_access and source.encoding == "utf-8":
            return _probe_lines(name, source, file, places)
    return _judged(name, source, [_opening(name, source, file, PROBE_BYTES * len(places))])


def _probe_spans(
    name: str, source: SourceReading, file: File, places: list[float], indexed: bool
) -> list[Probe]:
    spans = cut_file(file, source, PROBE_BYTES) if indexed else [whole(file)]
    share = sum(span.size for span in spans) / len(places)
    probes = []
    for span, hits in Counter(spans[int(place * len(spans))] for place in places).items():
        probe = read_pieces(name, source, [Piece(file, span)], PROBE_BYTES * hits)
        read = (
            probe.records.select(["text", "url", "meta"]).nbytes if probe.cut_short else span.size
        )
        probes.append(probe._replace(scale=hits * share / max(read, 1)))
    return probes


def _probe_lines(name: str, source: SourceReading, file: File, places: list[float]) -> list[Probe]:
    """Every line that a window touches. A longer one is hit more often, so it stands for fewer."""
    probes, budget = [], _BYTES_PER_PLACE * len(places)
    limit = source.max_record_bytes
    for place in np.random.default_rng(0).permutation(places):
        with file.open(PROBE_BYTES) as stream:
            window = int(place * max(file.size - PROBE_BYTES, 0))
            stream.seek(start := _line_start(stream, window, limit))
            data = stream.read(window - start + PROBE_BYTES) + stream.readline(limit)
        # No row is known in the middle of a file, so an id says from where it counts.
        title = f"{file.name}@{start}" if start else file.name
        probe = _read_bytes(name, source.model_copy(update={"format": "json"}), title, data)
        lengths = np.diff(line_ends(data + b"\n\n")[0], prepend=0)
        lengths = lengths.take(probe.records["row"].to_numpy() - 1, mode="clip")
        probes.append(probe._replace(scale=file.size / (PROBE_BYTES + lengths)))
        if (budget := budget - len(data)) < 0:
            break
    return _judged(name, source, [p._replace(scale=p.scale / len(probes)) for p in probes])


def _line_start(stream: IO[bytes], position: int, limit: int) -> int:
    """Where the line around `position` starts, or a place over `limit` bytes back if it is long."""
    start = position
    while start and position - start <= limit:
        end, start = start, max(start - PROBE_BYTES, 0)
        stream.seek(start)
        if (feed := stream.read(end - start).rfind(b"\n")) >= 0:
            return start + feed + 1
    return start


def _opening(name: str, source: SourceReading, file: File, size: int) -> Probe:
    """Read the first of the stored bytes as if they were a file that is cut short."""
    with file.open(PROBE_BYTES) as stream:
        data = stream.read(size)
    probe = _read_bytes(name, source, file.name, data, file.named)
    if len(data) == size:  # the cut leaves half a record, or a fault for each archive around it
        readable = np.flatnonzero(probe.records["fault"].is_null())
        probe = probe._replace(records=probe.records[: readable[-1] if len(readable) else -1])
        if len(probe.records) < _FEWEST_RECORDS and size < _WIDEST_BYTES:
            return _opening(name, source, file, 4 * size)
    return probe._replace(scale=file.size / max(len(data), 1))


def _read_bytes(
    name: str, source: SourceReading, title: str, data: bytes, named: bool = True
) -> Probe:
    reader = Reader(name, source.model_copy(update={"skip_damaged": True}))
    for _ in reader.read(title, io.BytesIO(data), WHOLE, named):
        pass
    return _probe(reader, cut_short=True)


def _judged(name: str, source: SourceReading, probes: list[Probe]) -> list[Probe]:
    """Part of a file always looks damaged, so that counts only if no part of it is readable."""
    damaged: Json = {}
    if len(probes[0].records) and not any(p.records["fault"].null_count for p in probes):
        for member, problem in probes[0].notes["damaged"].items():
            stop_or_note(name, member, problem, damaged if source.skip_damaged else None)
    return [probe._replace(notes=probe.notes | {"damaged": damaged}) for probe in probes]
