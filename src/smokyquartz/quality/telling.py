"""The n-grams that move a scorer's scores most, spelt out again from their hashes."""

import numpy as np
import pyarrow as pa

from smokyquartz.quality.grams import BUCKETS, Grams, hash_grams
from smokyquartz.quality.ridge import Linear
from smokyquartz.text.kernel import view_texts
from smokyquartz.text.units import Units, split_units

_SHOWN = 20  # on each side
_FEWEST_HOLDERS = 3  # what is rarer tells of one text, and not of the scorer


def telling_grams(model: Linear, grams: Grams, texts: pa.Array) -> dict[str, list[str]]:
    """Those that speak most `for` and `against` a text, among the texts that it was fitted to."""
    holders = np.bincount(grams.buckets, minlength=BUCKETS)
    order = np.argsort(model.weights[:, 0] * (holders >= _FEWEST_HOLDERS), kind="stable")
    sides = {"for": order[::-1][:_SHOWN], "against": order[:_SHOWN]}

    units = split_units(view_texts(texts))
    buckets = hash_grams(units).ravel()
    places = np.flatnonzero(np.isin(buckets, [*sides.values()], kind="table"))

    def commonest(bucket: int) -> str:
        """Other n-grams may share the bucket."""
        spellings = [_spell(texts, units, at) for at in places[buckets[places] == bucket][:9]]
        return max(spellings, key=spellings.count, default="")

    return {side: [*filter(None, map(commonest, chosen))] for side, chosen in sides.items()}


def _spell(texts: pa.Array, units: Units, place: int) -> str:
    last, is_pair = divmod(int(place), 2)
    row = int(np.searchsorted(units.offsets, last, "right")) - 1
    text = texts[row].as_py().encode()
    words = [
        text[units.starts[unit] :].decode()[: units.lengths[unit]].lower()
        for unit in range(max(last - is_pair, units.offsets[row]), last + 1)
    ]
    return (" " if any(word.isascii() for word in words) else "").join(words)
