"""Questions as they are looked for: their units, and how much each unit says of its question.

A probe is a question and its options, which are its parts. A gram is five units in a row within
one part, or the whole of a shorter part.
"""

from collections.abc import Sequence
from importlib.resources import files
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.overlap.grams import Keys, gram_key, units_of
from smokyquartz.text.kernel import Bytes, Offsets, Words, kernel
from smokyquartz.text.units import HAS_LETTER, Units

GRAM = 5
FEW_SHARERS = 4
STOCK_SHARERS = 100  # a stock phrase counts as little as one that this many probes have


class Probes(NamedTuple):
    ids: Words  # the units of all parts
    weights: Bytes  # 2 for a long word or a number, and 1 for any other unit
    sharers: Words  # the most probes that have any one of the grams that the unit is in
    parts: Offsets  # where each part's units start
    questions: Offsets  # each probe's first part


class Grams(NamedTuple):
    """For each unit, the gram that starts there."""

    keys: Keys
    sharers: Words  # how many probes have it; 0 where none starts


def weigh(probes: Sequence[Sequence[str]]) -> tuple[Probes, Grams]:
    """The probes are those of one task: what many of them have is its instructions."""
    units = units_of([*chain(*probes)])
    questions = np.cumsum([0, *map(len, probes)])
    grams = Grams(np.zeros(len(units.ids), np.uint64), np.zeros_like(units.ids))
    sharers = np.where(_in_stock_phrase(units), STOCK_SHARERS, 1).astype(np.uint32)
    table = np.zeros((1 << (len(units.ids) * 5 // 4).bit_length(), 2), np.uint64)
    _count_sharers(units.ids, units.offsets, questions, table, *grams, sharers)
    telling = units.lengths >= np.where(units.ids & HAS_LETTER, 4, 2)
    weights = telling.astype(np.uint8) + np.uint8(1)
    return Probes(units.ids, weights, sharers, units.offsets, questions), grams


def join(tasks: Sequence[Probes]) -> Probes:
    """The probes of several tasks, numbered through."""
    ids, weights, sharers, parts, questions = zip(*tasks, strict=True)
    offsets = [np.concatenate([[0], *map(np.diff, own)]).cumsum() for own in (parts, questions)]
    return Probes(np.concatenate(ids), np.concatenate(weights), np.concatenate(sharers), *offsets)


def can_be_found(probes: Probes, grams: Grams, least_weight: float) -> NDArray[np.bool_]:
    """Which probes ask something, weigh enough, and are set apart by more than their symbols."""
    starts = probes.parts[probes.questions]
    asks = probes.parts[probes.questions[:-1] + 1] > starts[:-1]
    weights, keys = (
        np.diff(np.append(np.uint64(0), values.cumsum(dtype=np.uint64))[starts])
        for values in (probes.weights, grams.keys)
    )
    _, kinds, alike = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(asks & (weights >= least_weight) & (alike[kinds] <= FEW_SHARERS))


def _in_stock_phrase(units: Units) -> NDArray[np.bool_]:
    """The wording of exams, which a task of a few items has too few of to show."""
    stock = units_of(files(__package__).joinpath("stock.txt").read_text("utf-8").splitlines())
    marked = np.zeros(len(units.ids), bool)
    may_open = np.zeros(2**16, bool)
    may_open[stock.ids[stock.offsets[:-1]].astype(np.uint16)] = True
    openings = np.flatnonzero(may_open[units.ids.astype(np.uint16)])
    firsts = units.ids[openings]
    for phrase in np.split(stock.ids, stock.offsets[1:-1]):
        starts = openings[firsts == phrase[0]]
        ends = units.offsets[np.searchsorted(units.offsets, starts, "right")]
        places = starts[starts + len(phrase) <= ends, None] + np.arange(len(phrase))
        marked[places[(units.ids[places] == phrase).all(axis=1)]] = True
    return marked


@kernel
def _count_sharers(
    ids: Words,
    parts: Offsets,
    questions: Offsets,
    table: Keys,
    keys: Keys,
    gram_sharers: Words,
    unit_sharers: Words,
) -> None:
    """A row of `table` is a key, and the last probe that had it above the count of all that did."""
    mask, half = np.uint64(len(table) - 1), np.uint64(32)
    for counting in (True, False):
        for probe in range(len(questions) - 1):
            owner = np.uint64(probe + 1)
            for part in range(questions[probe], questions[probe + 1]):
                length = min(GRAM, parts[part + 1] - parts[part])
                for at in range(parts[part], parts[part + 1] - max(length, 1) + 1):
                    key = keys[at] = gram_key(ids, at, length)
                    slot = key >> half & mask
                    while table[slot, 1] and table[slot, 0] != key:
                        slot = slot + np.uint64(1) & mask
                    count = np.uint32(table[slot, 1])
                    if not counting:
                        gram_sharers[at] = count
                        for unit in range(at, at + length):
                            unit_sharers[unit] = max(unit_sharers[unit], count)
                    elif table[slot, 1] >> half != owner:
                        table[slot, 0], table[slot, 1] = key, owner << half | np.uint64(count + 1)
