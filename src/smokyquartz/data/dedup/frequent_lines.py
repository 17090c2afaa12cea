"""Decide which of a text's frequent passages are boilerplate.

Frequency alone does not show it: headings, the steps of recipes and famous quotations repeat too.
So the share of documents that a passage needs depends on where it stands, on its length, and on
whether it has site terms, such as "subscribe" or "copyright".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.text.kernel import Offsets, StringBuffer
from smokyquartz.core.text.lines import STOP, Lines
from smokyquartz.core.text.spans import Spans, matches_at, read_spans, to_arrow, whole_texts
from smokyquartz.core.text.units import split_units
from smokyquartz.data.cleaning.edits import COUNTED_EDITS
from smokyquartz.data.cleaning.patterns import builtin_table, entry_regex, phrase_matcher
from smokyquartz.data.cleaning.protected import find_protected
from smokyquartz.data.dedup.passages import LINE, SENTENCE, SUFFIX, Passages

Mask = NDArray[np.bool_]

# The share of the documents of its site, or of its source, that a passage needs.
_AT_EDGE_WITH_TERMS, _AT_EDGE = 0.0001, 0.01
_INSIDE_WITH_TERMS, _INSIDE = 0.01, 0.5
_SIGN_OFF = 0.05  # a last word that is no sentence, such as a wire service's (完)
_BAR_SUFFIX, _DASH_SUFFIX = 0.0001, 0.002

_LONG_BYTES = 60  # about 20 Han characters, or 11 words
_HEAD_BYTES = 150  # a run of frequent passages that starts so early has only a title before it
_GAP_BYTES = 40  # of other text within a run or after it, such as a date
_MIN_LEFT_BYTES = 50  # a text that would keep less stays whole
_LABEL_SHARE = 0.5  # of a passage's units, for it to be a button or a link
_MIN_MENU_UNITS = 4
_TERM_LISTS = ("site", "notices", "notice_terms")


class _TextFeatures(NamedTuple):
    """The features of each passage that depend on its text alone."""

    terms: Offsets  # how many different site terms it has; an address counts as two
    is_content: Mask  # a quotation, a marked heading, a list item, a formula or the like
    has_words: Mask


def choose_cuts(
    texts: StringBuffer,
    lines: Lines,
    passages: Passages,
    shares: NDArray[np.float64],
    enabled: Sequence[Sequence[str]],
) -> tuple[Spans, Offsets]:
    """Return the spans to cut, and the position of each one's edit in `COUNTED_EDITS`.

    `passages` are the frequent ones. `shares` has for each the share of documents that have it, in
    its site or its source, whichever is higher. `enabled` has the edits that apply to each text.
    """
    allowed = np.array([[name in names for name in COUNTED_EDITS] for names in enabled])
    order = np.argsort(passages.spans.starts, kind="stable")
    order = order[allowed[passages.spans.rows, passages.forms][order]]
    passages, shares = passages.where(order), shares[order]
    features = _text_features(texts, passages)

    # A frequent line is judged as a whole, and not by its sentences.
    is_line = passages.forms == LINE
    apart = (passages.forms == SENTENCE) & ~np.isin(passages.lines, passages.lines[is_line])
    judged = np.flatnonzero((is_line | apart) & ~features.is_content)
    cut = np.zeros(len(order), bool)
    terms, has_words = features.terms[judged], features.has_words[judged]
    cut[judged] = _is_boilerplate(
        texts, lines, passages.where(judged), shares[judged], terms, has_words
    )
    cut |= _is_site_suffix(texts, passages, shares, features)
    cut[cut] = ~_is_protected(texts, passages.spans.where(cut))
    spans, forms = _removal_spans(texts, lines, passages.where(cut))
    left = np.diff(texts.offsets) - np.bincount(spans.rows, spans.ends - spans.starts, len(enabled))
    enough = left[spans.rows] >= _MIN_LEFT_BYTES
    return spans.where(enough), forms[enough]


def _text_features(texts: StringBuffer, passages: Passages) -> _TextFeatures:
    """Compute the features, once for each distinct passage."""
    _, firsts, inverse = np.unique(passages.hashes, return_index=True, return_inverse=True)
    distinct = read_spans(texts, passages.spans.where(firsts))
    strings, units = to_arrow(*distinct), split_units(distinct)
    hits = phrase_matcher(*_TERM_LISTS, "controls", "endings").count(units)
    labels = hits["controls"].units + hits["endings"].units
    words = np.diff(units.offsets)
    is_label = labels >= _LABEL_SHARE * words
    is_menu = is_label & (hits["controls"].distinct > 1) & (words >= _MIN_MENU_UNITS)
    terms = np.max([is_label, *(hits[name].distinct for name in _TERM_LISTS)], axis=0)
    terms += (hits["notices"].distinct > 0) | is_menu
    terms += 2 * _matches(strings, "address")
    has_words = ~_matches(strings, "wordless")
    is_content = _matches(strings, "content")[inverse]
    is_content |= _matches(strings, "unopened")[inverse] & (passages.forms == SENTENCE)
    return _TextFeatures((terms * has_words)[inverse], is_content, has_words[inverse])


def _matches(strings: pa.Array, name: str) -> Mask:
    pattern = entry_regex(builtin_table("patterns")["passages"][name])
    return np.asarray(pc.match_substring_regex(strings, pattern).to_numpy(False))


def _is_boilerplate(
    texts: StringBuffer,
    lines: Lines,
    passages: Passages,
    shares: NDArray[np.float64],
    terms: Offsets,
    has_words: Mask,
) -> Mask:
    """Judge lines and sentences, which are in order and do not overlap."""
    rows, starts, ends = passages.spans
    opens = (np.diff(rows, prepend=-1) > 0) | (starts - np.roll(ends, 1) > _GAP_BYTES)
    runs, closes = np.cumsum(opens) - 1, np.roll(opens, -1)
    at_head = (starts - texts.offsets[rows] <= _HEAD_BYTES)[opens][runs]
    following = (lines.spans.ends[lines.offsets[rows + 1] - 1] - ends)[closes][runs]
    at_tail = following <= _GAP_BYTES
    is_long, is_sentence = ends - starts >= _LONG_BYTES, passages.forms == SENTENCE
    # A short line with text after it may be a heading, even if it is "Contact us".
    ended = (passages.ranks > 0) | (lines.endings[passages.lines] == STOP)
    may_be_heading = ~(is_long | ended | is_sentence) & (following > 0)
    at_edge = at_tail | at_head & ~is_sentence
    is_cited = is_long & (terms < 2) & _is_cited(texts, lines, passages.lines)
    is_prose = is_long & has_words
    needed = np.select(
        [
            at_edge & (terms > may_be_heading),
            (terms >= 2) & (is_long | (terms > 2)) | at_edge & is_prose,
            is_prose,
            closes & (following == 0) & has_words & ~ended & ~is_long,
        ],
        [_AT_EDGE_WITH_TERMS, np.where(at_edge, _AT_EDGE, _INSIDE_WITH_TERMS), _INSIDE, _SIGN_OFF],
        np.inf,
    )
    cut: Mask = (shares >= needed) & ~is_cited
    # The short frequent passages that follow boilerplate at a text's end are the rest of a footer.
    last_cut_run = np.maximum.accumulate(np.where(cut, runs, -1))
    cut |= (following == 0) & ~is_long & (last_cut_run == runs)
    return cut


def _is_cited(texts: StringBuffer, lines: Lines, numbers: Offsets) -> Mask:
    """Whether each of these lines follows a colon, or is followed by a dash and so by a name."""
    rows, starts, ends = lines.spans
    before, after = (numbers - 1).clip(0), (numbers + 1).clip(max=len(rows) - 1)
    colon = matches_at(texts, ends[before] - 1, ":") | matches_at(texts, ends[before] - 3, "：")
    dash = matches_at(texts, starts[after], "—", "―", "–", "-- ")
    own = rows[numbers]
    return np.asarray(colon & (rows[before] == own) | dash & (rows[after] == own))


def _is_site_suffix(
    texts: StringBuffer, passages: Passages, shares: NDArray[np.float64], features: _TextFeatures
) -> Mask:
    """Mark the suffixes that name a site. A dash needs more documents: it also starts a gloss."""
    suffixes = np.flatnonzero((passages.forms == SUFFIX) & features.has_words)
    spans = passages.spans.where(suffixes)
    needed = np.where(matches_at(texts, spans.starts, "_", "|", "｜"), _BAR_SUFFIX, _DASH_SUFFIX)
    chosen = np.zeros(len(shares), bool)
    is_subtitle = _matches(to_arrow(*read_spans(texts, spans)), "subtitle")
    chosen[suffixes] = (shares[suffixes] >= needed) & ~is_subtitle
    return chosen


def _is_protected(texts: StringBuffer, spans: Spans) -> Mask:
    """Whether each span overlaps code, a formula or a table. Only their own texts are searched."""
    rows, inverse = np.unique(spans.rows, return_inverse=True)
    owners = read_spans(texts, whole_texts(texts, rows))
    shifts = (owners.offsets[:-1] - texts.offsets[rows])[inverse]
    moved = Spans(inverse, spans.starts + shifts, spans.ends + shifts)
    return np.asarray(find_protected(owners).kind_of(moved) > 0)


def _removal_spans(texts: StringBuffer, lines: Lines, cut: Passages) -> tuple[Spans, Offsets]:
    """Make disjoint spans of the passages to cut, with the white space that would be left over."""
    whole = np.zeros(len(lines.hashes), bool)
    whole[cut.lines[cut.forms == LINE]] = True
    cut = cut.where(~whole[cut.lines])
    # A sentence goes only with all that follow it in its line.
    sentences = np.flatnonzero(cut.forms == SENTENCE)
    numbers = cut.lines[sentences]
    later = np.searchsorted(numbers, numbers, "right") - np.arange(len(numbers)) - 1
    cut = cut.where(np.delete(np.arange(len(cut.forms)), sentences[cut.ranks[sentences] != later]))
    ends = cut.where(np.unique(cut.lines, return_index=True)[1])  # each line's longest
    starts = ends.spans.starts - (texts.data[ends.spans.starts - 1] == ord(" "))
    line_spans = lines.removal_spans(texts, whole)
    columns = np.hstack(
        [
            [*line_spans, np.full(len(line_spans.rows), LINE)],
            [ends.spans.rows, starts, lines.spans.ends[ends.lines], ends.forms],
        ]
    )
    *spans, forms = columns[:, np.argsort(columns[1])]
    return Spans(*spans), forms
