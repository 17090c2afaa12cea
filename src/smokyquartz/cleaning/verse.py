"""Tell unpunctuated classical Chinese verse from lists of keywords, which it looks like."""

import re

from smokyquartz.text.kernel import Texts

_OPENING_BYTES = 1500
_HAN_RUN = re.compile("[\u3400-\u9fff]+")
_IN_VERSES = 0.75  # titles, poets' names and a song's short lines are the rest
_WINDOW, _VARIETY = 100, 0.7  # characters, and the share of them that differ


def is_verse(texts: Texts, row: int) -> bool:
    """Poets seldom use a character twice, and keywords repeat theirs."""
    opening = texts.data[texts.offsets[row] : texts.offsets[row + 1]][:_OPENING_BYTES]
    text = opening.tobytes().decode(errors="ignore")
    verses = "".join(run for run in _HAN_RUN.findall(text) if _is_metre(len(run)))
    window = verses[:_WINDOW]
    mostly_verses = len(verses) >= _IN_VERSES * len("".join(text.split())) > 0
    return mostly_verses and len(set(window)) >= _VARIETY * len(window)


def _is_metre(length: int) -> bool:
    """A line of a poem or a song, or several lines of five or seven that were run together."""
    return 4 <= length <= 9 or length % 5 == 0 or length % 7 == 0
