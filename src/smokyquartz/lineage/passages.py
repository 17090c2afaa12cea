"""Pick the passage of a document that holds the most weight, and mark its heaviest parts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.lineage.redaction import (
    Excerpt,
    RedactedText,
    character_start,
    redact_windows,
    whole_characters,
    widen_to_labels,
)
from smokyquartz.lineage.results import PassagePart
from smokyquartz.tokens.streams import IntArray

_WINDOW_BYTES = 200
_CONTEXT_BYTES = 60  # shown before the first mark and after the last


class WeightedRanges(NamedTuple):
    """Ranges of a document's bytes, such as its matches or its tokens. They may overlap."""

    text: NDArray[np.uint8]
    language: str | None
    starts: IntArray
    ends: IntArray
    weights: NDArray[np.float64]


def best_passages(
    documents: Sequence[WeightedRanges], min_share: float = 0
) -> list[list[PassagePart]]:
    """Render each document's heaviest passage, with personal data masked.

    In it, a range is marked if it has at least `min_share` of the greatest weight.
    """
    marks = [_heaviest_window(document, min_share) for document in documents]
    excerpts = [
        Excerpt(
            document.text,
            document.language,
            min((start for start, _ in ranges), default=0),
            max((end for _, end in ranges), default=0),
        )
        for document, ranges in zip(documents, marks, strict=True)
    ]
    windows = redact_windows(excerpts, _CONTEXT_BYTES)
    return [
        _render(window, [(start - first, end - first) for start, end in ranges])
        for (first, window), ranges in zip(windows, marks, strict=True)
    ]


def _heaviest_window(document: WeightedRanges, min_share: float) -> list[tuple[int, int]]:
    """Return the ranges to mark, in whole characters."""
    kept = np.flatnonzero((document.weights > 0) & (document.starts < document.ends))
    if not len(kept):
        return []
    kept = kept[np.argsort(document.starts[kept], kind="stable")]
    starts, weights = document.starts[kept], document.weights[kept]
    stops = np.searchsorted(starts, starts + _WINDOW_BYTES)
    sums = np.append(0, weights.cumsum())
    first = int(np.argmax(sums[stops] - sums[:-1]))
    window = slice(first, stops[first])
    marked = kept[window][weights[window] >= min_share * weights[window].max()]
    ranges = zip(document.starts[marked].tolist(), document.ends[marked].tolist(), strict=True)
    return [whole_characters(document.text, start, end) for start, end in ranges]


def _render(window: RedactedText, ranges: Sequence[tuple[int, int]]) -> list[PassagePart]:
    """Cut a window into marked and unmarked parts, never inside a placeholder."""
    is_marked = np.zeros(len(window.text) + 1, bool)
    for start, end in ranges:
        is_marked[slice(*widen_to_labels(window.labels, start, end))] = True
    edges = np.flatnonzero(np.diff(is_marked, prepend=False)).tolist()
    start, end = (edges[0], edges[-1]) if edges else (0, _WINDOW_BYTES)
    first = character_start(window.text, start - _CONTEXT_BYTES)
    last = character_start(window.text, end + _CONTEXT_BYTES)
    return [
        PassagePart(window.render(a, b), bool(is_marked[a]))
        for a, b in pairwise([first, *edges, last])
        if a < b
    ]
