"""Join the lines of a book that were wrapped to a width, and the words that were split."""

import re

import numpy as np
import pyarrow as pa

from smokyquartz.cleaning.edits import Patch
from smokyquartz.text import lines as sort
from smokyquartz.text.kernel import Texts, view_texts
from smokyquartz.text.lines import Lines, split_lines
from smokyquartz.text.spans import Spans, stands_at, starts_lower
from smokyquartz.text.units import split_units


def join_wrapped_lines(texts: Texts) -> Patch:
    lines = split_lines(texts)
    rows, starts, ends = lines.spans
    han = lines.counts[:, sort.HAN] + lines.counts[:, sort.RARE_HAN]
    lengths = lines.counts.sum(1)
    chinese, following = 2 * han > lengths, np.roll(starts, -1)
    has_next = np.diff(rows, append=-1) == 0
    fill = lengths / _usual_lengths(lines, lengths)[rows]
    hyphen = stands_at(texts, ends - 1, "-") & starts_lower(texts, ends - 2)
    mid_sentence = np.where(
        chinese,
        np.isin(lines.endings, [sort.HAN, sort.RARE_HAN]) & (fill >= 0.9),
        starts_lower(texts, following) & (lines.endings != sort.STOP),
    )
    full = has_next & (fill >= 0.7) & (lengths >= np.where(chinese, 15, 30)) & (lengths <= 200)
    # Verse and lists have even lines too, but theirs are short or do not break off in mid-sentence.
    broken_off = full & mid_sentence & (chinese | (lengths >= 45))
    wrapped = lines.total(broken_off) > 0.25 * np.diff(lines.offsets)

    # Line feeds count in `gaps`, so a gap of 1 means no blank line and no indentation.
    gaps = following - ends
    indented_alike = (np.roll(lines.breaks, -1) == 1) & (gaps <= np.roll(gaps, 1))
    spaced = lines.total(lines.breaks > 1) > 0.03 * np.diff(lines.offsets)
    may_end_paragraph = lines.ended & (~spaced[rows] & (fill < 0.97) | (gaps > 2))
    runs_on = mid_sentence | (indented_alike | (gaps == 1)) & ~may_end_paragraph
    joins = wrapped[rows] & (full & runs_on | has_next & hyphen & mid_sentence)

    split = joins & hyphen & mid_sentence
    split[split] = _are_single_words(texts, Spans(rows[split], ends[split], following[split]))
    tight = chinese | hyphen | stands_at(texts, ends - 2, "--") | stands_at(texts, ends - 3, "—")
    new = pa.array([" ", ""]).take(tight[joins].astype(np.int8))
    return Patch(Spans(rows, ends - split, following).where(joins), new)


def _usual_lengths(lines: Lines, lengths: np.ndarray) -> np.ndarray:
    """For each text, the length that a quarter of its lines reach."""
    ordered = np.append(lengths[np.lexsort([lengths, lines.spans.rows])], 1)
    return np.asarray(ordered[lines.offsets[:-1] + np.diff(lines.offsets) * 3 // 4])


def _are_single_words(texts: Texts, breaks: Spans) -> np.ndarray:
    """Whether each hyphen is only the printer's: "well-known" is two words that the book uses."""
    if not len(breaks.rows):
        return np.zeros(0, bool)
    forms = []
    for end, start in zip(breaks.starts.tolist(), breaks.ends.tolist(), strict=True):
        left = re.findall(rb"[A-Za-z]+", texts.data[max(end - 30, 0) : end].tobytes())[-1]
        right = re.findall(rb"[A-Za-z]+", texts.data[start : start + 30].tobytes())[0]
        forms += [left, right, left + right]
    units = split_units(texts)
    books = np.repeat(np.arange(len(units.offsets) - 1), np.diff(units.offsets))
    known = np.sort(books << 32 | units.ids)
    asked = np.repeat(breaks.rows, 3) << 32 | split_units(view_texts(pa.array(forms))).ids
    uses = np.searchsorted(known, asked, "right") - np.searchsorted(known, asked)
    left_uses, right_uses, joined_uses = uses.reshape(-1, 3).T
    # The halves of split words do not count as uses.
    _, places, halves = np.unique(asked, return_inverse=True, return_counts=True)
    left_halves, right_halves, _ = halves[places].reshape(-1, 3).T
    return np.asarray((joined_uses > 0) | (left_uses <= left_halves) | (right_uses <= right_halves))
