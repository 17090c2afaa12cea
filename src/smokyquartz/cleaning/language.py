"""Each text's language: from its script and stop words where those settle it, else from ELD."""

import eldc
import numpy as np

from smokyquartz.text.kernel import Texts

DEFAULT_LANGUAGES = ["zh", "en"]
UNKNOWN = "und"

_SAMPLE_BYTES = 1000


def known_languages() -> list[str]:
    return list(eldc.LANGUAGES)


def name_languages(texts: Texts, signals: dict[str, np.ndarray]) -> np.ndarray:
    """ISO 639-1 codes, and `und` where there is too little to go by."""
    han, kana = signals["han"], signals["kana"]
    latin, english = signals["foreign_letters"] < 0.1, signals["english_words"] >= 0.12
    languages = np.full(len(han), UNKNOWN, object)
    # Dutch and others share a few of the stop words, but not several of the commonest.
    languages[latin & english & (signals["gopher_words"] >= 3)] = "en"
    # API names can outnumber the characters of the Chinese sentences around them.
    languages[(han >= 0.3) | (han >= 0.1) & latin & ~english] = "zh"
    # Chinese quotes kana too, but among its own stop words.
    languages[kana > (2 * signals["stop_words"]).clip(0.03, 0.3)] = "ja"
    # Code, tables and a few words look like any language, so a guess needs something behind it.
    wordy = (signals["letters"] > 0.8) & (signals["english_words"] < 0.06)
    unsettled, units = languages == UNKNOWN, signals["units"]
    languages[unsettled & english] = "en"
    any_guess_will_do = wordy & (units >= 60)
    eldc.init()
    for row in np.flatnonzero(unsettled & ((units >= 10) | ~latin)).tolist():
        guess = eldc.detect_details(_middle(texts, row))
        if guess.reliable or any_guess_will_do[row]:
            languages[row] = guess.language
    return languages


def _middle(texts: Texts, row: int) -> str:
    """The start of a page is often its menu."""
    text = texts.data[texts.offsets[row] : texts.offsets[row + 1]].data
    start = max(len(text) - _SAMPLE_BYTES, 0) // 2
    return str(text[start : start + _SAMPLE_BYTES], "utf-8", "ignore").replace("\0", " ")
