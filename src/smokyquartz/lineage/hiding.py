"""Show any part of a text with its personal data masked, wherever the cut falls."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from smokyquartz.cleaning.edits import Draft
from smokyquartz.cleaning.masking import mask
from smokyquartz.cleaning.tables import table
from smokyquartz.store.files import Json
from smokyquartz.text.kernel import Bytes, Offsets

_MARGIN_BYTES = 8192  # read on either side of a cut; the longest secret is a private key


class Marked(NamedTuple):
    """UTF-8, and for each byte 0 or the number of the label that stands for it."""

    text: Bytes
    marks: Bytes

    def show(self, start: int = 0, end: int | None = None) -> str:
        text, marks = self.text[start:end], self.marks[start:end]
        if not marks.any():
            return str(text.data, "utf-8")
        cuts = [0, *(np.flatnonzero(np.diff(marks)) + 1).tolist(), len(marks)]
        return "".join(
            _labels()[marks[a]] or str(text[a:b].data, "utf-8") for a, b in pairwise(cuts)
        )

    def around(self, start: int, end: int, context: int) -> tuple[str, str, str]:
        """What comes before a stretch, in about `context` bytes; the stretch; and what follows."""
        first, last = (character_start(self.text, at) for at in (start - context, end + context))
        return self.show(first, start), self.show(start, end), self.show(end, last)


class Cut(NamedTuple):
    """The bytes from `start` to `end` of a document."""

    text: Bytes
    language: str | None
    start: int
    end: int

    def in_characters(self) -> tuple[int, int]:
        start = _characters(self.text[: self.start])
        return start, start + _characters(self.text[self.start : self.end])


@cache
def _labels() -> list[str]:
    return ["", *dict.fromkeys(entry["becomes"] for entry in table("masks").values())]


def masks_for(language: str | None) -> list[str]:
    """Those of cleaning's defaults, whatever the recipe set. Code's numbers are not masked."""
    return list(table("rules")["kinds"]["code"]["masks"] if language == "code" else table("masks"))


def character_start(text: Bytes, at: int) -> int:
    """Of the character that holds this byte. Beyond either end of the text, that end."""
    at = min(max(at, 0), len(text))
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at -= 1
    return at


def _characters(text: Bytes) -> int:
    return int(np.count_nonzero(text.view(np.int8) >= -0x40))


def edit_bounds(edits: Sequence[Json]) -> tuple[Offsets, Offsets]:
    """For one pass's edits: each one's start and end in the text before them, and after."""
    sizes = [(edit["at"], len(edit["old"].encode()), len(edit["new"].encode())) for edit in edits]
    at, old, new = np.array(sizes, np.int64).reshape(-1, 3).T
    old_ends = at + new + np.cumsum(old - new)
    return np.column_stack([old_ends - old, old_ends]), np.column_stack([at, at + new])


def find_personal_data(texts: Sequence[Bytes], languages: Sequence[str | None]) -> list[Marked]:
    marked = [Marked(text, np.zeros(len(text), np.uint8)) for text in texts]
    for is_code in {language == "code" for language in languages}:
        own = [m for m, of in zip(marked, languages, strict=True) if (of == "code") == is_code]
        masks = masks_for("code" if is_code else None)
        draft = Draft(pa.array([each.text.tobytes() for each in own], pa.string()), masks)
        mask(draft, masks, np.ones(len(own), bool))
        for each, edits in zip(own, draft.edits().to_pylist(), strict=True):
            for edit, (start, end) in zip(edits, edit_bounds(edits)[0], strict=True):
                each.marks[start:end] = _labels().index(edit["new"])
    return marked


def passages(cuts: Sequence[Cut], context: int) -> list[tuple[str, str, str]]:
    """`Marked.around` for each cut, which grows to the whole of a secret that it touches."""
    reach = context + _MARGIN_BYTES
    firsts = [character_start(cut.text, cut.start - reach) for cut in cuts]
    windows = [
        cut.text[first : character_start(cut.text, cut.end + reach)]
        for cut, first in zip(cuts, firsts, strict=True)
    ]
    found = find_personal_data(windows, [cut.language for cut in cuts])
    return [
        marked.around(*_widened(marked.marks, cut.start - first, cut.end - first), context)
        for cut, first, marked in zip(cuts, firsts, found, strict=True)
    ]


def _widened(marks: Bytes, start: int, end: int) -> tuple[int, int]:
    while 0 < start < end and marks[start] and marks[start - 1] == marks[start]:
        start -= 1
    while start < end < len(marks) and marks[end] and marks[end - 1] == marks[end]:
        end += 1
    return start, end
