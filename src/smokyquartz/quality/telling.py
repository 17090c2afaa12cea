"""The n-grams that move a scorer's scores most, spelt out again from their hashes."""

import re

import numpy as np
import pyarrow as pa

from smokyquartz.quality.grams import BUCKETS, Grams, Hashed, hash_grams
from smokyquartz.quality.ridge import Linear
from smokyquartz.text.kernel import view_texts

_SHOWN = 20  # on each side
_FEWEST_HOLDERS = 3  # what is rarer tells of one text, and not of the scorer


def telling_grams(model: Linear, grams: Grams, texts: pa.Array) -> dict[str, list[str]]:
    """Those that speak most `for` and `against` a text, among the texts that it was fitted to."""
    holders = np.bincount(grams.buckets, minlength=BUCKETS)
    common = holders >= _FEWEST_HOLDERS
    # How much each adds to the spread of the scores.
    order = np.argsort(model.weights[:, 0] * np.sqrt(holders) * common, kind="stable")
    sides = {"for": order[::-1][:_SHOWN], "against": order[:_SHOWN]}

    hashed = hash_grams(view_texts(texts))
    buckets = hashed.buckets.ravel()
    places = np.flatnonzero(np.isin(buckets, [*sides.values()], kind="table"))

    def commonest(bucket: int) -> str:
        """Other n-grams may share the bucket."""
        spellings = [_spell(texts, hashed, at) for at in places[buckets[places] == bucket][:9]]
        return max(spellings, key=spellings.count)

    return {side: [*dict.fromkeys(map(commonest, own[common[own]]))] for side, own in sides.items()}


def _spell(texts: pa.Array, hashed: Hashed, place: int) -> str:
    last, is_pair = divmod(int(place), 2)
    row = int(np.searchsorted(hashed.offsets, last, "right")) - 1
    before = last - is_pair - 1
    start = hashed.ends[before] if before >= hashed.offsets[row] else 0
    text: str = texts[row].as_py().encode()[start : hashed.ends[last]].decode()
    text = "\n" + text if is_pair and last == hashed.offsets[row] else text
    return " ".join(re.sub(r"\s*\n\s*", "↵", text.lower()).split())
