"""Compare a model's loss on a task's test items with its loss on text that is like them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np

from smokyquartz.errors import QuartzError
from smokyquartz.leaks.bootstrap import Floats, estimate
from smokyquartz.leaks.lengths import length_effect
from smokyquartz.tasks.items import Item, Task

VERSION = 2

FEWEST_ITEMS = 30  # on each side of a difference
MARGIN = 0.03  # nats: the paper's splits differ by this much, and it calls them almost identical

Losses = Callable[[Sequence[str]], Floats]  # each text's mean, in nats per token
Verdict = Literal["evidence", "no evidence", "too few items"]
_Subjects = dict[str, list[str]]  # the texts of each

_DELTAS = {
    "delta_split": ("test", "non_test"),
    "delta_domain": ("non_test", "general"),
    "delta_reference": ("test", "reference"),
}
_FINDING = "At equal length, the test split's loss is"
_LIKE_THE_TEST = {"delta_split": "the non-test split", "delta_reference": "the reference set"}


@dataclass(frozen=True)
class Mean:
    loss: float
    low: float
    high: float
    items: int


@dataclass(frozen=True)
class Difference:
    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class LossTest:
    """What could not be measured is None."""

    test: Mean | None
    non_test: Mean | None
    general: Mean | None
    reference: Mean | None
    delta_split: float | None
    delta_domain: float | None
    delta_reference: float | None
    intervals: dict[str, tuple[float, float]]  # of the deltas, by name
    at_equal_length: dict[str, Difference]  # the deltas that the verdict rests on
    verdict: Verdict
    reason: str


def loss_test(
    losses: Losses, task: Task, general: Sequence[str], reference: Sequence[Item] = ()
) -> LossTest:
    """`reference` is items like the task's that the model cannot have seen."""
    sets = _sets(task, general, reference)
    random = np.random.default_rng(0)
    measured = {name: _measure(losses, own) for name, own in sets.items()}
    found = {name: estimate(own, random) for name, own in measured.items()}
    sizes = {name: sum(map(len, own.values())) for name, own in sets.items()}
    deltas = {
        name: found[a].minus(found[b]) for name, (a, b) in _DELTAS.items() if {a, b} <= {*found}
    }
    fair = {}
    for name in _LIKE_THE_TEST:
        if all(sizes.get(side, 0) >= FEWEST_ITEMS for side in _DELTAS[name]):
            texts, others = (sets[side].values() for side in _DELTAS[name])
            delta = deltas[name].minus(length_effect(measured["test"], texts, others, random))
            fair[name] = Difference(delta.value, *delta.interval)
    verdict, reason = _verdict(fair)
    means = {name: Mean(e.value, *e.interval, sizes[name]) for name, e in found.items()}
    values = {name: delta.value for name, delta in deltas.items()}
    return LossTest(
        test=means.get("test"),
        non_test=means.get("non_test"),
        general=means.get("general"),
        reference=means.get("reference"),
        delta_split=values.get("delta_split"),
        delta_domain=values.get("delta_domain"),
        delta_reference=values.get("delta_reference"),
        intervals={name: delta.interval for name, delta in deltas.items()},
        at_equal_length=fair,
        verdict=verdict,
        reason=reason,
    )


def _sets(task: Task, general: Sequence[str], reference: Sequence[Item]) -> dict[str, _Subjects]:
    """The texts to measure. Sets that are compared have the same subjects, where they can."""
    test, non_test, unseen = map(_by_subject, (task.test, task.non_test, reference))
    non_test = {subject: non_test[subject] for subject in test if subject in non_test}
    if non_test:
        test = {subject: test[subject] for subject in non_test}
    if test.keys() <= unseen.keys():
        unseen = {subject: unseen[subject] for subject in test}
    else:
        unseen = _pooled([*map(item_text, reference)])
    if not (non_test or unseen):
        return {}  # with nothing to compare, the model need not run
    sets = {"test": test, "non_test": non_test, "general": _pooled(general), "reference": unseen}
    return {name: subjects for name, subjects in sets.items() if subjects}


def item_text(item: Item) -> str:
    return f"{item.question.strip()}\n{item.answers[0].strip()}"


def _by_subject(items: Sequence[Item]) -> _Subjects:
    """A subject of one item is left out, since nothing shows how its losses vary."""
    subjects: _Subjects = {}
    for item in items:
        if item.answers:
            subjects.setdefault(item.subject, []).append(item_text(item))
    return {subject: texts for subject, texts in subjects.items() if len(texts) > 1}


def _pooled(texts: Sequence[str]) -> _Subjects:
    return {"": [*texts]} if len(texts) > 1 else {}


def _measure(losses: Losses, subjects: _Subjects) -> list[Floats]:
    ends = np.cumsum([*map(len, subjects.values())])
    measured = losses([*chain(*subjects.values())])
    if not np.isfinite(measured).all():
        raise QuartzError("This model's loss is not finite, so its training may have diverged.")
    return np.split(measured, ends[:-1])


def _verdict(deltas: Mapping[str, Difference]) -> tuple[Verdict, str]:
    compared = {what: deltas[name] for name, what in _LIKE_THE_TEST.items() if name in deltas}
    if not compared:
        return "too few items", (
            f"The test needs {FEWEST_ITEMS} test items, and as many in a non-test split of the "
            "same subjects or in a reference set."
        )
    for what, delta in compared.items():
        if delta.high < -MARGIN:
            return "evidence", f"{_FINDING} {-delta.value:.2f} under that of {what}."
    reason = f"{_FINDING} not clearly under that of {' or '.join(compared)}."
    if "delta_split" in deltas and deltas["delta_split"].low > MARGIN:
        reason += " The non-test split's is clearly lower: it may have been trained on."
    unseen = "a few items" if "delta_reference" in deltas else "a few items, or of both splits,"
    return "no evidence", f"{reason} A leak of {unseen} would not show."
