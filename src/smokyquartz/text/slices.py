"""Strings a few at a time, so that what is made of them stays small."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from smokyquartz.text.kernel import Texts, view_texts

_CACHED_BYTES = 2**18  # of text whose units and shingles stay in the processor's cache


def in_slices(strings: pa.Array, size: int = _CACHED_BYTES) -> Iterator[Texts]:
    """Each has the strings that start within one stretch of `size` bytes."""
    starts = view_texts(strings).offsets[:-1]
    cuts = np.flatnonzero(np.diff(starts // size, prepend=-1))
    for start, stop in pairwise([*cuts, len(strings)]):
        yield view_texts(strings[start:stop])
