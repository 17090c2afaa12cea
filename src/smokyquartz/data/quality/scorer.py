"""Give documents quality scores, from a trained scorer or from a field, and rank those scores.

Also saves and loads a scorer's two files.
"""

import math
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import read_json, write_json
from smokyquartz.core.text.kernel import StringBuffer
from smokyquartz.data.quality.ngram_model import NUM_BUCKETS, Floats, RidgeModel, distinct_ngrams
from smokyquartz.data.readers.fields import get_field, resolve_field

SCORER_FOLDER = "quality"
SCORER_FILES = _FACTS_FILE, _WEIGHTS_FILE = "scorer.json", "weights.npz"

_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[,，]\d{3}")
# As in 1,234.5, 1.234,5, 1 234 and 1.234.567, but not 1.234.
_GROUPED_NUMBER = re.compile(
    r"(?![-+]?\d+\.\d+$)[-+]?[1-9]\d{0,2}(?P<separator>[,.' ])\d{3}((?P=separator)\d{3})*"
    r"((?!(?P=separator))[.,]\d+)?"
)
RANKED_COLUMNS = ["rule", "language", "score"]
_MAX_QUANTILES = 10_000


@dataclass(frozen=True)
class QualityScorer:
    """A trained quality scorer, with one model for each language."""

    models: dict[str, RidgeModel]  # by language
    # A model overfits its training examples. Each example therefore keeps its out-of-fold score,
    # which is looked up by the fingerprint of its raw text. Both arrays are sorted by fingerprint.
    example_fingerprints: NDArray[np.uint64]
    example_scores: Floats
    facts: Json  # the content of scorer.json: each language's AUC, counts and top n-grams

    def score(self, texts: StringBuffer, raw: StringBuffer, languages: np.ndarray) -> Floats:
        """Score texts, whose unedited forms are `raw`. A language with no model gives NaN."""
        scores, ngrams = np.full(len(languages), np.nan), distinct_ngrams(texts)
        for language, model in self.models.items():
            rows = np.flatnonzero(languages == language)
            scores[rows] = model.predict(ngrams, rows)
        fingerprints = text_fingerprints(raw)
        indices = np.searchsorted(self.example_fingerprints, fingerprints) % len(
            self.example_fingerprints
        )
        is_example = (self.example_fingerprints[indices] == fingerprints) & ~np.isnan(scores)
        return np.where(is_example, self.example_scores[indices], scores)


@dataclass(frozen=True)
class ScoreRanking:
    """The distribution of one source's scores, for the rule `top_share`."""

    quantiles: dict[str, list[float]]  # evenly spaced and ascending, by language

    def rank(self, scores: Floats, languages: np.ndarray) -> Floats:
        """Return for each score the share of its language's documents that score higher."""
        ranks = np.full(len(scores), np.nan)
        for language, quantiles in self.quantiles.items():
            rows = (languages == language) & ~np.isnan(scores)
            ranks[rows] = rank_scores(scores[rows], quantiles)
        return ranks


def rank_scores(scores: np.ndarray, quantiles: list[float]) -> Floats:
    """Return for each score the share of the quantiles that are higher.

    Half a document is added, so that a top share rounds to the nearest number of documents.
    """
    rounded = scores.astype(np.float32)  # like the quantiles, so that ties stay ties
    higher = len(quantiles) - np.searchsorted(quantiles, rounded, "right")
    return ((higher + 0.5) / len(quantiles)).clip(max=1)


def save_scorer(scorer: QualityScorer, folder: Path) -> None:
    """Write a scorer's files into a new folder."""
    folder.mkdir(parents=True)
    write_json(folder / _FACTS_FILE, scorer.facts)
    np.savez(
        folder / _WEIGHTS_FILE,
        languages=list(scorer.models),
        weights=[model.weights for model in scorer.models.values()],
        centres=[model.intercept for model in scorer.models.values()],
        examples=scorer.example_fingerprints,
        example_scores=scorer.example_scores,
    )


def find_scorer(path: Path) -> Path:
    """Return the folder of a scorer's files, given either that folder or its run."""
    for folder in (path, path / SCORER_FOLDER):
        if all((folder / name).is_file() for name in SCORER_FILES):
            return folder
    raise MissingInputError(
        f"{path} has no scorer. Give a run that was built with [quality], "
        f"or its {SCORER_FOLDER}/ folder."
    )


def load_scorer(folder: Path) -> QualityScorer:
    """Read a scorer's files, and raise a QuartzError if they are damaged."""
    try:
        with np.load(folder / _WEIGHTS_FILE) as stored:
            weights = stored["weights"]
            if weights.shape[1:] != (NUM_BUCKETS, 2):  # a kernel reads them with no bounds check
                raise ValueError(f"its weights have the shape {weights.shape}")
            models = map(RidgeModel, weights, stored["centres"].tolist())
            return QualityScorer(
                dict(zip(stored["languages"].tolist(), models, strict=True)),
                stored["examples"],
                stored["example_scores"],
                read_json(folder / _FACTS_FILE),
            )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise QuartzError(
            f"The scorer in {folder} is damaged ({error}). Build its run again."
        ) from error


def field_scores(meta: pa.Array, field: str, good: Sequence[object] = ()) -> Floats:
    """Read scores or labels from a field of each record's `meta`, with NaN where there is none.

    With `good`, the listed values give 1 and any other value gives 0.
    """
    values = [_field_value(orjson.loads(text or "{}"), field) for text in meta.to_pylist()]
    if good:
        good_labels = set(map(_normalize_label, good))
        values = [
            None if value in (None, "") else _normalize_label(value) in good_labels
            for value in values
        ]
    for value in values:
        if isinstance(value, str) and _AMBIGUOUS_NUMBER.fullmatch(text := value.strip()):
            raise QuartzError(
                f"The field '{field}' has the value '{text}', which may mean "
                f"{text.replace(',', '')} or {text.replace(',', '.')}. Write its numbers with a "
                "decimal point and no separator of thousands."
            )
    return np.array([*map(_parse_number, values)], float)


def build_ranking(audits: Iterable[pa.Table]) -> ScoreRanking:
    """Build the ranking of the kept and scored documents, from `RANKED_COLUMNS` of the audit."""
    scores: dict[str, list[np.ndarray]] = {}
    for audit in audits:
        kept = audit.filter(pc.and_(audit["rule"].is_null(), audit["score"].is_valid()))
        for language in kept["language"].unique().to_pylist():
            values = kept["score"].filter(pc.equal(kept["language"], language))
            scores.setdefault(language, []).append(values.to_numpy())
    return ScoreRanking(
        {language: score_quantiles(np.concatenate(values)) for language, values in scores.items()}
    )


def text_fingerprints(texts: StringBuffer) -> NDArray[np.uint64]:
    """Fingerprint each text by its length and its CRC-32."""
    data = texts.data.data
    fingerprints = [
        (end - start) << 32 | zlib.crc32(data[start:end])
        for start, end in pairwise(texts.offsets.tolist())
    ]
    return np.array(fingerprints, np.uint64)


def _field_value(record: dict[str, object], field: str) -> object:
    path = resolve_field(field, tuple(record))
    return path and get_field(record, path)


def _parse_number(value: object) -> float:
    """Parse a number or a boolean, or return NaN.

    CSV has only strings, and a spreadsheet may write a decimal comma or separate thousands. A
    string such as "1,234" could be either, so it gives NaN.
    """
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        return math.nan
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        text = text.replace(grouped["separator"], "")
    text = text.replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(number := float({"true": "1", "false": "0"}.get(text, text))):
            return number
    return math.nan


def _normalize_label(value: object) -> float | str:
    """Return a form in which labels compare equal whatever their case or number format."""
    number = _parse_number(value)
    return str(value).strip().casefold() if math.isnan(number) else number


def score_quantiles(scores: np.ndarray) -> list[float]:
    """Return evenly spaced quantiles of the scores, in ascending order."""
    count = min(len(scores), _MAX_QUANTILES)
    middles = (2 * np.arange(count) + 1) * len(scores) // (2 * count)
    quantiles: list[float] = np.sort(scores)[middles].tolist()
    return quantiles
