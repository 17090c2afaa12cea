"""The quality scores of a sample, and a scorer in words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from smokyquartz.inspection.excerpts import Example, opening
from smokyquartz.store.files import Json

PERCENTILES = {"10": "lowest tenth", "50": "median", "90": "highest tenth"}
_GRAMS_SHOWN = 10


@dataclass(frozen=True)
class Scores:
    scored: float  # the share of documents that have one
    percentiles: dict[str, float]
    low: Example  # the documents at the first and the last of those
    high: Example


def describe_scores(records: pa.RecordBatch, audit: pa.RecordBatch) -> Scores | None:
    scores = audit["score"].to_numpy(False)
    if not (count := len(scores) - audit["score"].null_count):
        return None
    rising = np.argsort(scores, kind="stable")  # with the missing ones last
    rows = {key: int(rising[count * int(key) // 100]) for key in PERCENTILES}
    percentiles = {key: float(scores[row]) for key, row in rows.items()}
    low, high = opening(records, rows["10"]), opening(records, rows["90"])
    return Scores(count / len(scores), percentiles, low, high)


def scorer_lines(facts: Json | None) -> Iterator[str]:
    for language, learnt in facts["languages"].items() if facts else ():
        yield (
            f"The scorer for {language} has a held-out AUC of {learnt['auc']:.3f}, "
            f"on {learnt['good']:,} good and {learnt['other']:,} other documents."
        )
        for side in ("for", "against"):
            yield f"  {side}: {' | '.join(learnt[side][:_GRAMS_SHOWN])}"
