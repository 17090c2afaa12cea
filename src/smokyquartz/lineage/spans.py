"""Choose the stretches of a text that are worth showing: the longest and rarest that occur."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.errors import QuartzError
from smokyquartz.index.reader import Part
from smokyquartz.index.search import Phrases, buckets, longest_openings, searchable
from smokyquartz.text.kernel import Offsets, Words, view_texts
from smokyquartz.text.units import split_units
from smokyquartz.tokenizer.engine import valid_text

MOST_CHARACTERS = 20_000
_STRIDE = 32

Limits = Callable[[Part], Offsets]  # the byte up to which each document is searched


class Wanted(NamedTuple):
    """Some consecutive units of the text."""

    ids: Words
    start: int  # in characters
    end: int
    text: str
    lead: int  # its bytes before the first unit
    surprise: float  # in nats, were its units drawn one by one


def refuse_too_long(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise QuartzError(
            f"A trace takes up to {MOST_CHARACTERS:,} characters, and the text has more. "
            "Trace it in parts."
        )


class Query:
    def __init__(self, text: str) -> None:
        refuse_too_long(text)
        encoded = view_texts(pa.array([valid_text(text)], pa.string()))
        units = split_units(encoded)
        self.text, self.ids = text, searchable(units.ids)
        self._starts = np.cumsum(encoded.data & 0xC0 != 0x80)[units.starts] - 1
        self._ends = self._starts + units.lengths

    def wanted(self, first: int, last: int, surprise: float = 0) -> Wanted:
        """Signs at either end of the text belong to the span next to them: `i++` is not `i`."""
        start, end = int(self._starts[first]), int(self._ends[last - 1])
        wide = start if first else len(self.text) - len(self.text.lstrip())
        end = end if last < len(self.ids) else len(self.text.rstrip())
        lead = len(self.text[wide:start].encode())
        return Wanted(self.ids[first:last], wide, end, self.text[wide:end], lead, surprise)


def best_spans(query: Query, parts: Sequence[Part], limits: Limits, most: int) -> list[Wanted]:
    """None lies inside another match, and at least half of each is in no better one."""
    size, places = len(query.ids), np.arange(len(query.ids))
    ends = _match_ends(query.ids, parts, limits)
    firsts = np.flatnonzero((ends > places) & (np.diff(ends, prepend=0) > 0))
    nats = np.append(0, np.cumsum(_surprises(query.ids, parts)))
    surprises = nats[ends] - nats[places]
    chosen: dict[bytes, Wanted] = {}  # one that the text repeats is given once
    covered = np.zeros(size, bool)
    for first in firsts[np.argsort(-surprises[firsts], kind="stable")].tolist():
        own = slice(first, int(ends[first]))
        if len(chosen) < most and covered[own].mean() <= 0.5:
            covered[own] = True
            span = query.wanted(first, own.stop, float(surprises[first]))
            chosen.setdefault(span.ids.tobytes(), span)
    return list(chosen.values())


def _match_ends(ids: Words, parts: Sequence[Part], limits: Limits) -> Offsets:
    """For each unit, where the longest match that starts with it ends."""

    def search(starts: Offsets) -> Offsets:
        rests, lengths = Phrases(ids, starts, np.full(len(starts), len(ids))), np.zeros_like(starts)
        for part in parts:
            np.maximum(lengths, longest_openings(part.segment, rests, limits(part)), out=lengths)
        return starts + lengths

    # Ends never fall, so those between two equal ones need no search. Otherwise a long copy would
    # be read again from each of its units.
    places = np.arange(len(ids))
    marks = np.append(search(np.arange(0, len(ids), _STRIDE)), len(ids))
    ends = marks[places // _STRIDE]
    unknown = places[(ends < marks[places // _STRIDE + 1]) & (places % _STRIDE > 0)]
    ends[unknown] = search(unknown)
    return ends


def _surprises(ids: Words, parts: Sequence[Part]) -> NDArray[np.float64]:
    distinct, which = np.unique(ids, return_inverse=True)
    counts, total = np.zeros(len(distinct), np.int64), 1
    for part in parts:
        lows, highs = buckets(part.segment, distinct)
        counts, total = counts + highs - lows, total + len(part.segment.suffixes)
    return np.log(total / np.maximum(counts[which], 1))
