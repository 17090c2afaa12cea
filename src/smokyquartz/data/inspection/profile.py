"""Profile a source from a sample: sizes, languages, common problems and what cleaning would do.

Excerpts have their personal data masked, because a page that shows them may be shared.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.recipe import Recipe, Source
from smokyquartz.core.store.facts import Json
from smokyquartz.core.text.kernel import view_strings
from smokyquartz.data.cleaning.cleaner import Cleaner
from smokyquartz.data.cleaning.edit_buffer import EditBuffer
from smokyquartz.data.cleaning.edits import apply_edits
from smokyquartz.data.cleaning.pii import mask_text
from smokyquartz.data.cleaning.policy import resolve_policy
from smokyquartz.data.cleaning.redaction import private_rows, private_texts, repeats_private_text
from smokyquartz.data.cleaning.scoring import refuse_unscored
from smokyquartz.data.cleaning.signals import compute_signals
from smokyquartz.data.quality.scorer import QualityScorer, build_ranking
from smokyquartz.data.readers.kinds import sample_with_kinds

# Each problem's signal, and the value above which a reader would notice the problem.
PROBLEMS = {
    "boilerplate": ("trimmed", 0.1),
    "markup and code": ("markup", 0.01),
    "garbled text": ("garbled", 0.002),
    "lists and tables": ("list_characters", 0.5),
    "repetition": ("repeated_10gram", 0.2),
}

_DEFAULT_SOURCE = Source(path=".")  # problems are measured alike, so that sources can be compared
_UNWRAPPING_EDITS = ("line_ends", "wrapped_lines")
_EXCERPT_CHARACTERS = 240
_LINE_BREAKS = re.compile(r"[\r\n][\s\u200b\ufeff]*[\r\n]|\r")  # with the blank lines between them

SCORE_PERCENTILES = {"10": "10th percentile", "50": "median", "90": "90th percentile"}
_NGRAMS_SHOWN = 10

DEFAULT_SAMPLE_SIZE = 2000  # documents
LENGTH_EDGES = [100, 300, 1000, 3000, 10_000, 30_000, 100_000]  # characters
_LENGTH_PERCENTILES = (10, 50, 90, 99)
_BYTES_PER_DOCUMENT = 16_000  # the sample's size limit per document, so books give fewer documents
_RANDOM_EXAMPLES = 3


@dataclass(frozen=True)
class DocumentExcerpt:
    """A short, masked piece of one document."""

    id: str
    text: str


@dataclass(frozen=True)
class ScoreSummary:
    """The distribution of a sample's quality scores."""

    scored: float  # the share of documents that have one
    percentiles: dict[str, float]
    low: DocumentExcerpt  # the documents at the 10th and the 90th percentile
    high: DocumentExcerpt


@dataclass(frozen=True)
class ProblemStats:
    """How common one of `PROBLEMS` is in a sample, with a typical case."""

    documents: float  # the share that has it
    example: DocumentExcerpt | None


@dataclass(frozen=True)
class RuleImpact:
    """The shares of documents and of text that fail a rule, whatever other rules they fail."""

    documents: float
    text: float
    example: DocumentExcerpt


@dataclass(frozen=True)
class SourceProfile:
    """The statistics and examples that describe one source.

    Shares run from 0 to 1. They are of the sample's documents, unless their name says `text`.
    """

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
    problems: dict[str, ProblemStats]
    rules: dict[str, RuleImpact]
    scores: ScoreSummary | None
    kept_documents: float  # before deduplication
    kept_text: float  # of all that was given, skipped files and unreadable records included
    unread_bytes: int  # of those files and records
    kept_text_by_language: dict[str, float]
    examples: list[DocumentExcerpt]


# From a rule, a text that fails it and the text's language, to the passage that shows why.
PassageFinder = Callable[[str, str, str | None], str]
_WithExample = TypeVar("_WithExample", ProblemStats, RuleImpact)


def profile_sources(
    recipe: Recipe, documents: int, find_passage: PassageFinder, scorer: QualityScorer | None = None
) -> dict[str, SourceProfile]:
    """Sample up to `documents` records of each source, clean them in memory, and profile them."""
    return {
        name: _profile_source(name, source, recipe.folder, documents, find_passage, scorer)
        for name, source in recipe.sources.items()
    }


def document_excerpt(records: pa.RecordBatch, row: int) -> DocumentExcerpt:
    """Return the masked start of one record's text."""
    return _make_excerpt(records, row, records["text"][row].as_py())


def describe_scorer(facts: Json | None) -> Iterator[str]:
    """Yield lines that give a scorer's AUC and top n-grams for each language."""
    for language, stats in facts["languages"].items() if facts else ():
        yield (
            f"The scorer for {language} has a held-out AUC of {stats['auc']:.3f}, "
            f"on {stats['good']:,} good and {stats['other']:,} other documents."
        )
        for side in ("for", "against"):
            yield f"  {side}: {' | '.join(stats[side][:_NGRAMS_SHOWN])}"


def _profile_source(
    name: str,
    source: Source,
    folder: Path,
    documents: int,
    find_passage: PassageFinder,
    scorer: QualityScorer | None,
) -> SourceProfile:
    cleaner = Cleaner(name, source, folder)
    cleaner.prepare()
    cleaner.scorer = scorer
    sample = sample_with_kinds(name, source, folder, documents, documents * _BYTES_PER_DOCUMENT)
    (records,) = sample.records.combine_chunks().to_batches()
    kept, _, audit = cleaner.clean(records)
    if len(kept) and audit["score"].null_count == len(audit):
        refuse_unscored(name, source)
    if source.sets_rule("top_share"):
        cleaner.ranking = build_ranking([audit])
        kept, _, audit = cleaner.clean(records)
    private = private_rows(records["text"], audit, source.functions)
    records = records.append_column("private", pa.array(private))  # these are never quoted
    unquotable = private_texts(audit, source.functions)
    default_audit = audit if _has_default_edits(source, records) else None
    readable = records["fault"].is_null()
    lengths = pc.utf8_length(records["text"].filter(readable)).to_numpy()
    lengths = lengths if len(lengths) else np.zeros(1)
    sizes, kept_sizes = (pc.binary_length(batch["text"]).to_numpy() for batch in (records, kept))
    quotable = np.flatnonzero((sizes > 0) & ~private)
    example_rows = np.random.default_rng(0).permutation(quotable)[:_RANDOM_EXAMPLES]
    bins = np.bincount(np.digitize(lengths, LENGTH_EDGES), minlength=len(LENGTH_EDGES) + 1)
    unread = sum(sample.lost_bytes.values())
    read_share = sample.total_bytes / max(sample.total_bytes + unread, 1)
    return SourceProfile(
        files=sample.files,
        stored_bytes=sample.stored_bytes,
        records=sample.total_records,
        text_bytes=sample.total_bytes,
        exact=sample.exact,
        sampled=len(records),
        reading=sample.reading,
        kinds=_shares(records["kind"]),
        languages=_shares(audit["language"].filter(readable)),
        length_percentiles={str(p): int(np.percentile(lengths, p)) for p in _LENGTH_PERCENTILES},
        length_shares=(bins / len(lengths)).tolist(),
        problems=_without_repeats(_find_problems(records, default_audit), unquotable),
        rules=_without_repeats(_rule_impacts(records, audit, sizes, find_passage), unquotable),
        scores=_summarize_scores(records, audit),
        kept_documents=len(kept) / len(records),
        kept_text=float(kept_sizes.sum() / max(sizes.sum(), 1)) * read_share,
        unread_bytes=unread,
        kept_text_by_language=_shares(kept["language"], kept_sizes.tolist()),
        examples=[document_excerpt(records, row) for row in sorted(example_rows)],
    )


def _make_excerpt(records: pa.RecordBatch, row: int, text: str) -> DocumentExcerpt:
    if "private" in records.schema.names and records["private"][row].as_py():
        text = ""
    text = _LINE_BREAKS.sub("\n", f"\n{text[: 20 * _EXCERPT_CHARACTERS]}").strip()
    # Masked before it is cut, since half a number would not be recognised.
    text = mask_text(text)
    cut = text[:_EXCERPT_CHARACTERS] + ("…" if text[_EXCERPT_CHARACTERS:] else "")
    return DocumentExcerpt(records["id"][row].as_py(), cut)


def _without_repeats(stats: dict[str, _WithExample], private: pa.Array) -> dict[str, _WithExample]:
    """Blank the examples that repeat private text. `private_rows` sees only a record's prefix."""
    texts = [item.example.text if item.example else "" for item in stats.values()]
    return {
        name: replace(item, example=replace(item.example, text=""))
        if repeats and item.example
        else item
        for (name, item), repeats in zip(
            stats.items(), repeats_private_text(texts, [private]), strict=True
        )
    }


def _summarize_scores(records: pa.RecordBatch, audit: pa.RecordBatch) -> ScoreSummary | None:
    scores = audit["score"].to_numpy(False)
    if not (count := len(scores) - audit["score"].null_count):
        return None
    order = np.argsort(scores, kind="stable")  # with the missing ones last
    rows = {key: int(order[count * int(key) // 100]) for key in SCORE_PERCENTILES}
    percentiles = {key: float(scores[row]) for key, row in rows.items()}
    low, high = document_excerpt(records, rows["10"]), document_excerpt(records, rows["90"])
    return ScoreSummary(count / len(scores), percentiles, low, high)


def _has_default_edits(source: Source, records: pa.RecordBatch) -> bool:
    return not source.functions and all(
        kind != "verbatim"
        and resolve_policy(source, kind).edits == resolve_policy(_DEFAULT_SOURCE, kind).edits
        for kind in records["kind"].unique().to_pylist()
    )


def _find_problems(
    records: pa.RecordBatch, audit: pa.RecordBatch | None
) -> dict[str, ProblemStats]:
    """Measure `PROBLEMS` with the default edits, whose `audit` is given if it has been made.

    Code is exempt, since braces, lists and repeated lines are normal in it.
    """
    # Boilerplate is what the default edits cut. Verbatim text gets none, so treat it as web text.
    kinds = pc.replace_substring(records["kind"], "verbatim", "web")
    if audit is None:
        relabelled = records.set_column(records.schema.get_field_index("kind"), "kind", kinds)
        audit = Cleaner("", _DEFAULT_SOURCE, Path()).clean(relabelled).audit
    signals = compute_signals(view_strings(records["text"]))
    # Hard-wrapped prose has short lines that end no sentence, as a list does.
    unwrapped = EditBuffer(records["text"], _UNWRAPPING_EDITS)
    apply_edits(_UNWRAPPING_EDITS, unwrapped, records)
    signals["list_characters"] = compute_signals(unwrapped.texts)["list_characters"]
    signals["trimmed"] = audit["trimmed"].to_numpy(False)
    is_prose = pc.not_equal(kinds, "code").to_numpy(False)
    problems = {}
    for name, (signal, threshold) in PROBLEMS.items():
        rows = np.flatnonzero((signals[signal] > threshold) & is_prose)
        example = None
        if len(rows):
            row = int(rows[np.argsort(signals[signal][rows])[len(rows) // 2]])  # a typical case
            if signal == "trimmed":
                text = _cut_lines(records["text"][row].as_py(), audit["edits"][row].as_py())
            else:
                texts = unwrapped.strings if signal == "list_characters" else records["text"]
                text = _worst_passage(texts[row].as_py(), signal)
            example = _make_excerpt(records, row, text)
        problems[name] = ProblemStats(len(rows) / len(records), example)
    return problems


def _cut_lines(raw: str, edits: list[Json]) -> str:
    """Join the first lines that edits cut from a text, but for those with personal data.

    That is looked for in the whole text, since a number or a password is known by its context.
    """
    masked = mask_text(raw)
    cuts = (edit["old"] for edit in edits if not edit["name"].startswith("mask_"))
    lines = filter(None, (line.strip() for cut in cuts for line in cut.splitlines()))
    return "\n".join(line for line in islice(lines, _EXCERPT_CHARACTERS) if line in masked)


def _worst_passage(text: str, signal: str) -> str:
    """Return the excerpt-sized window of a text in which the signal is highest."""
    text = mask_text(text)
    starts = range(0, max(len(text) - _EXCERPT_CHARACTERS // 2, 1), _EXCERPT_CHARACTERS // 2)
    passages = [text[start : start + _EXCERPT_CHARACTERS] for start in starts]
    values = compute_signals(view_strings(pa.array(passages, pa.string())))[signal]
    return passages[int(np.argmax(values))]


def _shares(names: pa.Array, weights: list[int] | None = None) -> dict[str, float]:
    """Return each name's weighted share, largest first."""
    totals: Counter[str] = Counter()
    for name, weight in zip(names.to_pylist(), weights or [1] * len(names), strict=True):
        totals[name] += weight
    return {name: count / max(totals.total(), 1) for name, count in totals.most_common()}


def _rule_impacts(
    records: pa.RecordBatch,
    audit: pa.RecordBatch,
    sizes: NDArray[np.int32],
    find_passage: PassageFinder,
) -> dict[str, RuleImpact]:
    """Return the impact of each rule that any document fails, most frequent first."""
    failing: dict[str, list[int]] = {}
    verdicts = zip(audit["rule"].to_pylist(), audit["failed"].to_pylist(), strict=True)
    for row, (reason, failed) in enumerate(verdicts):
        # A read error and a user's rule appear only in `rule`, and not in `failed`.
        for rule in dict.fromkeys([reason, *failed] if reason else []):
            failing.setdefault(rule, []).append(row)

    def example(rule: str, row: int) -> DocumentExcerpt:
        text = audit["text"][row].as_py() or records["text"][row].as_py()
        return _make_excerpt(records, row, find_passage(rule, text, audit["language"][row].as_py()))

    return {
        rule: RuleImpact(
            len(rows) / len(records),
            float(sizes[rows].sum() / max(sizes.sum(), 1)),
            example(rule, rows[len(rows) // 2]),
        )
        for rule, rows in sorted(failing.items(), key=lambda item: -len(item[1]))
    }
