"""Where a score stands among those of its source and language."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.quality.ridge import Values

RANKED_COLUMNS = ["rule", "language", "score"]
_MOST_MARKS = 10_000


@dataclass(frozen=True)
class Ranking:
    marks: dict[str, list[float]]  # by language: rising scores, evenly spread over its documents

    def rank(self, scores: Values, languages: np.ndarray) -> Values:
        """The share that score higher, and half a document, so that a top share is rounded."""
        ranks = np.full(len(scores), np.nan)
        for language, marks in self.marks.items():
            rows = (languages == language) & ~np.isnan(scores)
            stored = scores[rows].astype(np.float32)  # as the marks were, so that ties stay ties
            higher = len(marks) - np.searchsorted(marks, stored, "right")
            ranks[rows] = ((higher + 0.5) / len(marks)).clip(max=1)
        return ranks


def ranking_of(audits: Iterable[pa.Table]) -> Ranking:
    """Of the documents that were kept and scored, from `RANKED_COLUMNS` of their audit."""
    scores: dict[str, list[np.ndarray]] = {}
    for audit in audits:
        kept = audit.filter(pc.and_(audit["rule"].is_null(), audit["score"].is_valid()))
        for language in kept["language"].unique().to_pylist():
            own = kept["score"].filter(pc.equal(kept["language"], language))
            scores.setdefault(language, []).append(own.to_numpy())
    return Ranking({language: _marks(np.concatenate(own)) for language, own in scores.items()})


def _marks(scores: np.ndarray) -> list[float]:
    count = min(len(scores), _MOST_MARKS)
    middles = (2 * np.arange(count) + 1) * len(scores) // (2 * count)
    marks: list[float] = np.sort(scores)[middles].tolist()
    return marks
