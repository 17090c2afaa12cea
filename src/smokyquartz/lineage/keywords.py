"""`quartz search`: rank the corpus's documents for some words, by BM25.

The terms are the units of the words, and each pair of adjacent Han characters. There is no inverted
index: a term's postings are its range of each segment's suffix array, so a query costs as much as
its terms have occurrences, and holds only one segment's at a time.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core.schema import TRAIN
from smokyquartz.core.text.units import WORD_FLAG
from smokyquartz.lineage.exposure import Exposure, StepRef, TrainingDocument
from smokyquartz.lineage.index.search import Phrases, find_occurrences, resolve_matches
from smokyquartz.lineage.index.stage import IndexPart
from smokyquartz.lineage.passages import WeightedRanges, best_passages
from smokyquartz.lineage.results import SearchHit, TrainingStep
from smokyquartz.lineage.trace import SearchLimits, TraceQuery
from smokyquartz.tokens.streams import IntArray

_K1, _B = 1.2, 0.75  # Lucene's
# A query's terms are taken from the rarest on, until they have this many occurrences. The others
# are its stop words: they would add little to any score, and take nearly all of the time.
MAX_OCCURRENCES = 2**21


class RankedDocument(NamedTuple):
    """A document of the index, with its BM25 score."""

    score: float
    part: IndexPart
    number: int  # in the part's segment


class _Postings(NamedTuple):
    """The pairs of a term and a document of one segment that holds it, as parallel arrays."""

    terms: IntArray
    documents: IntArray
    counts: IntArray


class KeywordQuery:
    """A query's terms, with their inverse document frequencies in an index."""

    def __init__(self, query: TraceQuery, parts: Sequence[IndexPart]) -> None:
        self._parts = parts
        terms, repeats = _split_terms(query)
        counts = np.zeros(len(repeats), np.int64)
        for part in parts:
            counts += np.fromiter(map(len, find_occurrences(part.segment, terms)), np.int64)
        order = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
        fitting = max(int(np.searchsorted(counts[order].cumsum(), MAX_OCCURRENCES, "right")), 1)
        used, common = order[:fitting], np.sort(order[fitting:])
        self._terms = Phrases(terms.ids, terms.starts[used], terms.ends[used])
        self.stop_words = [
            query.text[query.starts[first] : query.ends[last - 1]]
            for first, last in zip(terms.starts[common], terms.ends[common], strict=True)
        ]
        self.documents = sum(len(part.segment.labels) for part in parts)
        self._mean_bytes = sum(len(part.segment.text) for part in parts) / max(self.documents, 1)
        doc_freq = np.zeros(len(used), np.int64)
        for part in parts:
            doc_freq += np.bincount(self._postings(part).terms, minlength=len(used))
        self._weights = repeats[used] * np.log1p(
            (self.documents - doc_freq + 0.5) / (doc_freq + 0.5)
        )

    def rank(self, count: int, limits: SearchLimits | None) -> tuple[list[RankedDocument], int]:
        """Return the best `count` documents, and the number of all that hold a term.

        With `limits`, only the text before each document's limit is searched.
        """
        best, matching, floor = list[RankedDocument](), 0, 0.0
        for part in self._parts:
            terms, documents, counts = self._postings(part, limits)
            lengths = np.diff(part.segment.starts)[documents] / self._mean_bytes
            saturated = counts * (_K1 + 1) / (counts + _K1 * (1 - _B + _B * lengths))
            scores = np.bincount(documents, self._weights[terms] * saturated)
            matching += int(np.count_nonzero(scores))
            found = np.flatnonzero(scores > floor)
            top = found[np.argsort(-scores[found], kind="stable")[:count]].tolist()
            best += [RankedDocument(float(scores[number]), part, number) for number in top]
            if len(best) > 2 * count:
                best = _best(best, count)
                floor = best[-1].score
        return _best(best, count), matching

    def matches(self, document: RankedDocument, limits: SearchLimits | None) -> WeightedRanges:
        """Locate the terms in a document. A term's occurrences share its weight."""
        part, number = document.part, document.number
        segment, (first, last) = part.segment, part.segment.starts[number : number + 2]
        last = limits(part)[number] if limits else last
        starts, ends, weights = [], [], list[NDArray[np.float64]]()
        for term, offsets in enumerate(find_occurrences(segment, self._terms)):
            if len(inside := offsets[(offsets >= first) & (offsets < last)]):
                ids = self._terms.ids[self._terms.starts[term] : self._terms.ends[term]]
                found = resolve_matches(segment, inside, ids, b"", 0)
                starts.append(found.starts - first)
                ends.append(found.ends - first)
                weights.append(np.full(len(inside), self._weights[term] / len(inside)))
        return WeightedRanges(
            segment.document(number),
            part.labels(number)["language"],
            *map(np.concatenate, (starts, ends, weights)),
        )

    def _postings(self, part: IndexPart, limits: SearchLimits | None = None) -> _Postings:
        """Count each term in each document of a segment."""
        # Sorted offsets make the search for their documents sequential, and group equal pairs.
        by_term = [np.sort(offsets) for offsets in find_occurrences(part.segment, self._terms)]
        offsets = np.concatenate([np.empty(0, np.int64), *by_term])
        terms = np.repeat(np.arange(len(by_term)), np.fromiter(map(len, by_term), np.int64))
        documents = np.searchsorted(part.segment.starts[1:-1], offsets, "right")
        if limits:
            searched = offsets < limits(part)[documents]
            terms, documents = terms[searched], documents[searched]
        firsts = np.flatnonzero(np.diff(terms << 32 | documents, prepend=-1))
        return _Postings(terms[firsts], documents[firsts], np.diff(firsts, append=len(terms)))


def resolve_search_hits(
    query: KeywordQuery,
    ranked: Sequence[RankedDocument],
    limits: SearchLimits | None,
    exposure: Exposure | None,
    until: StepRef | None,
) -> list[SearchHit]:
    """Give each document its record's id, its redacted passage and its training steps."""
    passages = best_passages([query.matches(document, limits) for document in ranked])
    hits = []
    for (score, part, number), passage in zip(ranked, passages, strict=True):
        labels, steps = part.labels(number), list[TrainingStep]()
        if exposure and until and labels["split"] == TRAIN:
            text = part.segment.document(number)
            steps = exposure.steps(
                TrainingDocument(part.shard, part.training_number(number), text), until
            )
        origin = part.source, labels["file"], labels["row"]
        hits.append(
            SearchHit("{}/{}:{}".format(*origin), score, *origin, passage, steps, labels["split"])
        )
    return hits


def _best(documents: list[RankedDocument], count: int) -> list[RankedDocument]:
    return heapq.nlargest(count, documents, lambda document: document.score)


def _split_terms(query: TraceQuery) -> tuple[Phrases, IntArray]:
    """List a query's distinct terms, and how often it has each."""
    ids, is_han = query.ids.astype(np.uint64), query.ids < WORD_FLAG
    pairs = np.flatnonzero(is_han[:-1] & is_han[1:] & (query.ends[:-1] == query.starts[1:]))
    keys = np.append(ids, ids[pairs] << np.uint64(32) | ids[pairs + 1])
    _, firsts, repeats = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(firsts)
    starts = np.append(np.arange(len(ids)), pairs)[firsts[order]]
    return Phrases(query.ids, starts, starts + 1 + (firsts[order] >= len(ids))), repeats[order]
