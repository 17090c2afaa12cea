"""Read a little of a large file, at given places where its format lets a reader in."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from smokyquartz.recipe.reading import SourceReading
from smokyquartz.schema import RECORDS
from smokyquartz.sources.content import Content
from smokyquartz.sources.files import File
from smokyquartz.sources.formats import detect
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


class Probe(NamedTuple):
    records: pa.Table
    notes: Json
    cut_short: bool
    scale: float = 1  # how many records each of these stands for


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
            starts = [int(place * max(file.size - PROBE_BYTES, 0)) for place in places]
            probes = [_window(name, source, file, start, PROBE_BYTES) for start in starts]
            return [probe._replace(scale=probe.scale / len(probes)) for probe in probes]
    return [_window(name, source, file, 0, PROBE_BYTES * len(places))]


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


def _window(name: str, source: SourceReading, file: File, start: int, size: int) -> Probe:
    """Read some of the stored bytes as if they were a file that is cut short."""
    with file.open(PROBE_BYTES) as stream:
        if start:
            stream.seek(start)
            start += len(stream.readline(_WIDEST_BYTES))
        data = stream.read(size)
    # The row of a record is not known in the middle of a file, so its id says where it counts from.
    title = f"{file.name}@{start}" if start else file.name
    lenient = {"skip_damaged": True, "format": "json" if start else source.format}
    reader = Reader(name, source.model_copy(update=lenient))
    for _ in reader.read(title, io.BytesIO(data), WHOLE, file.named):
        pass
    probe = _probe(reader, cut_short=len(data) == size)
    records = probe.records
    if probe.cut_short:  # the cut leaves half a record, or a fault for each archive around it
        readable = np.flatnonzero(records["fault"].is_null())
        records = records[: readable[-1] if len(readable) else -1]
    if len(records) < _FEWEST_RECORDS and probe.cut_short and size < _WIDEST_BYTES:
        return _window(name, source, file, start and start - 1, 4 * size)
    damaged: Json = {}
    if len(records) and not records["fault"].null_count:
        for member, problem in probe.notes["damaged"].items():
            stop_or_note(name, member, problem, damaged if source.skip_damaged else None)
    return Probe(records, probe.notes | {"damaged": damaged}, True, file.size / max(len(data), 1))
