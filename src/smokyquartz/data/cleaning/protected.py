"""Find the code, formulas and tables in a batch of texts, which prose edits must leave alone.

A kernel finds what has delimiters: fences, backticks and TeX. It also lists the few lines that may
be undelimited code or table rows, and the regular expressions of `patterns.toml` decide on those.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.text.delimiters import CODE, FORMULA, INLINE_CODE, TABLE, scan_delimiters
from smokyquartz.core.text.kernel import Offsets, StringBuffer
from smokyquartz.core.text.spans import Spans, matches_at, read_spans, to_arrow
from smokyquartz.data.cleaning.patterns import builtin_table, entry_regex

__all__ = ["CODE", "FORMULA", "INLINE_CODE", "TABLE", "Protected", "find_protected"]

_MIN_TABLE_ROWS = 3


class Protected(NamedTuple):
    """The protected spans of a batch. Those of `CODE` and `TABLE` are whole lines."""

    spans: Spans
    kinds: Offsets

    def kind_of(self, spans: Spans) -> Offsets:
        """Return the kind of the first protected span that each span overlaps, or 0."""
        first = np.searchsorted(self.spans.ends, spans.starts, "right")
        overlaps = first < np.searchsorted(self.spans.starts, spans.ends)
        return np.asarray(np.append(self.kinds, 0)[first] * overlaps)

    def splits(self, spans: Spans) -> NDArray[np.bool_]:
        """Return which spans start or end inside a protected span."""
        return np.asarray((self._around(spans.starts) >= 0) | (self._around(spans.ends) >= 0))

    def spare(self, texts: StringBuffer, cuts: Spans) -> Spans:
        """Take out of cuts of whole lines all fenced code, and any span that they would split.

        Other spans may go whole, such as a table in a footer or the remains of a script.
        """
        spared = (self.kinds == CODE) & matches_at(texts, self.spans.starts, "```", "~~~")
        split = np.append(self._around(cuts.starts), self._around(cuts.ends))
        spared[split[split >= 0]] = True
        _, starts, ends = self.spans.where(spared)
        # Cuts and spared spans are each disjoint, so what is left of a cut has a depth of 1.
        edges = np.concatenate([cuts.starts, ends, cuts.ends, starts])
        steps = np.repeat([1, -1], len(edges) // 2)
        order = np.lexsort([steps, edges])
        edges, left = edges[order], np.flatnonzero(np.cumsum(steps[order]) == 1)
        starts, ends = edges[left], edges[left + 1]
        rows = np.searchsorted(texts.offsets, starts, "right") - 1
        # One line feed stays between the lines on either side.
        inner = (starts > texts.offsets[rows]) & (ends < texts.offsets[rows + 1])
        changed = ~(np.isin(starts, cuts.starts) & np.isin(ends, cuts.ends))
        starts += inner & changed & matches_at(texts, starts, "\n") & ~matches_at(texts, ends, "\n")
        return Spans(rows, starts, ends).where(starts < ends)

    def moved(self, replaced: Spans, new_sizes: Offsets) -> "Protected":
        """Return where the spans lie once `replaced` has given way to strings of these sizes."""
        shifts = np.append(0, np.cumsum(new_sizes - (replaced.ends - replaced.starts)))
        rows, starts, ends = self.spans
        before = np.searchsorted(replaced.starts, starts)
        starts = np.maximum(starts, np.append(0, replaced.ends)[before]) + shifts[before]
        before = np.searchsorted(replaced.ends, ends, "right")
        next_starts = np.append(replaced.starts, np.iinfo(np.int64).max)
        ends = np.minimum(ends, next_starts[before]) + shifts[before]
        return Protected(Spans(rows, starts, ends).where(starts < ends), self.kinds[starts < ends])

    def _around(self, positions: Offsets) -> Offsets:
        """Return the index of the span that each position lies strictly inside, or -1."""
        index = np.searchsorted(self.spans.starts, positions) - 1
        return np.where(positions < np.append(self.spans.ends, 0)[index], index, -1)


def find_protected(texts: StringBuffer) -> Protected:
    """Find each text's code, formulas and tables, in time linear in its length."""
    delimited, code_lines, table_rows = scan_delimiters(texts)
    found = np.hstack([delimited, _code_blocks(texts, code_lines), _tables(texts, table_rows)])
    starts, ends, kinds = found[:, np.lexsort([-found[1], found[0]])]
    # Spans that overlap become one, of the kind of the outermost.
    first = np.flatnonzero(starts >= np.append(0, np.maximum.accumulate(ends)[:-1]))
    rows = np.searchsorted(texts.offsets, starts[first], "right") - 1
    return Protected(Spans(rows, starts[first], np.maximum.reduceat(ends, first)), kinds[first])


def _code_blocks(texts: StringBuffer, lines: Offsets) -> Offsets:
    """Find undelimited code. Returns `[start, end or kind, block]`.

    In a run of candidate lines, a block reaches from the first that is surely code to the last,
    and on over the indented lines that follow.
    """
    starts, _, runs = lines
    sure = _matches(_line_strings(texts, lines), "code")
    indented = matches_at(texts, starts, "  ", "\t")
    indices = np.arange(len(starts))
    above = np.maximum.accumulate(np.where(sure, indices, -1))
    below = np.minimum.accumulate(np.where(sure, indices, len(starts))[::-1])[::-1]
    follows = np.append(runs, -1)[above] == runs
    trails = np.maximum.accumulate(np.where(indented, -1, indices)) <= above
    return _merge_runs(lines[:, follows & (trails | (np.append(runs, -1)[below] == runs))], CODE)


def _tables(texts: StringBuffer, lines: Offsets) -> Offsets:
    """Find tables: rows around a Markdown delimiter row, and runs of rows with clear columns."""
    strings, runs = _line_strings(texts, lines), lines[2]
    ruled = np.isin(runs, runs[_matches(strings, "delimiter_row")])
    is_row = _matches(strings, "table_row")
    return _merge_runs(
        lines[:, ruled | (np.bincount(runs, is_row)[runs] >= _MIN_TABLE_ROWS)], TABLE
    )


def _line_strings(texts: StringBuffer, lines: Offsets) -> pa.Array:
    return to_arrow(*read_spans(texts, Spans(lines[2], lines[0], lines[1])))


def _matches(strings: pa.Array, name: str) -> NDArray[np.bool_]:
    if not len(strings):  # which spares compiling the pattern
        return np.zeros(0, bool)
    pattern = entry_regex(builtin_table("patterns")["lines"][name])
    return np.asarray(pc.match_substring_regex(strings, pattern).to_numpy(False))


def _merge_runs(lines: Offsets, kind: int) -> Offsets:
    """Make one span of the lines of each run."""
    starts, ends, runs = lines
    first, last = np.diff(runs, prepend=-1) > 0, np.diff(runs, append=-1) != 0
    return np.array([starts[first], ends[last], np.full(first.sum(), kind)])
