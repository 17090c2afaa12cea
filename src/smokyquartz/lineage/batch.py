"""`quartz batch`: read the text of the document slices that make up one training step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.corpus import CorpusShard, corpus_shards
from smokyquartz.core.schema import TRAIN
from smokyquartz.core.store.artifacts import CorpusArtifact
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.tables import read_row_groups, read_rows
from smokyquartz.core.text.kernel import UInt8Array
from smokyquartz.lineage.exposure import Exposure, TokenOffsets, TrainingDocument
from smokyquartz.lineage.lookup import RecordLocation
from smokyquartz.lineage.redaction import Excerpt, redact_excerpts, whole_characters
from smokyquartz.lineage.results import (
    BatchDocument,
)
from smokyquartz.lineage.why import training_document
from smokyquartz.tokens.shards import DocSlice

_THREADS = 8  # a large batch draws on thousands of row groups, each of which is decompressed


class BatchReader:
    """The document slices of one step, numbered in the batch's order. Text is read on request."""

    def __init__(
        self, exposure: Exposure, corpus: CorpusArtifact, phase: str | None, step: int
    ) -> None:
        self.phase, self.step = exposure.resolve_phase(phase), step
        self._slices = exposure.plan.schedule.slices(self.phase, step)
        self._exposure, self._corpus, self._shards = exposure, corpus, corpus_shards(corpus)
        self.metrics = exposure.metrics(self.phase, step)

    def __len__(self) -> int:
        return len(self._slices)

    def source_tokens(self) -> Counter[str]:
        tokens = Counter[str]()
        for doc_slice in self._slices:
            tokens[self._shards[doc_slice.shard.number].source] += doc_slice.length
        return tokens

    def find(self, record: RecordLocation) -> list[int]:
        """List the numbers of a record's slices."""
        document = training_document(record, self._corpus)
        key = document and (document.shard, document.number)
        return [n for n, s in enumerate(self._slices) if (s.shard.number, s.document) == key]

    def read(self, numbers: Iterable[int], raw: bool = False) -> list[BatchDocument]:
        slices = [self._slices[number] for number in numbers]
        return _read_batch_documents(slices, self._shards, self._exposure, raw)


def _read_batch_documents(
    doc_slices: Sequence[DocSlice], shards: Sequence[CorpusShard], exposure: Exposure, raw: bool
) -> list[BatchDocument]:
    """Read the text of each slice of a batch from the corpus, with a thread for each shard."""
    by_shard = defaultdict[int, dict[int, list[DocSlice]]](dict)
    for doc_slice in doc_slices:
        by_shard[doc_slice.shard.number].setdefault(doc_slice.document, []).append(doc_slice)

    def read_shard(number: int) -> list[tuple[DocSlice, Json, Excerpt]]:
        by_document, located = by_shard[number], list[tuple[DocSlice, Json, Excerpt]]()
        for position, row in read_training_rows(shards[number], sorted(by_document)):
            text = np.frombuffer(row.pop("text").encode(), np.uint8)
            offsets = exposure.token_offsets(TrainingDocument(number, position, text))
            for doc_slice in by_document[position]:
                excerpt = Excerpt(text, row["language"], *_byte_range(doc_slice, text, offsets))
                located.append((doc_slice, row, excerpt))
        return located

    with ThreadPoolExecutor(_THREADS) as pool:
        located = [*chain.from_iterable(pool.map(read_shard, by_shard))]
    # One call redacts them all, since its set-up is slow.
    texts = _render_excerpts([excerpt for _, _, excerpt in located], raw)
    documents = {
        doc_slice: BatchDocument(
            *(row["id"], row["source"], *excerpt.in_characters(), doc_slice.length, rendered),
            excluded=doc_slice.excluded,
        )
        for (doc_slice, row, excerpt), rendered in zip(located, texts, strict=True)
    }
    return [documents[doc_slice] for doc_slice in doc_slices]


def _byte_range(
    doc_slice: DocSlice, text: UInt8Array, offsets: TokenOffsets | None
) -> tuple[int, int]:
    """Return a slice's range of bytes, widened to whole characters."""
    if not offsets:
        return 0, len(text)
    start, end = map(offsets.byte_of, (doc_slice.start, doc_slice.start + doc_slice.length))
    return whole_characters(text, start, end)


def _render_excerpts(excerpts: Sequence[Excerpt], raw: bool) -> list[str]:
    if raw:
        return [
            str(excerpt.text[excerpt.start : excerpt.end].data, "utf-8") for excerpt in excerpts
        ]
    return [text for _, text, _ in redact_excerpts(excerpts, 0)]


def read_training_rows(shard: CorpusShard, numbers: list[int]) -> Iterator[tuple[int, Json]]:
    """Read some of a shard's training documents, loading only the row groups that hold them."""
    splits = pa.concat_tables(read_row_groups(shard.path, ["split"]))["split"]
    rows = np.flatnonzero(pc.equal(splits, TRAIN))[numbers]
    tables = read_rows(shard.path, rows, ["id", "source", "file", "row", "language", "text"])
    return zip(numbers, (row for table in tables for row in table.to_pylist()), strict=True)
