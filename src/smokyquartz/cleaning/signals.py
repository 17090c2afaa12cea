"""The named measures of a text, on which every rule is a threshold."""

import numpy as np
import pyarrow.compute as pc

from smokyquartz.cleaning.edits import Draft
from smokyquartz.cleaning.patterns import entry_named
from smokyquartz.cleaning.tables import phrases
from smokyquartz.text import lines as sort
from smokyquartz.text.kernel import Texts
from smokyquartz.text.lines import Lines, split_lines
from smokyquartz.text.pieces import openings
from smokyquartz.text.repetition import LONGEST, LONGEST_TOP, count_copies, repeated_ngrams
from smokyquartz.text.spans import as_strings, stands_at, starts_lower
from smokyquartz.text.units import HAS_LETTER, RUN, split_units

Signals = dict[str, np.ndarray]

# What `inspect` reports: a signal, and the value above which a reader would notice the problem.
PROBLEMS = {
    "boilerplate": ("trimmed", 0.1),
    "markup and code": ("markup", 0.01),
    "garbled text": ("garbled", 0.002),
    "lists and tables": ("list_characters", 0.5),
    "repetition": ("repeated_10gram", 0.2),
}

_MOST_MATCHES = 20_000  # in one text: past any threshold
_SHORT_LINE = 30  # characters, as in FineWeb
_LIST_LINE_BYTES = 80
_HEADED_BYTES = 80  # the line above this much prose is its heading
_PARAGRAPH_BYTES = 300  # a longer line is prose, however it ends


def measure(whole: Texts) -> Signals:
    """The signals that come from one pass over the lines and one over the units."""
    texts = openings(whole)
    lines, characters = split_lines(texts), _count_characters(texts)
    counts = lines.total(lines.counts).T
    signals = {
        "characters": characters if texts is whole else _count_characters(whole),
        **_character_signals(counts, characters),
        **_line_signals(texts, lines, characters),
        **_unit_signals(texts, counts),
    }
    signals["lines_per_unit"] = share(signals["lines"] - 1, signals["units"]).clip(0)
    return signals


def _count_characters(texts: Texts) -> np.ndarray:
    return np.asarray(pc.utf8_length(as_strings(*texts)), np.float64)


def measure_pattern(name: str, draft: Draft, signals: Signals) -> np.ndarray:
    """A signal of `patterns.toml`. These are measured only where a rule asks for them."""
    entry, spans = entry_named(name), draft.find(name, _MOST_MATCHES)
    sizes = np.diff(draft.texts.offsets)
    if entry.get("per") == "byte":
        return share(np.bincount(spans.rows, spans.ends - spans.starts, len(sizes)), sizes)
    matches = np.bincount(spans.rows, minlength=len(sizes))
    return share(matches, signals["units"] if entry.get("per") == "unit" else 1)


def share(part: np.ndarray, whole: np.ndarray | int) -> np.ndarray:
    result: np.ndarray = part / np.maximum(whole, 1)
    return result


def _character_signals(counts: np.ndarray, characters: np.ndarray) -> Signals:
    visible = counts[sort.LOWER :].sum(0)
    letters = counts[sort.LOWER : sort.DIGIT].sum(0)
    han = counts[sort.HAN] + counts[sort.RARE_HAN]
    return {
        "letters_and_digits": share(letters + counts[sort.DIGIT], characters),
        "letters": share(letters, visible),
        "digits": share(counts[sort.DIGIT], visible),
        "capitals": share(counts[sort.CAPITAL], letters + 2 * han),
        "symbols": share(counts[sort.SYMBOL], visible),
        "markup": share(counts[sort.CODE], visible),
        "garbled": share(counts[sort.UNPRINTABLE], visible),
        "rare_han": share(counts[sort.RARE_HAN], np.maximum(han, 50)),
        "kana": share(counts[sort.KANA], letters),
        "foreign_letters": share(counts[sort.FOREIGN], letters),
    }


def _line_signals(texts: Texts, lines: Lines, characters: np.ndarray) -> Signals:
    rows, starts, ends = lines.spans
    count, lengths = np.diff(lines.offsets), lines.counts.sum(1)
    longest = np.zeros(len(count))
    np.maximum.at(longest, rows, lengths.astype(np.float64))
    ended = lines.ended
    bullets = stands_at(texts, starts, "-") | stands_at(texts, starts, "•")
    trailing = stands_at(texts, ends - 3, "...", "…")
    listed = ~ended & (ends - starts < _LIST_LINE_BYTES)
    prose = ended & ~trailing | (ends - starts > _PARAGRAPH_BYTES)
    _, repeated = count_copies(lines.hashes, rows)

    opens = (lines.breaks > 1) | lines.first
    firsts = np.flatnonzero(opens)
    _, repeats = count_copies(np.add.reduceat(lines.hashes, firsts), rows[firsts])
    in_repeat = repeats[np.cumsum(opens) - 1]
    return {
        "lines": count.astype(np.float64),
        "longest_line": longest,
        "mean_line": share(characters, count),
        "ended_lines": share(lines.total(ended), count),
        "short_lines": share(lines.total(lengths <= _SHORT_LINE), count),
        "bullet_lines": share(lines.total(bullets), count),
        "ellipsis_lines": share(lines.total(trailing), count),
        "fragments": _fragments(texts, lines, prose),
        "list_characters": share(lines.total(lengths * listed), characters),
        "repeated_lines": share(lines.total(repeated), count),
        "repeated_line_characters": share(lines.total(lengths * repeated), characters),
        "repeated_paragraphs": share(lines.total(in_repeat & opens), lines.total(opens)),
        "repeated_paragraph_characters": share(lines.total(lengths * in_repeat), characters),
    }


def _fragments(texts: Texts, lines: Lines, sentences: np.ndarray) -> np.ndarray:
    """Stray lines against prose. Verse, wrapped lines, quantities and code are not strays.

    Two quantities also excuse one stray, such as a recipe's "Salt and pepper".
    """
    _, starts, ends = lines.spans
    sizes, lower = ends - starts, starts_lower(texts, starts)
    runs_on = (lines.endings == sort.PAUSE) | stands_at(texts, ends - 1, ":")
    prose = sentences | (runs_on | (lines.around(lower, 1, 1) > 0)) & (sizes > _SHORT_LINE)
    counted = stands_at(texts, starts, *"123456789½¼¾") & (3 * lines.counts[:, sort.DIGIT] < sizes)
    headings = lines.around(prose & (sizes > _HEADED_BYTES) | counted, 1, 1) > 0
    scraps = ~(prose | runs_on | counted | headings) & (lines.counts[:, sort.CODE] == 0)
    # Three scraps besides a title are as much for 1 kB of prose as 75 are for 5 kB.
    kilobytes = lines.total(sizes * prose).clip(1) / 1000
    return np.asarray((lines.total(scraps) - lines.total(counted) / 2 - 1).clip(0) / kilobytes**2)


def _unit_signals(texts: Texts, counts: np.ndarray) -> Signals:
    units = split_units(texts)
    count, han = np.diff(units.offsets), counts[sort.HAN] + counts[sort.RARE_HAN]
    letterless = np.flatnonzero(units.ids & (RUN | HAS_LETTER) == RUN)
    numbers = np.diff(np.searchsorted(letterless, units.offsets))
    grams = repeated_ngrams(units).T
    hits = phrases("english", "chinese", "gopher", "adverts", "spam", "reporting").count(units)
    marks = counts[sort.STOP :].sum(0) - counts[sort.JOINER]
    return {
        "units": count.astype(np.float64),
        "han": share(han, count - numbers),
        # A Han character is a unit of its own, so length says something only of the others.
        "word_length": np.where(2 * han < count, share(grams[1] - han, count - han), np.nan),
        "letter_words": share(count - numbers, count + marks),
        "punctuation": share(counts[sort.STOP] + counts[sort.PAUSE], count),
        "english_words": share(hits["english"].total, count - numbers),
        "stop_words": share(hits["english"].total + hits["chinese"].total, count),
        "gopher_words": (hits["gopher"].distinct + hits["chinese"].distinct).astype(np.float64),
        "adverts": _density(hits["adverts"].distinct, count),
        "spam": _density(hits["spam"].distinct, count) / (hits["reporting"].distinct - 1).clip(1),
        **{
            f"{'top' if n <= LONGEST_TOP else 'repeated'}_{n}gram": share(grams[n], grams[1])
            for n in range(2, LONGEST + 1)
        },
    }


def _density(distinct: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Different phrases for a text of 500 units. Their number grows as the root of its length."""
    return np.asarray(distinct / np.sqrt(np.maximum(units / 500, 1)))
