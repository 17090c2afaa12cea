"""Language identification, by script and stop words where those decide it and else by n-grams.

Also detects unpunctuated classical Chinese verse, which would otherwise be taken for a list of
keywords.
"""

import re

import numpy as np

from smokyquartz.core.text.kernel import StringBuffer
from smokyquartz.data.cleaning.language_model import guess_languages

DEFAULT_LANGUAGES = ["zh", "en"]
UNKNOWN_LANGUAGE = "und"

_SAMPLE_BYTES = 1000
_JAPANESE_RARE_HAN = 0.04  # Japanese has forms of its own, such as 駅 and 県

_VERSE_PREFIX_BYTES = 1500
_HAN_RUN = re.compile("[\u3400-\u9fff]+")
# The lengths of a line of a poem or a song. Lines of five or seven may have been run together.
_METRES = {*range(4, 10), *range(5, _VERSE_PREFIX_BYTES, 5), *range(7, _VERSE_PREFIX_BYTES, 7)}
_MIN_VERSE_SHARE = 0.75  # of a text; the rest may be titles, poets' names and short lines
_VARIETY_WINDOW, _MIN_VARIETY = 100, 0.7  # characters, and the share of them that differ


def detect_languages(texts: StringBuffer, signals: dict[str, np.ndarray]) -> np.ndarray:
    """Return each text's ISO 639-1 code, or `und` where there is too little evidence."""
    han, kana = signals["han"], signals["kana"]
    latin, english = signals["foreign_letters"] < 0.1, signals["english_words"] >= 0.12
    languages = np.full(len(han), UNKNOWN_LANGUAGE, object)
    # Dutch and others share a few of the stop words, but not several of the commonest.
    languages[latin & english & (signals["gopher_words"] >= 3)] = "en"
    # API names can outnumber the characters of the Chinese sentences around them.
    languages[(han >= 0.3) | (han >= 0.1) & latin & ~english] = "zh"
    # Chinese quotes kana too, but among its own stop words, or in an entry of common characters.
    least_kana = np.where(signals["rare_han"] < _JAPANESE_RARE_HAN, 0.15, 0.03)
    languages[kana > (2 * signals["stop_words"]).clip(least_kana, 0.3)] = "ja"
    # Code, tables and a few words look like any language, so an unreliable guess is accepted only
    # for a long text that is mostly letters, or for a sentence in another script.
    wordy = (signals["letters"] > 0.8) & (signals["english_words"] < 0.06)
    undecided, units = languages == UNKNOWN_LANGUAGE, signals["units"]
    languages[undecided & english] = "en"
    accept_unreliable = wordy & (units >= 60)
    accept_unreliable |= wordy & (signals["foreign_letters"] > 0.8) & (signals["characters"] >= 40)
    if len(rows := np.flatnonzero(undecided & ((units >= 10) | ~latin))):
        guesses = guess_languages([_middle_sample(texts, row) for row in rows.tolist()])
        accepted = guesses.reliable | guesses.known & accept_unreliable[rows]
        languages[rows[accepted]] = guesses.codes[accepted].tolist()
    return languages


def is_chinese_verse(texts: StringBuffer, row: int) -> bool:
    """Return whether a text is classical Chinese verse, by its line lengths and its variety.

    Keyword lists have similar line lengths, but they repeat their characters, which poets seldom
    do.
    """
    prefix = texts.data[texts.offsets[row] : texts.offsets[row + 1]][:_VERSE_PREFIX_BYTES]
    text = prefix.tobytes().decode(errors="ignore")
    verses = "".join(run for run in _HAN_RUN.findall(text) if len(run) in _METRES)
    window = verses[:_VARIETY_WINDOW]
    mostly_verses = len(verses) >= _MIN_VERSE_SHARE * len("".join(text.split())) > 0
    return mostly_verses and len(set(window)) >= _MIN_VARIETY * len(window)


def _middle_sample(texts: StringBuffer, row: int) -> str:
    """Take a sample from the middle of a text, since the start of a page is often its menu."""
    text = texts.data[texts.offsets[row] : texts.offsets[row + 1]].data
    start = max(len(text) - _SAMPLE_BYTES, 0) // 2
    return str(text[start : start + _SAMPLE_BYTES], "utf-8", "ignore")
