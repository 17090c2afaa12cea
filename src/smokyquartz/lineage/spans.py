"""Choose the stretches of a text that are worth showing: the longest and rarest that occur."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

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


class Query:
    def __init__(self, text: str) -> None:
        if len(text) > MOST_CHARACTERS:
            raise QuartzError(
                f"The text has {len(text):,} characters, and a trace takes up to "
                f"{MOST_CHARACTERS:,}. Trace it in parts."
            )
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
    stretches = [np.array(buckets(part.segment, query.ids)) for part in parts]
    counts = sum((highs - lows for lows, highs in stretches), np.zeros(size, np.int64))

    def match_ends(starts: Offsets) -> Offsets:
        rests, lengths = Phrases(query.ids, starts, np.full(len(starts), size)), 0 * starts
        for part, own in zip(parts, stretches, strict=True):
            lows, highs = own.take(starts, axis=1)
            found = longest_openings(part.segment, rests, lows, highs, limits(part))
            np.maximum(lengths, found, out=lengths)
        return starts + lengths

    # Ends never fall, so those between two equal ones need no search. Or a long copy would be
    # read again from each of its units.
    marks = np.append(match_ends(places[::_STRIDE]), size)
    ends = marks[places // _STRIDE]
    open_places = places[(ends < marks[places // _STRIDE + 1]) & (places % _STRIDE > 0)]
    ends[open_places] = match_ends(open_places)

    firsts = np.flatnonzero((ends > places) & (np.diff(ends, prepend=0) > 0))
    total = max(sum(len(part.segment.suffixes) for part in parts), 1)
    nats = np.append(0, np.cumsum(np.log(total / np.maximum(counts, 1))))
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
