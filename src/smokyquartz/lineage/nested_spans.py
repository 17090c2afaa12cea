"""Find the parts of a matched span that more documents have than have the whole span.

A longest match can run on into words that only one source has, such as a date after a sentence.
The other sources of that sentence are found by counting the span's shortest rare windows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core.text.kernel import Offsets, UInt32Array
from smokyquartz.lineage.index.search import Phrases, find_occurrences
from smokyquartz.lineage.index.stage import IndexPart


def find_nested_spans(
    ids: UInt32Array, nats: NDArray[np.float64], spans: Sequence[range], parts: Sequence[IndexPart]
) -> list[range]:
    """List the rare parts of some spans of units that occur more often than their span does.

    `nats` is the cumulative surprisal of `ids`, from 0. A part is rare if its units, drawn one by
    one, would not be expected in a corpus of even the square of this one's size.
    """
    min_nats = 2 * np.log(1 + sum(len(part.segment.suffixes) for part in parts))
    # Each span is counted first, and then its windows.
    groups = [np.vstack([[s.start, s.stop], _rare_windows(nats, s, min_nats)]) for s in spans]
    if not (groups := [group for group in groups if len(group) > 2]):
        return []
    counts = np.split(_count(ids, np.vstack(groups), parts), np.cumsum([*map(len, groups)])[:-1])
    runs = [
        (group[1 + first, 0], group[last, 1], total)
        for group, (total, *window_counts) in zip(
            groups, map(np.ndarray.tolist, counts), strict=True
        )
        for first, last in _maximal_runs(window_counts, total)
    ]
    if not runs:
        return []
    # Neighbouring windows may be frequent in different documents, so each run is counted too.
    table = np.array(runs)
    return [range(*run) for run in table[_count(ids, table, parts) > table[:, 2], :2].tolist()]


def _count(ids: UInt32Array, bounds: Offsets, parts: Sequence[IndexPart]) -> Offsets:
    """Count the occurrences of the phrases whose first two columns are their start and end."""
    phrases = Phrases(ids, bounds[:, 0].copy(), bounds[:, 1].copy())
    counts = np.zeros(len(bounds), np.int64)
    for part in parts:
        counts += [*map(len, find_occurrences(part.segment, phrases))]
    return counts


def _rare_windows(nats: NDArray[np.float64], span: range, min_nats: float) -> Offsets:
    """List, in order, the shortest rare window that starts at each unit, and that ends at each."""
    bounds = np.arange(span.start, span.stop + 1)
    forwards = bounds, np.searchsorted(nats, nats[bounds] + min_nats)
    backwards = np.searchsorted(nats, nats[bounds] - min_nats, "right") - 1, bounds
    windows = np.unique(np.vstack([np.transpose(forwards), np.transpose(backwards)]), axis=0)
    inside: Offsets = windows[(windows[:, 0] >= span.start) & (windows[:, 1] <= span.stop)]
    return inside


def _maximal_runs(counts: Sequence[int], floor: int) -> Iterator[tuple[int, int]]:
    """Yield each run of counts that are all above `floor`, and above both of the run's neighbours.

    These are the maximal rectangles under a histogram, found with a stack.
    """
    stack: list[tuple[int, int]] = []  # where each open run starts, and its lowest count
    for at, count in enumerate([*counts, floor]):
        start = at
        while stack and stack[-1][1] > count:
            start, _ = stack.pop()
            yield start, at
        if count > (stack[-1][1] if stack else floor):
            stack.append((start, count))
