"""Count where spans occur, and pick the best document or few for each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from smokyquartz.index.reader import Part
from smokyquartz.index.search import Phrases, examine, occurrences
from smokyquartz.lineage.spans import Limits, Wanted
from smokyquartz.text.characters import DIGIT, FOLDED, HAN, LETTER, character_table
from smokyquartz.text.kernel import Offsets, Words

_SAMPLE = 4000  # occurrences of a span that are ranked


class Place(NamedTuple):
    part: Part
    document: int
    start: int  # bytes of that document
    end: int
    exact: bool


class Tally(NamedTuple):
    total: int
    exact: int | None  # None if only a sample was examined
    best: list[Place]


class _Found(NamedTuple):
    """A span's occurrences: a column for each."""

    parts: Offsets
    starts: Offsets
    ends: Offsets
    documents: Offsets
    exact: Offsets
    seen: Offsets

    @property
    def keys(self) -> Offsets:
        """The same for those in one document."""
        return self.parts << 32 | self.documents


class Finder(NamedTuple):
    parts: Sequence[Part]
    seen: Limits  # how far each document was trained on
    only_seen: bool
    every: bool  # whether to examine all occurrences, and not only those that are ranked

    def tally(self, spans: Sequence[Wanted], most: int) -> list[Tally]:
        """Exact matches come first, then those trained on, then documents with more of the text."""
        if not spans:
            return []
        ends = np.cumsum([len(span.ids) for span in spans])
        phrases = Phrases(np.concatenate([s.ids for s in spans]), np.append(0, ends[:-1]), ends)
        by_part = [occurrences(part.segment, phrases) for part in self.parts]
        results = [
            self._examine(span, [own[number] for own in by_part], max(_SAMPLE, 20 * most))
            for number, span in enumerate(spans)
        ]
        holders = [np.unique(found.keys) for _, _, found in results]
        documents, which = np.unique(np.concatenate(holders), return_inverse=True)
        surprises = np.repeat([span.surprise for span in spans], [*map(len, holders)])
        worths, tallies = np.bincount(which, surprises), []
        for span, (total, exact, found) in zip(spans, results, strict=True):
            shared = worths[np.searchsorted(documents, found.keys)]
            order = np.lexsort([found.starts, found.keys, -shared, -found.seen, -found.exact])
            best: list[Place] = []
            for place in self._first_in_each_document(found, order):
                if len(best) == most:
                    break
                if place.exact or _spelt_alike(span.text, place):
                    best.append(place)
                else:
                    total -= 1
            tallies.append(Tally(total, exact, best))
        return tallies

    def _examine(
        self, span: Wanted, places: Sequence[Words], sample: int
    ) -> tuple[int, int | None, _Found]:
        """The count, how many are exact, and a sample to rank that has the best in it."""
        total = whole = sum(map(len, places))
        stride = 1 if self.every or self.only_seen else max(total // sample, 1)
        spelling, exact = span.text.encode(), 0
        tables = [np.empty((len(_Found._fields), 0), np.int64)]
        for number, (part, own) in enumerate(zip(self.parts, places, strict=True)):
            if not len(own):
                continue
            found = examine(part.segment, own[::stride], span.ids, spelling, span.lead)
            seen = found.ends <= self.seen(part)[found.documents]
            kept = np.flatnonzero(seen) if self.only_seen else np.arange(len(seen))
            total -= len(seen) - len(kept)
            exact += int(found.exact[kept].sum())
            share = -(-sample * len(own) // whole)
            kept = kept[np.lexsort([~seen[kept], ~found.exact[kept]])[:share]]
            tables.append(
                np.array([np.full(len(kept), number), *(c[kept] for c in (*found, seen))])
            )
        return total, exact if stride == 1 else None, _Found(*np.hstack(tables))

    def _first_in_each_document(self, found: _Found, order: Offsets) -> Iterator[Place]:
        firsts = np.unique(found.keys[order], return_index=True)[1]
        for column in order[np.sort(firsts)]:
            part, start, end, document, exact, _ = (int(row[column]) for row in found)
            base = int(self.parts[part].segment.starts[document])
            yield Place(self.parts[part], document, start - base, end - base, bool(exact))


def _spelt_alike(text: str, place: Place) -> bool:
    """A word's id is a hash, which it shares with about one other in a billion."""
    match = place.part.segment.document(place.document)[place.start : place.end]
    return np.array_equal(_folded(text), _folded(str(match.data, "utf-8")))


def _folded(text: str) -> Words:
    entries = character_table().take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")
    return np.asarray(entries[entries & (HAN | LETTER | DIGIT) > 0] & FOLDED)
