"""MinHash signatures, and the bands that put texts which are alike in the same bucket."""

from hashlib import shake_128

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.dedup.shingles import shingles
from smokyquartz.text.kernel import MULTIPLIER, Offsets, Words, kernel
from smokyquartz.text.slices import in_slices
from smokyquartz.text.units import split_units

Signatures = NDArray[np.uint16]  # a row of HASHES values for each text

HASHES = 112

# Hash function i is x * FACTORS[i] + TERMS[i], modulo 2**32. An odd factor makes it a permutation.
FACTORS, TERMS = np.frombuffer(shake_128(b"minhash").digest(8 * HASHES), "<u4").reshape(2, -1) | 1


def signatures(strings: pa.Array) -> Signatures:
    """Two texts agree on each value with a chance equal to their similarity."""
    result, done = np.empty((len(strings), HASHES), np.uint16), 0
    for texts in in_slices(strings):
        _minhash(*shingles(texts, split_units(texts)), FACTORS, TERMS, result[done:])
        done += len(texts.offsets) - 1
    return result


def band_count(similarity: float, recall: float) -> int:
    """The fewest bands in which this share of the pairs at this similarity share a bucket."""
    return next(
        bands
        for bands in (HASHES // rows for rows in range(HASHES, 0, -1))
        if 1 - (1 - similarity ** (HASHES // bands)) ** bands >= recall
    )


@kernel
def bucket_keys(signatures: Signatures, bands: int) -> NDArray[np.int64]:
    """For each signature, a 63-bit hash of each band and of its number."""
    keys, width = np.empty((len(signatures), bands), np.int64), HASHES // bands
    for i in range(len(signatures)):
        for band in range(bands):
            state = np.uint64(band + 1) * MULTIPLIER
            for k in range(band * width, (band + 1) * width):
                state = (state ^ np.uint64(signatures[i, k])) * MULTIPLIER
                state ^= state >> np.uint64(32)
            keys[i, band] = state >> np.uint64(1)
    return keys


@kernel
def _minhash(hashes: Words, ends: Offsets, factors: Words, terms: Words, out: Signatures) -> None:
    least = np.empty(HASHES, np.uint32)
    for text in range(len(ends) - 1):
        for i in range(HASHES):
            least[i] = 0xFFFFFFFF
        last = ends[text + 1] - 1
        # The loop over hash functions vectorises whatever the text's length. Four shingles a turn
        # share its loads and stores; taking the last one twice changes no minimum.
        for at in range(ends[text], last + 1, 4):
            a, b = hashes[at], hashes[min(at + 1, last)]
            c, d = hashes[min(at + 2, last)], hashes[min(at + 3, last)]
            for i in range(HASHES):
                factor, term = factors[i], terms[i]
                ab = min(np.uint32(a * factor + term), np.uint32(b * factor + term))
                cd = min(np.uint32(c * factor + term), np.uint32(d * factor + term))
                least[i] = min(least[i], min(ab, cd))
        # Sixteen bits are enough to tell whether two minima are the same.
        for i in range(HASHES):
            out[text, i] = least[i] ^ least[i] >> np.uint32(16)
