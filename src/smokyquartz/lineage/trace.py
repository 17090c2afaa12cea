"""`quartz trace`: find a text's spans in the corpus, and the steps that trained on them.

The suffix-array index gives the longest match from each unit of the text. The rarest maximal
matches are kept as spans, and the documents that hold each span are ranked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.schema import TRAIN
from smokyquartz.core.text.characters import DIGIT, FOLDED, HAN, LETTER, character_table
from smokyquartz.core.text.kernel import Offsets, UInt32Array, view_strings
from smokyquartz.core.text.units import split_units
from smokyquartz.lineage.exposure import Exposure, StepRef, TrainingDocument
from smokyquartz.lineage.index.search import (
    Phrases,
    bucket_bounds,
    escape_separator,
    extend_prefix_matches,
    find_occurrences,
    resolve_matches,
)
from smokyquartz.lineage.index.stage import IndexPart
from smokyquartz.lineage.nested_spans import find_nested_spans
from smokyquartz.lineage.redaction import Excerpt, redact_excerpts
from smokyquartz.lineage.results import (
    NO_UNITS_NOTE,
    RANKED_OCCURRENCES,
    TextTrace,
    TraceHit,
    TraceSpan,
)
from smokyquartz.tokens.tokenizer.engine import require_utf8

MAX_TRACE_CHARACTERS = 20_000
_STRIDE = 32  # units between the matches that are searched first
_CONTEXT_BYTES = 150  # shown on each side of a match

# Gives the byte offset up to which each of a part's documents is searched.
SearchLimits = Callable[[IndexPart], Offsets]


class QuerySpan(NamedTuple):
    """Consecutive units of the traced text."""

    ids: UInt32Array
    start: int  # in characters
    end: int
    text: str
    lead: int  # the bytes of `text` before the first unit
    surprisal: float  # its surprisal under the corpus's unigram model, in nats
    nested: bool = False  # whether it is part of a longer span that has fewer occurrences
    repeats: tuple[tuple[int, int], ...] = ()  # the start and end of its other places in the text


def check_trace_length(text: str) -> None:
    """Raise if a text is too long to trace."""
    if len(text) > MAX_TRACE_CHARACTERS:
        raise QuartzError(
            f"A trace takes up to {MAX_TRACE_CHARACTERS:,} characters, and the text has more. "
            "Trace it in parts."
        )


class TraceQuery:
    """A text to trace, split into units. It must fold scripts if and only if the index does."""

    def __init__(self, text: str, fold_scripts: bool = True) -> None:
        check_trace_length(text)
        encoded = view_strings(pa.array([require_utf8(text)], pa.string()))
        units = split_units(encoded, fold_scripts)
        self.text, self.ids = text, escape_separator(units.ids)
        self.starts = np.cumsum(encoded.data & 0xC0 != 0x80)[units.starts] - 1
        self.ends = self.starts + units.lengths

    def span(self, first: int, last: int, surprisal: float = 0) -> QuerySpan:
        """Return the span of the units from `first` up to `last`.

        Symbols at either end of the text belong to the span next to them: `i++` is not `i`.
        """
        start, end = int(self.starts[first]), int(self.ends[last - 1])
        text_start = start if first else len(self.text) - len(self.text.lstrip())
        end = end if last < len(self.ids) else len(self.text.rstrip())
        lead = len(self.text[text_start:start].encode())
        return QuerySpan(
            self.ids[first:last], text_start, end, self.text[text_start:end], lead, surprisal
        )


def select_spans(
    query: TraceQuery, parts: Sequence[IndexPart], limits: SearchLimits, nested: bool = True
) -> list[QuerySpan]:
    """List the maximal matches and their `nested` spans, the rarest first by unigram surprisal.

    At least half of each maximal match is outside all rarer ones.
    """
    size, positions = len(query.ids), np.arange(len(query.ids))
    ends = _match_ends(query.ids, parts, limits)
    firsts = np.flatnonzero((ends > positions) & (np.diff(ends, prepend=0) > 0))
    nats = np.append(0, np.cumsum(_unit_surprisals(query.ids, parts)))
    surprisals = nats[ends] - nats[positions]
    chosen: dict[bytes, QuerySpan] = {}  # a span that the text repeats is given once
    covered, maximal = np.zeros(size, bool), []
    for first in firsts[np.argsort(-surprisals[firsts], kind="stable")].tolist():
        units = slice(first, int(ends[first]))
        if covered[units].mean() <= 0.5:
            covered[units] = True
            span = query.span(first, units.stop, float(surprisals[first]))
            if (given := chosen.setdefault(key := span.ids.tobytes(), span)) is not span:
                chosen[key] = given._replace(repeats=(*given.repeats, (span.start, span.end)))
            maximal.append(range(first, units.stop))
    for part in find_nested_spans(query.ids, nats, maximal, parts) if nested else ():
        span = query.span(part.start, part.stop, float(nats[part.stop] - nats[part.start]))
        chosen.setdefault(span.ids.tobytes(), span._replace(nested=True))
    return sorted(chosen.values(), key=lambda span: -span.surprisal)


class Occurrence(NamedTuple):
    """One place where a span occurs in the index."""

    part: IndexPart
    document: int
    start: int  # a byte offset in that document
    end: int
    exact: bool


class SpanMatches(NamedTuple):
    """A span's number of occurrences, and the best of them."""

    total: int
    exact: int | None  # None if only a sample was examined
    best: list[Occurrence]
    left_out: int  # the other documents among those that were ranked


class _OccurrenceTable(NamedTuple):
    """A span's occurrences, as parallel arrays."""

    parts: Offsets
    starts: Offsets
    ends: Offsets
    documents: Offsets
    exact: Offsets
    seen: Offsets

    @property
    def keys(self) -> Offsets:
        """A number that identifies each occurrence's document across all index parts."""
        return self.parts << 32 | self.documents


class OccurrenceRanker(NamedTuple):
    """Counts the occurrences of spans, and picks the best documents for each."""

    parts: Sequence[IndexPart]
    seen: SearchLimits  # how far each document was trained on
    only_seen: bool

    def rank(self, spans: Sequence[QuerySpan], max_documents: int) -> list[SpanMatches]:
        """Rank exact matches first, then those trained on, then documents with more of the text."""
        if not spans:
            return []
        ends = np.cumsum([len(span.ids) for span in spans])
        phrases = Phrases(np.concatenate([s.ids for s in spans]), np.append(0, ends[:-1]), ends)
        by_part = [find_occurrences(part.segment, phrases) for part in self.parts]
        results = [
            self._sample_occurrences(
                span,
                [part_matches[number] for part_matches in by_part],
                max(RANKED_OCCURRENCES, 20 * max_documents),
            )
            for number, span in enumerate(spans)
        ]
        span_documents = [np.unique(table.keys) for _, _, table in results]
        documents, inverse = np.unique(np.concatenate(span_documents), return_inverse=True)
        surprisals = np.repeat([span.surprisal for span in spans], [*map(len, span_documents)])
        document_scores, ranked = np.bincount(inverse, surprisals), []
        for span, (total, exact, table) in zip(spans, results, strict=True):
            scores = document_scores[np.searchsorted(documents, table.keys)]
            order = np.lexsort([table.starts, table.keys, -scores, -table.seen, -table.exact])
            best: list[Occurrence] = []
            left_out = len(np.unique(table.keys))
            for occurrence in self._first_in_each_document(table, order):
                if len(best) == max_documents:
                    break
                left_out -= 1
                if occurrence.exact or _is_same_text(span.text, occurrence):
                    best.append(occurrence)
                else:
                    total -= 1
            ranked.append(SpanMatches(total, exact, best, left_out))
        return ranked

    def list_documents(self, span: QuerySpan, start: int, count: int) -> SpanMatches:
        """Examine all of a span's occurrences, and list `count` of its documents after `start`.

        Exact matches come first, then those trained on, and equal ones in the corpus's order.
        """
        phrase = Phrases(span.ids, np.array([0]), np.array([len(span.ids)]))
        by_rank: list[list[Occurrence]] = [[], [], [], []]
        total = exact = documents = 0
        for part in self.parts:
            if not len(positions := np.sort(find_occurrences(part.segment, phrase)[0])):
                continue
            found = resolve_matches(
                part.segment, positions, span.ids, span.text.encode(), span.lead
            )
            seen = found.ends <= self.seen(part)[found.documents]
            kept = np.flatnonzero(seen) if self.only_seen else np.arange(len(seen))
            ranks = 2 * ~found.exact + ~seen
            kept = kept[np.argsort(4 * found.documents[kept] + ranks[kept], kind="stable")]
            best = kept[np.diff(found.documents[kept], prepend=-1) > 0]
            total, documents = total + len(kept), documents + len(best)
            exact += int(found.exact[kept].sum())
            for rank, listed in enumerate(by_rank):
                listed += (
                    _occurrence(part, *(int(column[at]) for column in found))
                    for at in best[ranks[best] == rank][: start + count - len(listed)]
                )
        page = [*chain(*by_rank)][start : start + count]
        true = [hit for hit in page if hit.exact or _is_same_text(span.text, hit)]
        return SpanMatches(total - len(page) + len(true), exact, true, documents - len(page))

    def _sample_occurrences(
        self, span: QuerySpan, positions: Sequence[UInt32Array], sample: int
    ) -> tuple[int, int | None, _OccurrenceTable]:
        """Return a span's count, its exact count, and a sample to rank that favours the best."""
        total = unfiltered = sum(map(len, positions))
        stride = 1 if self.only_seen else max(total // sample, 1)
        span_bytes, exact = span.text.encode(), 0
        tables = [np.empty((len(_OccurrenceTable._fields), 0), np.int64)]
        for number, (part, part_positions) in enumerate(zip(self.parts, positions, strict=True)):
            if not len(part_positions):
                continue
            matches = resolve_matches(
                part.segment, part_positions[::stride], span.ids, span_bytes, span.lead
            )
            seen = matches.ends <= self.seen(part)[matches.documents]
            kept = np.flatnonzero(seen) if self.only_seen else np.arange(len(seen))
            total -= len(seen) - len(kept)
            exact += int(matches.exact[kept].sum())
            quota = -(-sample * len(part_positions) // unfiltered)
            kept = kept[np.lexsort([~seen[kept], ~matches.exact[kept]])[:quota]]
            tables.append(
                np.array([np.full(len(kept), number), *(c[kept] for c in (*matches, seen))])
            )
        return total, exact if stride == 1 else None, _OccurrenceTable(*np.hstack(tables))

    def _first_in_each_document(
        self, table: _OccurrenceTable, order: Offsets
    ) -> Iterator[Occurrence]:
        firsts = np.unique(table.keys[order], return_index=True)[1]
        for column in order[np.sort(firsts)]:
            part, *match, _ = (int(row[column]) for row in table)
            yield _occurrence(self.parts[part], *match)


class Tracer:
    """Traces texts in an index. With a `checkpoint`, only in what was trained on by then."""

    def __init__(
        self, parts: Sequence[IndexPart], exposure: Exposure | None, checkpoint: StepRef | None
    ) -> None:
        self._parts, self._exposure, self._checkpoint = parts, exposure, checkpoint
        self._until = checkpoint or (exposure.last_step if exposure else None)
        self._ranker = OccurrenceRanker(parts, self._seen_limits, checkpoint is not None)

    def trace(
        self, query: TraceQuery, spans: int, documents: int, nested: bool | None = False
    ) -> TextTrace:
        """Find the query's best spans, each with its best documents, and count the other spans."""
        if not len(query.ids):
            return replace(self._result(query, []), note=NO_UNITS_NOTE)
        limits = (
            self._seen_limits if self._checkpoint else lambda part: part.segment.starts[1:].copy()
        )
        found = select_spans(query, self._parts, limits, nested is not None)
        listable = [span for span in found if nested or not span.nested]
        shown = listable[:spans]
        resolved = self._resolve_spans(shown, self._ranker.rank(shown, documents))
        # A match is rare if its units, drawn one by one, would not be expected in the corpus.
        min_surprisal = np.log1p(sum(len(part.segment.suffixes) for part in self._parts))
        rare = [span for span in listable[spans:] if span.surprisal > min_surprisal]
        others = [(span.start, span.end) for span in rare]
        others += (repeat for span in shown + rare for repeat in span.repeats)
        return replace(
            self._result(query, [span for span in resolved if span.count]),
            spans_left_out=len(found) - len(shown),
            other_matches=sorted(others),
        )

    def count(self, query: TraceQuery, documents: int, start: int = 0) -> TextTrace:
        """Count the whole query as one phrase, and list its documents after the first `start`."""
        span = query.span(0, len(query.ids))
        matches = self._ranker.list_documents(span, start, documents)
        return self._result(query, self._resolve_spans([span], [matches]))

    def _result(self, query: TraceQuery, spans: list[TraceSpan]) -> TextTrace:
        checkpoint = str(self._checkpoint) if self._checkpoint else None
        return TextTrace(query.text, spans, self._until is not None, checkpoint)

    def _seen_limits(self, part: IndexPart) -> Offsets:
        """Return the byte offset up to which each of a part's documents was trained on."""
        if self._exposure and self._until:
            return self._exposure.seen_limits(part, self._until)
        return part.segment.starts[:-1]

    def _resolve_spans(
        self, spans: Sequence[QuerySpan], ranked: Sequence[SpanMatches]
    ) -> list[TraceSpan]:
        pairs = list(zip(spans, ranked, strict=True))
        hits = iter(
            self._resolve_hits(
                [(span, occurrence) for span, matches in pairs for occurrence in matches.best]
            )
        )
        return [
            TraceSpan(
                *(span.text, span.start, span.end, len(span.ids), matches.total, matches.exact),
                documents=[next(hits) for _ in matches.best],
                documents_left_out=matches.left_out,
                nested=span.nested,
            )
            for span, matches in pairs
        ]

    def _resolve_hits(self, occurrences: Sequence[tuple[QuerySpan, Occurrence]]) -> list[TraceHit]:
        """Give each occurrence its record's id, its redacted passage and its training steps."""
        labels = [occurrence.part.labels(occurrence.document) for _, occurrence in occurrences]
        excerpts = [
            _excerpt(*pair, label["language"])
            for pair, label in zip(occurrences, labels, strict=True)
        ]
        passages = redact_excerpts(excerpts, _CONTEXT_BYTES)
        hits = []
        for (_, occurrence), label, excerpt, passage in zip(
            occurrences, labels, excerpts, passages, strict=True
        ):
            part, steps, excluded = occurrence.part, [], []
            if self._exposure and self._until and label["split"] == TRAIN:
                document = TrainingDocument(
                    part.shard, part.training_number(occurrence.document), excerpt.text
                )
                steps = self._exposure.steps(document, self._until, (excerpt.start, excerpt.end))
                excluded = self._exposure.excluding_phases(document)
            origin = part.source, label["file"], label["row"]
            record, bounds = "{}/{}:{}".format(*origin), excerpt.in_characters()
            hits.append(
                TraceHit(
                    *(record, *origin, label["split"], *bounds, *passage, occurrence.exact),
                    steps=steps,
                    excluded=excluded,
                )
            )
        return hits


def _occurrence(part: IndexPart, start: int, end: int, document: int, exact: int) -> Occurrence:
    """Convert a row of `PhraseMatches`, whose offsets are in the segment."""
    base = int(part.segment.starts[document])
    return Occurrence(part, document, start - base, end - base, bool(exact))


def _match_ends(ids: UInt32Array, parts: Sequence[IndexPart], limits: SearchLimits) -> Offsets:
    """For each unit, find the end of the longest match that starts with it."""

    def search(starts: Offsets) -> Offsets:
        suffixes, lengths = (
            Phrases(ids, starts, np.full(len(starts), len(ids))),
            np.zeros_like(starts),
        )
        for part in parts:
            extend_prefix_matches(part.segment, suffixes, limits(part), lengths)
        return starts + lengths

    # Match ends never decrease, so units between two equal ends need no search. Otherwise a long
    # copied passage would be compared again from each of its units.
    positions = np.arange(len(ids))
    sampled_ends = np.append(search(np.arange(0, len(ids), _STRIDE)), len(ids))
    ends = sampled_ends[positions // _STRIDE]
    unknown = positions[(ends < sampled_ends[positions // _STRIDE + 1]) & (positions % _STRIDE > 0)]
    ends[unknown] = search(unknown)
    return ends


def _unit_surprisals(ids: UInt32Array, parts: Sequence[IndexPart]) -> NDArray[np.float64]:
    """Return each unit's negative log frequency in the corpus."""
    distinct, inverse = np.unique(ids, return_inverse=True)
    counts, total = np.zeros(len(distinct), np.int64), 1
    for part in parts:
        lows, highs = bucket_bounds(part.segment, distinct)
        counts, total = counts + highs - lows, total + len(part.segment.suffixes)
    return np.log(total / np.maximum(counts[inverse], 1))


def _is_same_text(text: str, occurrence: Occurrence) -> bool:
    """Rule out a hash collision: a word shares its id with about one other in a billion."""
    match = occurrence.part.segment.document(occurrence.document)[occurrence.start : occurrence.end]
    return np.array_equal(_fold(text), _fold(str(match.data, "utf-8")))


def _fold(text: str) -> UInt32Array:
    """Return a text's letters, digits and Han characters, folded for case, width and script."""
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    entries = character_table(fold_scripts=True).take(code_points, mode="clip")
    return np.asarray(entries[entries & (HAN | LETTER | DIGIT) > 0] & FOLDED)


def _excerpt(span: QuerySpan, occurrence: Occurrence, language: str | None) -> Excerpt:
    """Return an occurrence's excerpt. An exact one includes the symbols at its span's ends."""
    start = occurrence.start - span.lead * occurrence.exact
    end = start + len(span.text.encode()) if occurrence.exact else occurrence.end
    return Excerpt(occurrence.part.segment.document(occurrence.document), language, start, end)
