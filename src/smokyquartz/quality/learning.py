"""Learn a scorer from examples, and measure it on each of them while that one is held out."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.errors import QuartzError
from smokyquartz.quality.grams import distinct_grams
from smokyquartz.quality.ridge import Linear, Values, fit, squared_idf
from smokyquartz.quality.scorer import Scorer, fingerprints
from smokyquartz.quality.telling import telling_grams
from smokyquartz.shuffle import shuffled
from smokyquartz.store.files import Json
from smokyquartz.text.kernel import Offsets, view_texts

# `raw` is the text before its edits, and `target` is the score to learn.
EXAMPLES = pa.schema(
    {"raw": pa.string(), "text": pa.string(), "language": pa.string(), "target": pa.float64()}
)
FEWEST = 10  # documents on each side, for a language to be learnt
_FOLDS = 5
_PASSAGE_CHARACTERS = 4000


class _Learnt(NamedTuple):
    model: Linear
    held_out_scores: Values
    facts: Json


def learn_scorer(examples: pa.RecordBatch, target: str) -> Scorer:
    """`target` says in words what the examples' targets are."""
    prints, targets = fingerprints(view_texts(examples["raw"])), examples["target"].to_numpy()
    # Of a text that is both good and among the raw text, the good one counts.
    by_target = np.argsort(-targets, kind="stable")
    prints, firsts = np.unique(prints[by_target], return_index=True)
    examples, targets = examples.take(by_target[firsts]), targets[by_target[firsts]]

    languages, scores = examples["language"].to_numpy(False), np.full(len(examples), np.nan)
    models, facts, too_few = {}, {}, {}
    for language in sorted(set(languages)):
        rows = np.flatnonzero(languages == language)
        good = targets[rows] > targets[rows].mean() if np.ptp(targets[rows]) else targets[rows] > 0
        counts = {"good": int(good.sum()), "other": int((~good).sum())}
        if min(counts.values()) < FEWEST:
            too_few[language] = counts
            continue
        learnt = _learn(examples["text"].take(rows).to_pylist(), targets[rows], good)
        models[language], scores[rows] = learnt.model, learnt.held_out_scores
        facts[language] = counts | learnt.facts
    if not models:
        found = [f"{name} has {n['good']} and {n['other']}" for name, n in too_few.items()]
        raise QuartzError(
            f"quality: a scorer needs {FEWEST} good and {FEWEST} other documents in one language, "
            f"and {', '.join(found) or 'there are none'}. Give more examples."
        )
    scored = ~np.isnan(scores)
    return Scorer(models, prints[scored], scores[scored], {"target": target, "languages": facts})


def _learn(texts: list[str], targets: Values, good: NDArray[np.bool_]) -> _Learnt:
    passages, owners = _passages(texts)
    grams = distinct_grams(view_texts(passages))
    idf, importance = squared_idf(grams), np.ones(len(owners))
    if set(targets) == {0, 1}:  # both sides count alike, so that 0.5 lies between them
        sides = good[owners].astype(int)
        importance = len(sides) / 2 / np.bincount(sides)[sides]

    # Folds are dealt out to one side and then the other, so that each has its share of both.
    folds, order = np.empty(len(texts), int), shuffled(len(texts), "folds")
    folds[order[np.argsort(good[order], kind="stable")]] = np.arange(len(texts)) % _FOLDS
    predicted = np.empty(len(owners))
    for fold in range(_FOLDS):
        held = folds[owners] == fold
        model = fit(grams, idf, targets[owners], importance, np.flatnonzero(~held))
        predicted[held] = model.predict(grams, np.flatnonzero(held))
    scores = np.bincount(owners, predicted) / np.bincount(owners)

    model = fit(grams, idf, targets[owners], importance, np.arange(len(owners)))
    facts = {"auc": area_under_curve(scores, good)} | telling_grams(model, grams, passages)
    return _Learnt(model, scores, facts)


def _passages(texts: list[str]) -> tuple[pa.Array, Offsets]:
    """Long texts in equal parts, so that a book is many examples; and the text of each part."""
    counts = [max(len(text) // _PASSAGE_CHARACTERS, 1) for text in texts]
    parts = [
        text[len(text) * number // count : len(text) * (number + 1) // count]
        for text, count in zip(texts, counts, strict=True)
        for number in range(count)
    ]
    return pa.array(parts, pa.string()), np.repeat(np.arange(len(texts)), counts)


def area_under_curve(scores: Values, good: NDArray[np.bool_]) -> float:
    """The chance that a good text scores above another, with a tie as half."""
    others = np.sort(scores[~good])
    below = np.searchsorted(others, scores[good]) + np.searchsorted(others, scores[good], "right")
    return float(below.mean() / 2 / len(others))
