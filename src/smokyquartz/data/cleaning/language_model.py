"""Identify a text's language among 60, by naive Bayes on the byte n-grams of its words.

The n-gram frequencies are those of ELD, by Nito T.M.
(https://github.com/nitotm/efficient-language-detector-py, Apache-2.0).
`scripts/language_table.py` converts them to `languages.npz`.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.text import characters as c
from smokyquartz.core.text.characters import char_flags, character_table, decode_utf8
from smokyquartz.core.text.kernel import Offsets, UInt8Array, UInt32Array, kernel, view_strings

TABLE_FILE = Path(__file__).with_name("languages.npz")

_SPACE, _APOSTROPHE = b" '"
_NGRAM_BYTES, _STRIDE = 4, 3
# A guess is reliable if its language has this many of a text's distinct n-grams and this share of
# them, and leads the next language by this share of its score.
_MIN_HITS, _MIN_COVERAGE, _MIN_LEAD = 5, 0.5, 0.06


class LanguageTable(NamedTuple):
    """A sparse matrix of n-grams by languages, in compressed sparse row form."""

    codes: NDArray[np.str_]  # ISO 639-1
    ngrams: Offsets  # sorted; each is its bytes as a big-endian number
    offsets: Offsets
    languages: UInt8Array  # indices into `codes`
    weights: UInt8Array  # log frequency, above that of an n-gram which the language lacks


class Guesses(NamedTuple):
    """The likeliest language of each text."""

    codes: NDArray[np.str_]
    known: NDArray[np.bool_]  # whether any n-gram is in the table
    reliable: NDArray[np.bool_]


@cache
def language_codes() -> list[str]:
    """Return the ISO 639-1 codes of the languages that can be identified."""
    with np.load(TABLE_FILE) as arrays:
        return list(arrays["codes"].tolist())


def guess_languages(samples: list[str]) -> Guesses:
    """Guess the language of each sample of text."""
    table, texts = _load_table(), view_strings(pc.utf8_lower(pa.array(samples, pa.string())))
    ngrams, offsets = _word_ngrams(*texts, character_table())
    distinct, indices = np.unique(ngrams, return_inverse=True)
    rows = np.searchsorted(table.ngrams[:-1], distinct)
    rows[table.ngrams[rows] != distinct] = -1
    scores, hits = np.zeros((2, len(samples), len(table.codes)), np.int64)
    counts = _sum_weights(indices, offsets, rows, *table[2:], scores, hits)
    best, (second, first) = scores.argmax(1), np.sort(scores)[:, -2:].T
    covered = hits[np.arange(len(samples)), best] >= np.maximum(_MIN_COVERAGE * counts, _MIN_HITS)
    return Guesses(table.codes[best], first > 0, covered & (first - second > _MIN_LEAD * first))


@cache
def _load_table() -> LanguageTable:
    with np.load(TABLE_FILE) as arrays:
        ngrams, offsets = (arrays[name].cumsum(dtype=np.int64) for name in ("steps", "sizes"))
        return LanguageTable(
            arrays["codes"], ngrams, np.append(0, offsets), arrays["languages"], arrays["weights"]
        )


@kernel
def _word_ngrams(
    data: UInt8Array, text_offsets: Offsets, table: UInt32Array
) -> tuple[Offsets, Offsets]:
    """Cut each word into n-grams as ELD does. A space marks the word's start and its end."""
    ngrams, offsets = np.empty(len(data), np.int64), np.zeros(len(text_offsets), np.int64)
    count = 0
    for text in range(len(offsets) - 1):
        at, end = text_offsets[text], text_offsets[text + 1]
        while at < end:
            start = stop = at
            while at < end:
                code_point, at = decode_utf8(data, at)
                flags = char_flags(table, code_point)
                if flags & (c.LETTER | c.HAN) and not flags & c.MARK:
                    stop = at
                elif code_point != _APOSTROPHE or stop == start:
                    break
            for first in range(start, stop - 1, _STRIDE):  # a lone ASCII letter says nothing
                is_last = first + _NGRAM_BYTES >= stop
                ngram = _SPACE if first == start else 0
                begin = max(stop - _NGRAM_BYTES, start) if is_last else first
                for i in range(begin, min(begin + _NGRAM_BYTES, stop)):
                    ngram = ngram << 8 | data[i]
                ngrams[count] = ngram << 8 | _SPACE if is_last else ngram
                count += 1
        offsets[text + 1] = count
    return ngrams[:count], offsets


@kernel
def _sum_weights(
    ngrams: Offsets,
    text_offsets: Offsets,
    rows: Offsets,
    offsets: Offsets,
    languages: UInt8Array,
    weights: UInt8Array,
    scores: Offsets,
    hits: Offsets,
) -> Offsets:
    """Score each text by its distinct n-grams, and return their counts.

    `ngrams` are indices into `rows`, which has each one's row of the table, or -1. A repeat adds
    nothing, or the variables of a formula would outweigh its words.
    """
    seen_in, counts = np.zeros(len(rows), np.int64), np.zeros(len(scores), np.int64)
    for text in range(len(scores)):
        for ngram in ngrams[text_offsets[text] : text_offsets[text + 1]]:
            if seen_in[ngram] <= text:
                seen_in[ngram], row = text + 1, rows[ngram]
                counts[text] += 1
                for entry in range(offsets[row], offsets[row + 1] if row >= 0 else 0):
                    scores[text, languages[entry]] += weights[entry]
                    hits[text, languages[entry]] += 1
    return counts
