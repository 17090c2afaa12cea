"""A fair sample of a source of any size, and an estimate of the whole."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz import progress
from smokyquartz.recipe.reading import SourceReading
from smokyquartz.sources.pieces import Piece, list_source, pack, weight, whole
from smokyquartz.sources.probes import PROBE_BYTES, Probe, probe_file, read_pieces
from smokyquartz.sources.review import review
from smokyquartz.store.files import Json
from smokyquartz.store.memo import Memo

_READ_ALL_BYTES = 128 * 2**20
_PROBES = 64
_REMOTE_THREADS = 8


class Sample(NamedTuple):
    records: pa.Table  # in RECORDS, each record of the source about as likely as any other
    files: int
    stored_bytes: int
    total_records: int
    total_bytes: int  # of text
    exact: bool  # whether those two were counted, or only estimated
    reading: Json  # as `SourcePlan.review` gives it


def sample_source(
    name: str, source: SourceReading, folder: Path, most_records: int, most_bytes: int
) -> Sample:
    """Reads a small source whole. Of a larger one it reads `_PROBES` places, evenly spread."""
    source, files, skipped = list_source(source, folder, Memo())
    pieces = [Piece(file, whole(file)) for file in files]
    if source.limit or sum(map(weight, pieces)) <= _READ_ALL_BYTES:
        probe = read_pieces(name, source, pieces, _READ_ALL_BYTES)
        scale = source.limit / len(probe.records) if source.limit and probe.cut_short else 1
        probes = [probe._replace(scale=scale)]
    else:
        probes = list(_spread(name, source, pack(pieces, PROBE_BYTES)))
    reading = review(name, source, [probe.notes for probe in probes], skipped)
    records = pa.concat_tables(probe.records for probe in probes)
    scales = np.concatenate([np.broadcast_to(p.scale, len(p.records)) for p in probes])
    sizes = pc.binary_length(records["text"]).to_numpy()
    # Each record draws a waiting time, shorter the more records it stands for.
    order = np.argsort(np.random.default_rng(0).exponential(1 / scales))[:most_records]
    chosen = order[: np.searchsorted(np.cumsum(sizes[order]), most_bytes) + 1]
    return Sample(
        records.take(np.sort(chosen)),
        files=len(files),
        stored_bytes=sum(file.size for file in files),
        total_records=round(scales.sum()),
        total_bytes=round(scales @ sizes),
        exact=bool((scales == 1).all()),
        reading=reading,
    )


def _spread(name: str, source: SourceReading, groups: list[list[Piece]]) -> Iterator[Probe]:
    """Lay the files end to end, and probe one place in each of `_PROBES` equal stretches."""
    weights = np.array([sum(map(weight, group)) for group in groups])
    ends = np.cumsum(weights)
    stretch = ends[-1] / _PROBES
    points = (np.arange(_PROBES) + np.random.default_rng(0).random(_PROBES)) * stretch
    hit = np.searchsorted(ends, points)

    def probe_group(number: int) -> list[Probe]:
        group, places = groups[number], 1 - (ends[number] - points[hit == number]) / weights[number]
        if weights[number] <= 2 * PROBE_BYTES:
            found = [read_pieces(name, source, group, _READ_ALL_BYTES)]
        else:
            found = probe_file(name, source, group[0].file, places.tolist())
        stands_for = len(places) * stretch / weights[number]
        return [probe._replace(scale=probe.scale * stands_for) for probe in found]

    numbers = np.unique(hit)
    threads = _REMOTE_THREADS if groups[0][0].file.is_remote else 1
    with ThreadPoolExecutor(threads) as pool, progress.track(name, len(numbers), "files") as bar:
        for found in pool.map(probe_group, numbers):
            yield from found
            bar.update(bar.done + 1)
