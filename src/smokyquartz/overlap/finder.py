"""All that is looked for of some tasks, and the search of a batch of documents for it."""

import pickle
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from smokyquartz.overlap.contexts import FEWEST_PRINTS, Contexts
from smokyquartz.overlap.judging import Thresholds
from smokyquartz.overlap.probes import Grams, Probes, can_be_found, join, weigh
from smokyquartz.overlap.search import Finds, Seeds, choose_seeds, search
from smokyquartz.tasks.items import Item, Task
from smokyquartz.text.kernel import view_texts
from smokyquartz.text.units import split_units

VERSION = 2

_LISTED_OPTION = re.compile(r"\n(?:Options:\n)?\([A-Z]\) ")  # BBH has them in the question


class Listed(NamedTuple):
    """An item, and the numbers of the targets that stand for it: None where none can."""

    task: str
    split: str
    item: Item
    question: int | None
    context: int | None


@dataclass(frozen=True)
class Finder:
    """Its targets are the distinct probes, and then the distinct contexts."""

    probes: Probes
    seeds: list[Seeds]
    contexts: Contexts
    names: pa.Array  # for each target, of the first item that has it
    least: Thresholds

    def find(self, texts: pa.Array) -> Finds:
        """Each pair of a text and a target that it holds, in order."""
        units = split_units(view_texts(texts))
        finds = [search(self.probes, seeds, units, self.least) for seeds in self.seeds]
        if self.contexts.sizes.any():
            rows, contexts, shares = self.contexts.search(units)
            finds.append(Finds(rows, contexts + len(self.probes.questions) - 1, shares))
        none = np.empty(0, np.int64)
        rows, targets, shares = map(np.concatenate, zip((none,) * 3, *finds, strict=True))
        order = np.lexsort([targets, rows])
        return Finds(rows[order], targets[order], shares[order])


def build_finder(
    tasks: Sequence[Task], least: Thresholds | None = None
) -> tuple[Finder, list[Listed]]:
    """For the items of every split. What is found of one task does not depend on the others."""
    least = least or Thresholds()
    items = [(t.name, split, i) for t in tasks for split, own in t.splits.items() for i in own]
    questions, question_numbers = _distinct([(task, _parts(item)) for task, _, item in items])
    texts, context_numbers = _distinct([(task, (item.context,)) for task, _, item in items])
    weighed = [weigh(own) for own in questions or [[]]]
    probes = join([own for own, _ in weighed])
    grams = Grams(*map(np.concatenate, zip(*(own for _, own in weighed), strict=True)))
    contexts = Contexts([[text for (text,) in own] for own in texts])
    wanted = np.concatenate([can_be_found(*own, least.evidence) for own in weighed])
    long = contexts.sizes >= FEWEST_PRINTS
    listed = [
        Listed(*item, q if wanted[q] else None, len(wanted) + c if long[c] else None)
        for item, q, c in zip(items, question_numbers, context_numbers, strict=True)
    ]
    names = _names(listed, len(wanted) + len(long))
    return Finder(probes, choose_seeds(probes, grams, wanted), contexts, names, least), listed


def _names(listed: Sequence[Listed], count: int) -> pa.Array:
    names = {
        target: f"{own.task}/{own.split}/{own.item.subject}:{own.item.index}"
        for own in reversed(listed)
        for target in (own.question, own.context)
    }
    return pa.array(map(names.get, range(count)), pa.string())


def _parts(item: Item) -> tuple[str, ...]:
    question, *listed = _LISTED_OPTION.split(item.question)
    return question, *sorted(item.options or listed or item.answers[:1])


def _distinct(
    texts: Sequence[tuple[str, tuple[str, ...]]],
) -> tuple[list[list[tuple[str, ...]]], list[int]]:
    """Each task's distinct texts, and for each given pair of a task and a text, its number."""
    numbers: dict[tuple[str, tuple[str, ...]], int] = {}
    given = [numbers.setdefault(pair, len(numbers)) for pair in texts]
    by_task: dict[str, list[tuple[str, ...]]] = {}
    for task, text in numbers:
        by_task.setdefault(task, []).append(text)
    return [*by_task.values()], given


def share_finder(finder: Finder, scratch: Path) -> Path:
    """A file for `shared_finder`, so that tens of MB go to each worker once, not with each task."""
    path = scratch / uuid.uuid4().hex
    with path.open("wb") as file:
        pickle.dump(finder, file, protocol=5)
    return path


@lru_cache(maxsize=1)
def shared_finder(path: Path) -> Finder:
    with path.open("rb") as file:
        finder: Finder = pickle.load(file)
    return finder
