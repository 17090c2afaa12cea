"""`Trail`, the entry point of `trace`, `search`, `why` and `batch`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core import progress
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.recipe.data import IndexConfig
from smokyquartz.core.store.artifacts import CleanArtifact, IndexArtifact
from smokyquartz.core.store.erasures import read_erasures
from smokyquartz.core.store.run import Run
from smokyquartz.core.workers import Executor
from smokyquartz.lineage.batch import BatchReader
from smokyquartz.lineage.exposure import Exposure, StepRef
from smokyquartz.lineage.index.stage import (
    AUTO_INDEX_BYTES,
    IndexPart,
    find_index,
    index_keys,
    index_stage,
    open_index,
    text_bytes,
)
from smokyquartz.lineage.keywords import KeywordQuery, resolve_search_hits
from smokyquartz.lineage.lookup import RecordFinder, RecordLocation
from smokyquartz.lineage.provenance import Provenance
from smokyquartz.lineage.results import (
    BatchTrace,
    KeywordSearch,
    PassageTrace,
    RecordTrace,
    TextTrace,
)
from smokyquartz.lineage.trace import SearchLimits, TraceQuery, Tracer
from smokyquartz.lineage.why import trace_passage, trace_record
from smokyquartz.tokens.tokenizer.engine import require_utf8


class Trail:
    """An open run that answers many lineage queries, from one thread at a time.

    With `model`, the key of a model in the store, the answers come from that model's own inputs.
    Only `ensure_index` writes to the run.
    """

    def __init__(self, run: str | PathLike[str] | Run, model: str | None = None) -> None:
        self._provenance = Provenance(run if isinstance(run, Run) else Run(user_path(run)), model)
        self._corpus = self._provenance.artifact("dedup")

    def ensure_index(self, workers: int | None = None, *, any_size: bool = False) -> None:
        """Build the index if there is none, which can be done while the run is training.

        With `any_size`, it also replaces one that an earlier release built.
        """
        run = self._provenance.run
        if self._index and self._index.cache_key == index_keys(self._corpus)[0]:
            return
        if self._index and not any_size:
            progress.log(
                "This index is from an earlier release, and tells Traditional characters from "
                "Simplified ones. Add --build-index to make one that finds a text in both."
            )
            return
        if text_bytes(self._corpus) > AUTO_INDEX_BYTES and not any_size:
            raise QuartzError(
                f"{run.folder} has no index, and one of over {AUTO_INDEX_BYTES // 10**9} GB of "
                "text is built only on request: it takes about twice the text on disk. Add "
                "--build-index to `quartz trace`, or set index.enabled = true in the recipe."
            )
        stage = index_stage(IndexConfig(enabled=True), self._corpus)
        progress.log("Running index")
        with run.side_store() as store, Executor(workers, store.scratch) as executor:
            self._index = stage.find_or_make(store, executor)
        vars(self).pop("_parts", None)  # those of the index that it replaces

    def refresh(self) -> None:
        """Read the metrics again, to see the steps that were trained since the last query."""
        if self._exposure:
            self._exposure.refresh()

    def trace(
        self,
        text: str,
        *,
        phase: str | None = None,
        step: int | None = None,
        spans: int = 10,
        documents: int = 3,
        nested: bool | None = False,
    ) -> TextTrace:
        """Find the text's longest and rarest `spans` in the corpus, with their best `documents`.

        With `phase` or `step`, only what had been trained on by then is searched. `nested` adds the
        rare parts of those spans that more documents have. With None they are not even counted,
        which halves the time for a text that the corpus has.
        """
        _check_limits(spans, documents)
        return self._tracer(phase, step).trace(self._query(text), spans, documents, nested)

    def count(
        self,
        phrase: str,
        *,
        phase: str | None = None,
        step: int | None = None,
        documents: int = 10,
        start: int = 0,
    ) -> TextTrace:
        """Count the whole phrase in the corpus. The result has one span, whose count may be 0.

        Its documents are those after the first `start`.
        """
        _check_limits(1, min(documents, start))
        if not len((query := self._query(phrase)).ids):
            raise QuartzError("The phrase has no letter or digit, and only those are indexed.")
        return self._tracer(phase, step).count(query, documents, start)

    def search(
        self,
        words: str,
        *,
        phase: str | None = None,
        step: int | None = None,
        documents: int = 10,
        start: int = 0,
        among: Mapping[int, NDArray[np.bool_]] | None = None,
    ) -> KeywordSearch:
        """Rank the corpus's documents for some words, in any order, by BM25.

        With `phase` or `step`, only what had been trained on by then is searched. With `among`,
        only the corpus shards that it has by number, and in each the rows that it marks. The first
        `start` documents are left out.
        """
        if min(documents, start) < 0:
            raise QuartzError("Ask for 0 documents or more.")
        if not len((query := self._query(words)).ids):
            raise QuartzError("The words have no letter or digit, and only those are indexed.")
        exposure, checkpoint = self._exposure, self._checkpoint(phase, step)
        until = checkpoint or (exposure.last_step if exposure else None)
        limits: SearchLimits | None = None
        if exposure and checkpoint:
            limits = partial(exposure.seen_limits, until=checkpoint)
        if among is not None:
            limits = _limits_among(self._parts, among, limits)
        keywords = KeywordQuery(query, self._parts)
        ranked, matching = keywords.rank(start + documents, limits)
        hits = resolve_search_hits(keywords, ranked[start:], limits, exposure, until)
        name = str(checkpoint) if checkpoint else None
        return KeywordSearch(words, hits, matching, keywords.stop_words, until is not None, name)

    def why(self, record: str, *, raw: bool = False) -> RecordTrace:
        """Tell what became of the record with this id, URL, `file:row` or id in its data set.

        `raw` masks nothing.
        """
        records = self._finder.find(require_utf8(record).strip(), own_ids=True)
        erasures = read_erasures(self._provenance.run.store)
        return trace_record(records, self._cleaned, self._corpus, self._exposure, erasures, raw)

    def locate(self, record: str) -> RecordLocation:
        """Find the id and the shard of the record that `why` would show."""
        return self._finder.find(require_utf8(record).strip(), own_ids=True)[0]

    def passage(self, record: str, start: int, end: int) -> PassageTrace:
        """Find the steps that trained on the characters `start` to `end` of a kept record."""
        return trace_passage(self.locate(record), start, end, self._corpus, self._exposure)

    def batch(self, phase: str | None, step: int, *, raw: bool = False) -> BatchTrace:
        """List the documents of a step, trained or still to come. The default phase is the first.

        With `raw`, personal data that the recipe left in the corpus is not masked.
        """
        batch = self.open_batch(phase, step)
        return BatchTrace(batch.phase, step, batch.metrics, batch.read(range(len(batch)), raw))

    def open_batch(self, phase: str | None, step: int) -> BatchReader:
        """Open a step's batch, to read only some of its documents."""
        exposure = self._exposure or Exposure(self._provenance)  # raises, naming the missing stage
        return BatchReader(exposure, self._corpus, phase, step)

    def _query(self, text: str) -> TraceQuery:
        return TraceQuery(text, all(part.segment.fold_scripts for part in self._parts[:1]))

    def _tracer(self, phase: str | None, step: int | None) -> Tracer:
        return Tracer(self._parts, self._exposure, self._checkpoint(phase, step))

    def _checkpoint(self, phase: str | None, step: int | None) -> StepRef | None:
        if phase is None and step is None:
            return None
        if not self._exposure:
            raise QuartzError("This run has not been trained. Leave out --phase and --step.")
        return self._exposure.resolve_step(phase, step)

    @cached_property
    def _index(self) -> IndexArtifact | None:
        return find_index(self._provenance.run.store, self._corpus)

    @cached_property
    def _parts(self) -> list[IndexPart]:
        if not self._index:
            folder = self._provenance.run.folder
            raise QuartzError(f"{folder} has no index yet. `quartz trace` builds one.")
        return open_index(self._index)

    @cached_property
    def _cleaned(self) -> CleanArtifact:
        return self._provenance.artifact("clean")

    @cached_property
    def _finder(self) -> RecordFinder:
        return RecordFinder(self._cleaned)

    @cached_property
    def _exposure(self) -> Exposure | None:
        """The steps at which documents are trained on. None until the corpus is encoded."""
        return Exposure(self._provenance) if "encode" in self._provenance.cache_keys else None


def _check_limits(spans: int, documents: int) -> None:
    if spans < 1 or documents < 0:
        raise QuartzError("Ask for 1 span or more, and for 0 documents or more.")


def _limits_among(
    parts: Sequence[IndexPart], among: Mapping[int, NDArray[np.bool_]], limits: SearchLimits | None
) -> SearchLimits:
    """Narrow a search to the marked rows of some corpus shards."""
    narrowed, first_rows = {}, Counter[int]()
    for part in parts:
        starts, first = part.segment.starts, first_rows[part.shard]
        first_rows[part.shard] += len(starts) - 1
        is_marked = part.shard in among and among[part.shard][first : first_rows[part.shard]]
        narrowed[part] = np.where(is_marked, limits(part) if limits else starts[1:], starts[:-1])
    return narrowed.__getitem__
