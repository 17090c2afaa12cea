"""A record's text before and after each pass of edits, with personal data hidden in them all.

An edit can make or break a pattern: a phone number with an invisible character in it is known only
once that has gone. So what is personal in one version is followed into the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.cleaning.edits import undo_edits
from smokyquartz.lineage.hiding import Marked, edit_bounds, find_personal_data
from smokyquartz.lineage.results import Change
from smokyquartz.store.files import Json
from smokyquartz.text.kernel import Offsets

_CONTEXT_BYTES = 48
_RESPELLING_BYTES = 256  # a longer edit rewrites text, and is not one value in another spelling


class Versions(NamedTuple):
    raw: str
    changes: list[Change]
    final: str


def versions_of(text: str, edits: Sequence[Json], language: str | None, hide: bool) -> Versions:
    """From a text of `corpus/` or `audit/`, and its `edits` in `audit/`."""
    passes, texts = _passes(edits), [text]
    for own in reversed(passes):
        texts.insert(0, undo_edits(texts[0], own))
    encoded = [np.frombuffer(each.encode(), np.uint8) for each in texts]
    versions = [Marked(each, np.zeros_like(each)) for each in encoded]
    bounds = [edit_bounds(own) for own in passes]
    if hide:
        versions = [find_personal_data([each], [language])[0] for each in encoded]
        for number in [*reversed(range(len(passes))), *range(len(passes))]:
            _share_marks(versions[number], versions[number + 1], *bounds[number])
    changes = []
    for number, (own, (olds, news)) in enumerate(zip(passes, bounds, strict=True)):
        for edit, old, new in zip(own, olds.tolist(), news.tolist(), strict=True):
            before, gone, after = versions[number].around(old[0], old[1], _CONTEXT_BYTES)
            changes.append(
                Change(edit["name"], before, gone, versions[number + 1].show(*new), after)
            )
    return Versions(versions[0].show(), changes, versions[-1].show())


def _passes(edits: Sequence[Json]) -> list[list[Json]]:
    """A treatment makes its edits from left to right, and all masks are made in one pass."""
    passes: list[list[Json]] = []
    name, reached = None, 0
    for edit in edits:
        own = "mask" if edit["name"].startswith("mask_") else edit["name"]
        if own != name or edit["at"] < reached:
            passes.append([])
        passes[-1].append(edit)
        name, reached = own, edit["at"] + len(edit["new"].encode())
    return passes


def _share_marks(earlier: Marked, later: Marked, olds: Offsets, news: Offsets) -> None:
    kept_before, kept_after = _outside(olds, len(earlier.text)), _outside(news, len(later.text))
    shared = np.maximum(earlier.marks[kept_before], later.marks[kept_after])
    earlier.marks[kept_before] = later.marks[kept_after] = shared
    for (first, last), (start, end) in zip(olds.tolist(), news.tolist(), strict=True):
        if 0 < end - start <= _RESPELLING_BYTES and (mark := later.marks[start:end].max()):
            earlier.marks[first:last] = mark


def _outside(bounds: Offsets, size: int) -> NDArray[np.bool_]:
    lengths = np.diff(bounds.ravel(), prepend=0, append=size)
    return np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)
