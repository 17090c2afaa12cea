"""Find the passage of a text that a rule objects to.

A signal is one number for a whole text. Its evidence is found again here, on request, as the
characters, lines or n-grams that add to that number.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from smokyquartz.core.text import lines as char_class
from smokyquartz.core.text.kernel import StringBuffer, view_strings
from smokyquartz.core.text.lines import split_lines
from smokyquartz.core.text.matching import find_spans
from smokyquartz.core.text.repetition import count_copies
from smokyquartz.core.text.spans import Spans, text_prefixes
from smokyquartz.core.text.units import split_units
from smokyquartz.data.cleaning.patterns import builtin_table, entry_regex, pattern_entry
from smokyquartz.data.cleaning.protected import find_protected
from smokyquartz.data.decontam.queries import ngram_keys_at
from smokyquartz.data.quality import judge
from smokyquartz.data.quality.ngram_model import hash_ngrams
from smokyquartz.lineage.passages import WeightedRanges, best_passages
from smokyquartz.lineage.redaction import Excerpt, character_start, redact_excerpts
from smokyquartz.lineage.results import PassagePart
from smokyquartz.reporting.meanings import REPEATED_NGRAMS, TOP_NGRAMS
from smokyquartz.tokens.streams import IntArray

_MAX_RANGES = 2000  # of one text; a passage shows a few dozen
_MARK_BYTES = 120  # of a longer range, such as a whole line, only the start is marked
_PREFIX_BYTES = 320
_STRAY_LINE_BYTES = 80
_SPAM_UNITS, _SPAM_LOG_ODDS = 4, 4  # a window's units, and the least log-odds that marks it
_BLANK_LINES = re.compile(r"\s*\n\s*")

_Ranges = tuple[IntArray, IntArray]  # the starts and ends, in bytes


def rule_signal(rule: str) -> str | None:
    """Return the signal of a built-in threshold rule, or None for any other reason."""
    return next(iter(builtin_table("rules")["rules"].get(rule, {}).values()), None)


def offending_passages(
    rules: Sequence[str | None], texts: Sequence[str], languages: Sequence[str | None]
) -> list[list[PassagePart]]:
    """Excerpt each text where it has most of what its rule counts, and mark that.

    A text with no rule, or whose signal has no location, such as its length, gives its prefix.
    Personal data is masked, and blank lines are left out.
    """
    texts = [text.strip() for text in texts]
    documents = [_offending_ranges(*row) for row in zip(rules, texts, languages, strict=True)]
    marked = iter(best_passages([document for document in documents if len(document.starts)]))
    prefixes = [
        Excerpt(text, language, 0, character_start(text, _PREFIX_BYTES))
        for text, language, starts, *_ in documents
        if not len(starts)
    ]
    plain = ([PassagePart(text, False)] for _, text, _ in redact_excerpts(prefixes, 0))
    return [
        _add_ellipses(next(marked if len(document.starts) else plain), text)
        for document, text in zip(documents, texts, strict=True)
    ]


def offending_text(rule: str, text: str, language: str | None) -> str:
    """Return one text's offending passage as a plain string."""
    return "".join(part.text for part in offending_passages([rule], [text], [language])[0])


def _add_ellipses(parts: list[PassagePart], whole: str) -> list[PassagePart]:
    """Drop blank lines, and add an ellipsis at each end that is not an end of the whole text."""
    if not (shown := "".join(part.text for part in parts)):
        return []
    # A placeholder differs from the text that it hides, so only what is outside one is compared.
    is_first = whole.startswith(shown.partition("<")[0])
    is_last = whole.endswith(shown.rpartition(">")[2])
    parts = [PassagePart(_BLANK_LINES.sub("\n", part.text), part.marked) for part in parts]
    ellipsis = [PassagePart("…", False)]
    return ellipsis * (not is_first) + parts + ellipsis * (not is_last)


def _offending_ranges(rule: str | None, text: str, language: str | None) -> WeightedRanges:
    buffer = text_prefixes(view_strings(pa.array([text], pa.string())))
    signal = rule_signal(rule or "") or ""
    find = _FINDERS.get(rule or "") or _FINDERS.get(signal)
    is_pattern = "any" in (entry := pattern_entry(signal))
    if is_pattern and signal != "sentences":
        find = partial(_matches, entry_regex(entry))
    starts, ends = (
        np.asarray(bounds, np.int64) for bounds in (find(buffer) if find and text else ([], []))
    )
    if len(starts) and language != "code" and not is_pattern:
        # Most signals skip code, formulas and tables, unless the text has nothing else.
        in_prose = find_protected(buffer).kind_of(Spans(np.zeros_like(starts), starts, ends)) == 0
        starts, ends = (starts[in_prose], ends[in_prose]) if in_prose.any() else (starts, ends)
    starts, ends = starts[:_MAX_RANGES], np.minimum(ends, starts + _MARK_BYTES)[:_MAX_RANGES]
    return WeightedRanges(buffer.data, language, starts, ends, (ends - starts) * 1.0)


def _character_offsets(text: StringBuffer) -> IntArray:
    """Return the byte offset of each character, and of the text's end."""
    return np.append(np.flatnonzero(text.data & 0xC0 != 0x80), len(text.data))


def _characters_of(classes: Sequence[int], text: StringBuffer) -> _Ranges:
    code_points = np.frombuffer(text.data.tobytes().decode().encode("utf-32-le"), "<u4")
    chosen = np.isin(char_class.char_class_table().take(code_points, mode="clip"), classes)
    edges = _character_offsets(text)[np.diff(chosen, prepend=False, append=False)]
    return edges[::2], edges[1::2]


def _matches(pattern: str, text: StringBuffer) -> _Ranges:
    spans = find_spans(text, np.zeros(1, np.int64), pattern, most=_MAX_RANGES)
    return spans.starts, spans.ends


def _advert_phrases(text: StringBuffer) -> _Ranges:
    return _matches(pattern_entry("advert_sentences")["only"], text)


def _spam_windows(text: StringBuffer) -> _Ranges:
    """Find the windows of units whose n-grams have the highest spam log-odds in the judge."""
    is_chinese = 4 * np.count_nonzero(text.data >= 0x80) > len(text.data)
    table = judge.load_judge("zh" if is_chinese else "en").table
    ngrams = hash_ngrams(text, fold_scripts=True)
    log_odds = table[ngrams.buckets >> judge.BUCKET_SHIFT, judge.LOG_ODDS].sum(1) * judge.STEP
    totals, bounds = np.append(0, log_odds.cumsum()), np.append(0, ngrams.ends).astype(np.int64)
    sums = totals[_SPAM_UNITS:] - totals[:-_SPAM_UNITS]
    firsts = np.flatnonzero(sums >= max(_SPAM_LOG_ODDS, sums.max(initial=0) / 2))
    return bounds[firsts], bounds[firsts + _SPAM_UNITS]


def _longest_line(text: StringBuffer) -> _Ranges:
    _, starts, ends = split_lines(text).spans
    longest = np.argsort(starts - ends)[:1]
    return starts[longest], ends[longest]


def _unended_lines(text: StringBuffer) -> _Ranges:
    _, starts, ends = (lines := split_lines(text)).spans
    chosen = ~lines.ends_sentence & (ends - starts < _STRAY_LINE_BYTES)
    return starts[chosen], ends[chosen]


def _repeated_lines(text: StringBuffer) -> _Ranges:
    rows, starts, ends = (lines := split_lines(text)).spans
    _, repeated = count_copies(lines.hashes, rows)
    repeated &= lines.counts[:, char_class.LOWER : char_class.STOP].any(1)
    return starts[repeated], ends[repeated]


def _repeated_ngrams(n: int, commonest_only: bool, text: StringBuffer) -> _Ranges:
    units, offsets = split_units(text), _character_offsets(text)
    positions = np.arange(len(units.ids) - n + 1)
    _, firsts, numbers, counts = np.unique(
        ngram_keys_at(units.ids, positions, n),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    if commonest_only and counts.max(initial=0) > 1:
        positions = positions[numbers == counts.argmax()]
    else:
        positions = positions[firsts[numbers] < positions]
    last = positions + n - 1
    ends = offsets[np.searchsorted(offsets, units.starts[last]) + units.lengths[last]]
    return units.starts[positions].astype(np.int64), ends


_NOT_LETTERS = partial(_characters_of, range(char_class.DIGIT, char_class.NUM_CHAR_CLASSES))
# By the name of a rule or, where its rules agree, of a signal.
_FINDERS: dict[str, Callable[[StringBuffer], _Ranges]] = {
    "digits": partial(_characters_of, [char_class.DIGIT]),
    "capitals": partial(_characters_of, [char_class.CAPITAL]),
    "symbols": partial(_characters_of, [char_class.SYMBOL]),
    "markup": partial(_characters_of, [char_class.CODE]),
    "garbled": partial(_characters_of, [char_class.UNPRINTABLE]),
    "rare_han": partial(_characters_of, [char_class.RARE_HAN]),
    **dict.fromkeys(["letters", "letters_and_digits", "letter_words"], _NOT_LETTERS),
    "short_words": partial(_matches, r"\b\w{1,2}\b"),
    "long_words": partial(_matches, r"(?:[^\PL\p{Han}]|\d){13,}"),
    "punctuation": partial(_matches, r"[^,.;!?，。；！？、]{60,}"),
    "adverts": _advert_phrases,
    "spam": _spam_windows,
    **dict.fromkeys(["longest_line", "mean_line"], _longest_line),
    **dict.fromkeys(["short_lines", "lines_per_unit"], partial(_matches, r"(?m)^.{1,30}$")),
    "bullet_lines": partial(_matches, r"(?m)^[ \t]*[-•]"),
    "ellipsis_lines": partial(_matches, r"(?m)(?:\.\.\.|…)[ \t]*$"),
    **dict.fromkeys(["ended_lines", "list_characters", "fragments"], _unended_lines),
    **dict.fromkeys(["repeated_lines", "repeated_line_characters"], _repeated_lines),
    **dict.fromkeys(["repeated_paragraphs", "repeated_paragraph_characters"], _repeated_lines),
    **{name: partial(_repeated_ngrams, n, True) for name, n in TOP_NGRAMS.items()},
    **{name: partial(_repeated_ngrams, n, False) for name, n in REPEATED_NGRAMS.items()},
}
