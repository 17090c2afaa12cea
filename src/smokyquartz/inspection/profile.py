"""The figures and examples that describe one source."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.cleaning.judge import Cleaner
from smokyquartz.cleaning.scoring import refuse_unscored
from smokyquartz.inspection.excerpts import Example, opening
from smokyquartz.inspection.problems import Problem, find_problems
from smokyquartz.inspection.scores import Scores, describe_scores
from smokyquartz.quality.ranks import ranking_of
from smokyquartz.quality.scorer import Scorer
from smokyquartz.recipe import Recipe, Source
from smokyquartz.sources.sample import sample_source
from smokyquartz.store.files import Json

SAMPLE = 2000  # documents
LENGTH_EDGES = [100, 300, 1000, 3000, 10_000, 30_000, 100_000]  # characters
_PERCENTILES = (10, 50, 90, 99)
_BYTES_PER_DOCUMENT = 16_000  # on average, at most: a sample of books has fewer documents
_EXAMPLES = 3


@dataclass(frozen=True)
class Removal:
    """The shares of documents and of text that fail a rule, whatever else they fail."""

    documents: float
    text: float
    example: Example


@dataclass(frozen=True)
class Profile:
    """Shares are of the sample's documents, from 0 to 1, unless they say `text`."""

    files: int
    stored_bytes: int
    records: int
    text_bytes: int
    exact: bool  # whether `records` and `text_bytes` were counted, or only estimated
    sampled: int
    reading: Json  # the layouts that were found, and the files that were skipped
    kinds: dict[str, float]
    languages: dict[str, float]
    length_percentiles: dict[str, int]  # in characters
    length_shares: list[float]  # below, between and above `LENGTH_EDGES`
    problems: dict[str, Problem]
    rules: dict[str, Removal]
    scores: Scores | None
    kept_documents: float  # before deduplication
    kept_text: float
    kept_text_by_language: dict[str, float]
    examples: list[Example]


def profile_sources(
    recipe: Recipe, documents: int, scorer: Scorer | None = None
) -> dict[str, Profile]:
    return {
        name: _profile(name, source, recipe.folder, documents, scorer)
        for name, source in recipe.sources.items()
    }


def _profile(
    name: str, source: Source, folder: Path, documents: int, scorer: Scorer | None
) -> Profile:
    cleaner = Cleaner(name, source, folder)
    cleaner.prepare()
    cleaner.scorer = scorer
    sample = sample_source(name, source, folder, documents, documents * _BYTES_PER_DOCUMENT)
    (records,) = sample.records.combine_chunks().to_batches()
    kept, _, audit = cleaner.clean(records)
    if len(kept) and audit["score"].null_count == len(audit):
        refuse_unscored(name, source)
    if source.uses("top_share"):
        cleaner.ranking = ranking_of([audit])
        kept, _, audit = cleaner.clean(records)
    readable = records["fault"].is_null()
    lengths = pc.utf8_length(records["text"].filter(readable)).to_numpy()
    lengths = lengths if len(lengths) else np.zeros(1)
    sizes, kept_sizes = (pc.binary_length(batch["text"]).to_numpy() for batch in (records, kept))
    shown = np.random.default_rng(0).permutation(np.flatnonzero(sizes))[:_EXAMPLES]
    bins = np.bincount(np.digitize(lengths, LENGTH_EDGES), minlength=len(LENGTH_EDGES) + 1)
    return Profile(
        files=sample.files,
        stored_bytes=sample.stored_bytes,
        records=sample.total_records,
        text_bytes=sample.total_bytes,
        exact=sample.exact,
        sampled=len(records),
        reading=sample.reading,
        kinds=_shares(records["kind"]),
        languages=_shares(audit["language"].filter(readable)),
        length_percentiles={str(p): int(np.percentile(lengths, p)) for p in _PERCENTILES},
        length_shares=(bins / len(lengths)).tolist(),
        problems=find_problems(records),
        rules=_removals(records, audit, sizes),
        scores=describe_scores(records, audit),
        kept_documents=len(kept) / len(records),
        kept_text=float(kept_sizes.sum() / max(sizes.sum(), 1)),
        kept_text_by_language=_shares(kept["language"], kept_sizes.tolist()),
        examples=[opening(records, row) for row in sorted(shown)],
    )


def _shares(names: pa.Array, weights: list[int] | None = None) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for name, weight in zip(names.to_pylist(), weights or [1] * len(names), strict=True):
        totals[name] += weight
    return {name: count / max(totals.total(), 1) for name, count in totals.most_common()}


def _removals(
    records: pa.RecordBatch, audit: pa.RecordBatch, sizes: NDArray[np.int32]
) -> dict[str, Removal]:
    failing: dict[str, list[int]] = {}
    verdicts = zip(audit["rule"].to_pylist(), audit["failed"].to_pylist(), strict=True)
    for row, (reason, failed) in enumerate(verdicts):
        # A reader's fault and a user's own rule show only as the reason.
        for rule in dict.fromkeys([reason, *failed] if reason else []):
            failing.setdefault(rule, []).append(row)
    return {
        rule: Removal(
            len(rows) / len(records),
            float(sizes[rows].sum() / max(sizes.sum(), 1)),
            opening(records, rows[len(rows) // 2]),
        )
        for rule, rows in sorted(failing.items(), key=lambda item: -len(item[1]))
    }
