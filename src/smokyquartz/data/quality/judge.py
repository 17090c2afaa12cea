"""The built-in quality judge, which predicts a text's grade and the odds that it is spam.

The grades are those of `rubric.md`. For each language, a table of hashed unigrams and bigrams gives
linear scores, and gradient-boosted trees combine those with the text's signals.
`scripts/fit_judge.py` fits both and writes `judge.npz`.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core.text.kernel import Offsets, StringBuffer, UInt32Array, inline_loop, kernel
from smokyquartz.core.text.spans import Spans, read_spans
from smokyquartz.data.forest import Floats, Forest
from smokyquartz.data.quality.ngram_model import HashedNgrams, hash_ngrams

JUDGE_FILE = Path(__file__).with_name("judge.npz")
MAX_GRADE = 3

# The columns of the n-gram table. The first two are ridge coefficients times IDF, and `LOG_ODDS` is
# the naive Bayes log-odds of spam. Each is an 8-bit number, so that a bucket takes one load.
GRADE, SPAM, LOG_ODDS, IDF = range(4)
BUCKET_SHIFT = 1  # the table has half as many buckets as `hash_ngrams` gives
STEP = 1 / 12  # of `LOG_ODDS` and `IDF`; the trees need no scale for the others
NgramTable = NDArray[np.int8]  # [buckets, 4]
Ints = NDArray[np.int32]

SHAPE_SIGNALS = (
    *("units", "han", "letters", "letters_and_digits", "digits", "capitals", "symbols", "rare_han"),
    *("word_length", "letter_words", "punctuation", "english_words", "stop_words", "gopher_words"),
    *("lines", "longest_line", "mean_line", "ended_lines", "short_lines", "ellipsis_lines"),
    *("list_characters", "lines_per_unit", "repeated_lines", "top_2gram", "top_4gram"),
    *("repeated_5gram", "repeated_7gram", "repeated_10gram"),
)
_NUM_NGRAM_FEATURES = 14
_EXCERPT_BYTES = 1500  # a long text is judged by three excerpts: its start, middle and end
_RECENT_SLOTS = 1 << 13  # a direct-mapped cache of a text's n-grams, which counts their repeats
_COMMON_IDF = int(3 / STEP)  # the repeats of a commoner n-gram say nothing of a text's subject
_SPAM_LOG_ODDS = int(2 / STEP)
_NEAR, _FAR = 32, 160  # distances between repeats, in units
# What the n-th occurrence adds to the sublinear term frequency 1 + ln n, and to its square.
_TERM_FREQUENCY = np.append(0, 1 + np.log(np.arange(1, 257)))
_INCREMENTS = np.diff([_TERM_FREQUENCY, _TERM_FREQUENCY**2]).T.astype(np.float32, order="C")


class Judgement(NamedTuple):
    """The judge's two outputs for each text. Both are NaN in a language that it does not know."""

    score: np.ndarray  # the expected grade, from 0 to 3
    spam: np.ndarray  # the odds that it is spam


class JudgeModel(NamedTuple):
    """The judge of one language."""

    table: NgramTable
    grade: Forest
    spam: Forest

    def predict(self, features: Floats) -> Judgement:
        """Judge texts by their `judge_features`. Each grade lowers the log-odds of spam by one."""
        score = self.grade.logits(features).clip(0, MAX_GRADE)
        # The trees for spam alone take some terse explanations for stitched text.
        return Judgement(score, np.exp(self.spam.logits(features) + 1 - score))

    def to_arrays(self, language: str) -> dict[str, Any]:
        """Return the arrays to save. The table is transposed, which compresses better."""
        forests = self.grade.to_arrays(f"{language}_grade") | self.spam.to_arrays(
            f"{language}_spam"
        )
        return {f"{language}_table": self.table.T.copy(), **forests}


def judge_texts(
    texts: StringBuffer, signals: Mapping[str, np.ndarray], languages: np.ndarray
) -> Judgement:
    """Judge the Chinese and English texts of a batch, given their signals."""
    # Lists of keywords have too few sentences to show a language, so their script decides.
    by_script = np.where(signals["han"] > 0.1, "zh", "en")
    languages = np.where((languages == "und") & (signals["units"] > 0), by_script, languages)
    judgement = Judgement(*np.full((2, len(languages)), np.nan))
    for language in ("zh", "en"):
        if len(rows := np.flatnonzero(languages == language)):
            model = load_judge(language)
            ngrams = hash_excerpts(texts, rows)
            features = judge_features(ngrams, model.table, shape_features(signals)[rows])
            judgement.score[rows], judgement.spam[rows] = model.predict(features)
    return judgement


@cache
def load_judge(language: str) -> JudgeModel:
    """Read the shipped model of one language."""
    with np.load(JUDGE_FILE) as arrays:
        grade, spam = (
            Forest.from_arrays(arrays, f"{language}_{name}") for name in ("grade", "spam")
        )
        return JudgeModel(np.ascontiguousarray(arrays[f"{language}_table"].T), grade, spam)


@cache
def judge_digest() -> str:
    """Return a digest of the shipped weights, for cache keys."""
    return hashlib.sha256(JUDGE_FILE.read_bytes()).hexdigest()


def hash_excerpts(texts: StringBuffer, rows: Offsets) -> HashedNgrams:
    """Hash the n-grams that the judge reads of each text in `rows`, with both scripts as one."""
    starts, ends = texts.offsets[rows], texts.offsets[rows + 1]
    size = np.minimum((ends - starts) // 3, _EXCERPT_BYTES)
    gap = np.where(size < _EXCERPT_BYTES, 0, (ends - starts - 3 * size) // 2)
    first, last = starts + size, ends - size
    bounds = np.array([starts, first, first + gap, last - gap, last, ends]).T
    for _ in range(3):  # back to the start of a character
        inside = texts.data.take(bounds, mode="clip") & 0xC0 == 0x80
        bounds -= inside & (bounds < ends[:, None])
    excerpts = read_spans(texts, Spans(rows.repeat(3), *bounds.reshape(-1, 2).T))
    return hash_ngrams(excerpts._replace(offsets=excerpts.offsets[::3].copy()), fold_scripts=True)


def shape_features(signals: Mapping[str, np.ndarray]) -> Floats:
    """Return the signals that the trees read, as [texts, signals], with -1 for a missing value."""
    return np.nan_to_num(np.array([signals[name] for name in SHAPE_SIGNALS], np.float32).T, nan=-1)


def judge_features(ngrams: HashedNgrams, table: NgramTable, shape: Floats) -> Floats:
    """Return the trees' input: the features of each text's n-grams, and then `shape`."""
    features = np.empty((len(shape), _NUM_NGRAM_FEATURES + shape.shape[1]), np.float32)
    features[:, _NUM_NGRAM_FEATURES:] = shape
    buckets, offsets = ngrams.buckets.ravel(), 2 * ngrams.offsets
    work = np.empty((3, np.diff(offsets).max(initial=0)), np.int32)
    entries = table.ravel().view("<i4")
    _ngram_features(buckets, offsets, entries, _INCREMENTS, work, features)
    return features


@kernel
def _ngram_features(
    buckets: UInt32Array, offsets: Offsets, table: Ints, increments: Floats, work: Ints, out: Floats
) -> None:
    """Write the features of each text's n-grams. Each unit has two: its unigram and its bigram.

    Short loops are faster than one long one here, which would run out of registers.
    """
    entries, counts, distances = work[0], work[1], work[2]
    recent = np.full(_RECENT_SLOTS, -1, np.int64)  # place << 32 | bucket << 8 | count
    for text in range(len(offsets) - 1):
        start, size = offsets[text], offsets[text + 1] - offsets[text]
        own = buckets[start : start + size]
        for i in range(np.uint64(size)):
            entries[i] = table[own[i] >> np.uint32(BUCKET_SHIFT)]
        # There is no branch, because the CPU cannot predict whether an n-gram has been seen.
        for i in range(np.uint64(size)):
            bucket, place = np.int64(own[i]) >> BUCKET_SHIFT, (start + np.int64(i)) >> 1
            slot = np.uint64(bucket & (_RECENT_SLOTS - 1))
            last = recent[slot]
            seen = (last >> 8 & 0xFFFFFF == bucket) & (last >> 32 >= start >> 1)
            counts[i] = count = min(seen * ((last & 0xFF) + 1), 0xFF)
            distances[i], recent[slot] = place - (last >> 32), place << 32 | bucket << 8 | count
        _score_features(entries[:size], counts, increments, out[text])
        _count_features(entries[:size], counts, distances, out[text])


@inline_loop
def _column(entry: int, column: int) -> np.int32:
    """Read one 8-bit column from a row of the table."""
    return np.int32(np.int8(entry >> 8 * column))


@inline_loop
def _score_features(entries: Ints, counts: Ints, increments: Floats, row: Floats) -> None:
    """Write a text's linear scores, and its most spam-like stretches.

    Keywords that are spliced into a fluent text hardly move its linear score, so the peaks of
    moving sums find them.
    """
    grade = spam = squares = short = long = linear = np.float32(0)
    short_peak = long_peak = linear_peak = np.float32(0)
    for unit in range(len(entries) // 2):
        evidence = weight = np.int32(0)
        for n in range(2):
            entry, count = entries[np.uint64(2 * unit + n)], counts[np.uint64(2 * unit + n)]
            step, square_step = increments[np.uint32(count), 0], increments[np.uint32(count), 1]
            odds, idf = _column(entry, LOG_ODDS), _column(entry, IDF)
            grade += step * np.float32(_column(entry, GRADE))
            spam += step * np.float32(_column(entry, SPAM))
            squares += square_step * np.float32(idf * idf)
            evidence += max(odds, np.int32(0)) * odds
            weight += _column(entry, SPAM)
        # Exponential moving sums, over about 8 and 64 units. The 1 keeps them from denormals.
        short = short * np.float32(7 / 8) + np.float32(evidence + 1)
        long = long * np.float32(63 / 64) + np.float32(evidence + 1)
        linear = linear * np.float32(63 / 64) + np.float32(weight)
        short_peak, long_peak = max(short_peak, short), max(long_peak, long)
        linear_peak = max(linear_peak, linear)
    norm = np.sqrt(squares + 1)
    row[0], row[1] = grade / norm, spam / norm
    row[2], row[3], row[4] = short_peak, long_peak, linear_peak


@inline_loop
def _count_features(entries: Ints, counts: Ints, distances: Ints, row: Floats) -> None:
    """Write the log-odds of a text's distinct terms, and how its rare terms repeat.

    Stitched passages share no rare terms, and stuffed ones share too many. The sums are kept to 32
    bits, so that SIMD takes twice as many at once.
    """
    zero = np.int32(0)
    distinct = log_odds = spam_terms = idf_sum = rare = repeats = near = far = most = zero
    for i in range(np.uint64(len(entries))):
        odds, idf, is_new = _column(entries[i], LOG_ODDS), _column(entries[i], IDF), counts[i] == 0
        rarity = max(np.int32(idf - _COMMON_IDF), zero)
        repeated = zero if is_new else rarity
        distinct = np.int32(distinct + is_new)
        log_odds = np.int32(log_odds + (odds if is_new else zero))
        spam_terms = np.int32(spam_terms + (is_new & (odds > _SPAM_LOG_ODDS)))
        idf_sum, rare = np.int32(idf_sum + idf), np.int32(rare + rarity)
        repeats, most = np.int32(repeats + repeated), max(most, np.int32(counts[i] * rarity))
        near = np.int32(near + (repeated if distances[i] <= _NEAR else zero))
        far = np.int32(far + (repeated if distances[i] > _FAR else zero))
    terms, total = distinct + 1, len(entries) + 1
    row[5], row[6] = log_odds / terms, spam_terms / np.sqrt(terms)
    row[7], row[8] = idf_sum / total, distinct / total
    row[9], row[10], row[11] = repeats / (rare + 1), near / (rare + 1), far / (rare + 1)
    row[12], row[13] = most / (rare + 1), most
