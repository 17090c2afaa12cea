"""Find the long texts that items ask about, whole or cut into chapters, by a sample of their runs.

A text's prints are one in sixteen of its runs of twelve units. The run's own content decides
which, so two texts that share a passage have the same prints there.
"""

from collections.abc import Sequence

import numpy as np

from smokyquartz.overlap.grams import Keys, keys_at, sift, steps, units_of
from smokyquartz.overlap.probes import FEW_SHARERS, GRAM
from smokyquartz.overlap.search import Finds
from smokyquartz.text.kernel import Offsets
from smokyquartz.text.units import Units

RUN = 12
FEWEST_PRINTS = 6  # about a hundred units

_ONE_IN_SIXTEEN = np.array([1, 0], np.uint8), np.uint64(63)


class Contexts:
    def __init__(self, tasks: Sequence[Sequence[str]]) -> None:
        """The distinct contexts of each task, which are numbered through."""
        prints = [own for texts in tasks for own in _telling_prints(texts)]
        self.sizes = np.array([*map(len, prints)], np.int64)
        keys = np.concatenate([np.empty(0, np.uint64), *prints])
        order = np.argsort(keys)
        self._keys, self._owners = keys[order], np.repeat(np.arange(len(prints)), self.sizes)[order]

    def search(self, units: Units) -> Finds:
        """The texts that hold half of a context, or of which half is from one."""
        rows, keys = _prints(units)
        firsts = np.searchsorted(self._keys, keys)
        counts = np.searchsorted(self._keys, keys, "right") - firsts
        places = np.repeat(firsts, counts) + steps(counts)
        pairs = np.repeat(rows, counts) * len(self.sizes) + self._owners[places]
        pairs, shared = np.unique(pairs, return_counts=True)
        texts, contexts = np.divmod(pairs, len(self.sizes))
        smaller = np.minimum(np.bincount(rows)[texts], self.sizes[contexts])
        held = shared >= np.maximum(smaller / 2, FEWEST_PRINTS)
        return Finds(texts[held], contexts[held], (shared / self.sizes[contexts])[held])


def _telling_prints(texts: Sequence[str]) -> list[Keys]:
    """Each text's, less those that many have: a licence, or a task's instructions."""
    prints = [_prints(units_of([text]))[1] for text in texts]
    keys, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *prints]), return_counts=True)
    return [own[counts[np.searchsorted(keys, own)] <= FEW_SHARERS] for own in prints]


def _prints(units: Units) -> tuple[Offsets, Keys]:
    """The distinct pairs of a text's number and a print of it, in the order of the prints."""
    places = sift(units.ids, GRAM, *_ONE_IN_SIXTEEN)
    rows = np.searchsorted(units.offsets, places, "right") - 1
    whole = places + RUN <= units.offsets[rows + 1]
    keys = keys_at(units.ids, places[whole], RUN)
    order = np.argsort(keys, kind="stable")
    rows, keys = rows[whole][order], keys[order]
    new = (np.diff(rows, prepend=-1) != 0) | (keys != np.roll(keys, 1))
    return rows[new], keys[new]
