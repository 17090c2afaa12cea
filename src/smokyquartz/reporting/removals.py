"""The records that each rule removed, read without a pass over the run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.amounts import measured
from smokyquartz.inspection.excerpts import opening
from smokyquartz.reporting.outputs import Outputs, audit_file
from smokyquartz.store.files import Json


class Place(NamedTuple):
    """A shard in which a rule removed something."""

    source: str
    documents: int
    size: int  # bytes of text
    listed: Path  # its file of `removed/`
    texts: Path  # a file that has those ids with their texts


@dataclass(frozen=True)
class Removal:
    id: str
    reason: str  # what the rule measured, or which copy was kept
    text: str  # its opening, masked


def places_by_rule(outputs: Outputs) -> dict[str, list[Place]]:
    """From the counts that the shards recorded. The rule that removed most comes first."""
    cleaned = outputs.stages["clean"].parts_with("cleaned/")
    shards = [(shard, "removed/clean.parquet", audit_file(shard)) for shard in cleaned]
    if corpus := outputs.stages.get("dedup"):
        shards += [
            (shard, "removed/dedup.parquet", origin.folder / "cleaned/part.parquet")
            for shard, origin in zip(corpus.parts_with("removed/"), cleaned, strict=True)
        ]
    places: dict[str, list[Place]] = {}
    for shard, listed, texts in shards:
        for rule, tally in shard.facts["removed"].items():
            figures = shard.facts["source"], tally["documents"], tally["bytes"]
            places.setdefault(rule, []).append(Place(*figures, shard.folder / listed, texts))
    return dict(sorted(places.items(), key=lambda item: -documents_in(item[1])))


def documents_in(places: Sequence[Place]) -> int:
    return sum(place.documents for place in places)


def read_removals(places: Sequence[Place], rule: str, start: int, count: int) -> list[Removal]:
    """`count` of the rule's records, from number `start` on, counting from 0 through `places`."""
    found: list[Removal] = []
    for place in places:
        if start < place.documents and len(found) < count:
            listed = islice(_listed(place, rule), start, start + count - len(found))
            found += _with_texts(place, {row["id"]: _reason(row) for row in listed})
        start = max(start - place.documents, 0)
    return found


def _listed(place: Place, rule: str) -> Iterator[Json]:
    with pq.ParquetFile(place.listed) as file:
        for batch in file.iter_batches(4096, columns=["id", "rule", "value", "duplicate_of"]):
            yield from batch.filter(pc.equal(batch["rule"], rule)).to_pylist()


def _reason(row: Json) -> str:
    value = "" if row["value"] is None else f" at {measured(row['value'])}"
    copy = f", matching {row['duplicate_of']}" if row["duplicate_of"] else ""
    return f"{row['rule']}{value}{copy}"


def _with_texts(place: Place, reasons: dict[str, str]) -> list[Removal]:
    found: list[Removal] = []
    wanted = pa.array(reasons, pa.string())
    with pq.ParquetFile(place.texts) as file:
        for group in range(file.num_row_groups):
            if len(found) == len(reasons):
                break
            chosen = pc.is_in(file.read_row_group(group, ["id"])["id"], wanted)
            if pc.any(chosen).as_py():
                records = file.read_row_group(group, ["id", "text"]).filter(chosen)
                examples = (opening(records, row) for row in range(len(records)))
                found += [Removal(each.id, reasons[each.id], each.text) for each in examples]
    return found
