"""Show what a cleaning rule does, for both the report and the explorer.

The evidence is the signal's histogram, the records nearest the threshold, and what another
threshold would change. The audit has every signal, so nothing is cleaned again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.amounts import format_count, format_value, pluralize
from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.recipe.data import DedupConfig
from smokyquartz.data.cleaning.edits import edit_names
from smokyquartz.data.cleaning.patterns import builtin_table
from smokyquartz.lineage.results import PassagePart
from smokyquartz.reporting.charts import bar_chart, canvas
from smokyquartz.reporting.edit_evidence import EditEvidence, edit_totals, recipe_lines
from smokyquartz.reporting.meanings import EARLIER_MEANINGS, SIGNAL_MEANINGS, describe_language
from smokyquartz.reporting.offending_passages import offending_passages, rule_signal
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.source_audit import Mask, SourceAudit, evenly_spaced, has_label
from smokyquartz.reporting.threshold_chart import threshold_chart
from smokyquartz.reporting.thresholds import (
    RULE_MEANINGS,
    YES_OR_NO_RULES,
    Scope,
    describe_condition,
    describe_scopes,
    rule_limits,
)

_MAX_RECORDS = 4_000_000  # of all sources; a signal takes 4 bytes for each
_MIN_SOURCE_RECORDS = 20_000
_CACHED_RULES, _CACHED_EDITS = 8, 64
_MAX_LANGUAGES = 8
NEAR_COPY_RULES = ("near_copy", "earlier_near_copy")
_LOWER, _HIGHER = 0.8, 1.25  # the alternatives to a threshold, as its multiples


class Threshold(NamedTuple):
    """One of a rule's thresholds, which differ by source, kind and language."""

    limit: float
    condition: str  # "below 40"
    scope: str  # "Chinese text of web, news"
    records: int  # that it was applied to
    failing: int  # whether or not an earlier rule was recorded as their reason


class RuleExample(NamedTuple):
    """A record on one side of a threshold."""

    id: str
    label: str  # its signal, and what cleaning did with it
    passage: list[PassagePart]
    kept: bool  # by cleaning


class WhatIf(NamedTuple):
    """What one threshold for all of the sources' records would change, before deduplication."""

    threshold: float | None  # None switches the rule off
    more_records: int  # that cleaning keeps now
    more_characters: int
    fewer_records: int  # that this rule alone removes now
    fewer_characters: int
    recipe: str  # TOML

    @property
    def effect(self) -> str:
        """Say what would change, as the end of a sentence."""
        changes = [
            f"{verb} {pluralize(records, 'more record')} ({format_count(size)} characters)"
            for verb, records, size in [
                ("remove", self.more_records, self.more_characters),
                ("keep", self.fewer_records, self.fewer_characters),
            ]
            if records
        ]
        return " and ".join(changes) or "change nothing"

    def __str__(self) -> str:
        setting = "Off" if self.threshold is None else f"At {format_value(self.threshold)}"
        return f"{setting}, cleaning would {self.effect}."


class RunEvidence:
    """Gives the evidence on a run's rules and edits, and caches it. It is not thread-safe."""

    def __init__(self, outputs: RunOutputs, max_records: int = _MAX_RECORDS) -> None:
        self._outputs = outputs
        self._max_records = max(max_records // len(outputs.clean_sources), _MIN_SOURCE_RECORDS)
        self.audit = lru_cache(None)(self._audit)
        self.rule = lru_cache(_CACHED_RULES)(self._rule)
        self.edit = lru_cache(_CACHED_EDITS)(self._edit)

    def rule_names(self, sources: Sequence[str]) -> list[str]:
        """List the rules that removed most first, then the others in force, then those off."""
        self._outputs.check_sources(*sources)
        removed = Counter[str]()
        for source in sources:
            for loss in self._outputs.accounts[source].losses:
                removed[loss.reason] += loss.records
        in_force = (rule.name for source in sources for rule in self._outputs.rules[source])
        names = [*dict((+removed).most_common()), *in_force, *builtin_table("rules")["rules"]]
        return [*dict.fromkeys(names)]

    def edit_names(self, sources: Sequence[str]) -> list[str]:
        """List the edits that were made in these sources, starting with the one that cut most."""
        self._outputs.check_sources(*sources)
        return [*edit_totals(self._outputs, sources)]

    def _audit(self, source: str) -> SourceAudit:
        self._outputs.check_sources(source)
        shards = range(len(self._outputs.shards["clean"][source]))
        share = self._max_records / max(self._outputs.clean_sources[source]["records"], 1)
        return SourceAudit(
            self._outputs, source, evenly_spaced(shards, math.ceil(share * len(shards)))
        )

    def _rule(self, name: str, sources: tuple[str, ...]) -> "RuleEvidence":
        if name not in (known := [*self.rule_names(sources), *RULE_MEANINGS]):
            raise QuartzError(f"There is no rule '{name}'. {suggestion(name, known)}")
        return RuleEvidence(self._outputs, name, [*map(self.audit, sources)])

    def _edit(self, name: str, sources: tuple[str, ...]) -> EditEvidence:
        if name not in (known := [*self.edit_names(sources), *edit_names()]):
            raise QuartzError(f"There is no edit '{name}'. {suggestion(name, known)}")
        return EditEvidence(self._outputs, name, sources)


class RuleEvidence:
    """The evidence on one rule in some sources, whether or not it is in force there.

    A reason that is no threshold on a signal, such as dedup's or a user's, has only its `meaning`.
    """

    def __init__(self, outputs: RunOutputs, name: str, audits: Sequence[SourceAudit]) -> None:
        self.name, self._outputs, self._audits = name, outputs, audits
        self.sources = [audit.source for audit in audits]
        stored = [r for source in self.sources for r in outputs.rules[source] if r.name == name]
        self.signal = stored[0].signal if stored else rule_signal(name)
        built_in = builtin_table("rules")["rules"].get(name, {})
        self.above = stored[0].above if stored else "above" in built_in
        self._limits = rule_limits(outputs, name, self.sources)
        # The run was cleaned by a release in which this signal meant something else.
        self._is_legacy_signal = self.signal in EARLIER_MEANINGS and any(
            "repeated_spam" in audit.columns for audit in audits
        )

    @property
    def meaning(self) -> str:
        """A sentence that says what the rule removes."""
        if not self.signal or self.name in RULE_MEANINGS:
            return (
                f"Removes {RULE_MEANINGS.get(self.name, 'what a function of the recipe rejects')}."
            )
        meanings = EARLIER_MEANINGS if self._is_legacy_signal else SIGNAL_MEANINGS
        return f"Removes a record by {meanings[self.signal]}."

    @property
    def adjustable(self) -> bool:
        """Whether the audit can predict the effect of another threshold."""
        return (
            self.name not in YES_OR_NO_RULES
            and not self._is_legacy_signal
            and bool(self._measured.any())
        )

    @cached_property
    def thresholds(self) -> list[Threshold]:
        """The thresholds in force that were applied to any record, in ascending order."""
        thresholds = [
            Threshold(
                limit,
                describe_condition(self.above, limit),
                self._describe_scopes(scopes, rows),
                self._count(rows),
                self._count(rows & self._fails),
            )
            for limit, scopes in self._limits.items()
            if (rows := self._record_limits == np.float32(limit)).any()
        ]
        return thresholds if self.name not in YES_OR_NO_RULES else []

    @cached_property
    def notes(self) -> list[str]:
        """What the charts and the counts leave out."""
        return [*self._notes()] if self.signal else []

    def charts(self, proposed: float | None = None, width: int = canvas.WIDTH) -> list[str]:
        """Draw a histogram for each threshold, or one of all records if the rule is off."""
        if self.name == "language":
            return [*self._language_charts(width)]
        if self.name in NEAR_COPY_RULES:
            return [*self._similarity_charts(width)]
        if self.name in YES_OR_NO_RULES or not self._measured.any():
            return []
        if not self.thresholds:
            return [self.chart(None, proposed, width)]
        return [self.chart(threshold, proposed, width) for threshold in self.thresholds]

    def chart(self, threshold: Threshold | None, proposed: float | None, width: int) -> str:
        """Draw the histogram of the records that one threshold applies to."""
        rows, title, marks, limit = self._measured, ", ".join(self.sources), {}, proposed
        if threshold:
            rows, title = self._record_limits == np.float32(threshold.limit), threshold.scope
            limit = threshold.limit
            marks[limit] = f"removes {threshold.condition}"
        if proposed is not None:
            marks.setdefault(self._valid_threshold(proposed), f"proposed: {format_value(proposed)}")
        return threshold_chart(
            self._values[rows],
            None if self._weights is None else self._weights[rows],
            title=title,
            x_label=self.signal or "",
            limit=limit,
            above=self.above,
            marks=marks,
            width=width,
        )

    def nearest(
        self, removed: bool = True, count: int = 4, start: int = 0, proposed: float | None = None
    ) -> list[RuleExample]:
        """Return the records on one side of the threshold, or of `proposed`, nearest first.

        Those that fail no other rule come first.
        """
        limits = (
            self._record_limits if proposed is None else np.float32(self._valid_threshold(proposed))
        )
        fails = self._fails if proposed is None else self._would_fail(proposed)
        distances = np.abs(self._values - limits)
        on_side = (fails == removed) & self._measured & ~np.isnan(distances)
        rows = np.empty(0, np.int64)
        for passes_others in (self._passes_others, ~self._passes_others):
            if (wanted := start + count - len(rows)) > 0:
                candidates = np.flatnonzero(on_side & passes_others)
                rows = np.append(rows, candidates[_smallest(distances[candidates], wanted)])
        return self._examples(rows[start:])

    def what_if(self, threshold: float | None) -> WhatIf:
        """Count what another threshold would change, or with None what switching it off would.

        A recipe gives one number, which then holds for every kind and language of the source.
        """
        if threshold is not None and not self.adjustable:
            raise QuartzError(f"This run cannot tell what another threshold of {self.name} does.")
        fails = self._would_fail(threshold)
        more, fewer = (
            fails & self._passes_others & ~self._fails,
            ~fails & self._passes_others & self._fails,
        )
        value = False if threshold is None else int(threshold) if threshold % 1 == 0 else threshold
        return WhatIf(
            threshold,
            self._count(more),
            self._count(more, self._sizes),
            self._count(fewer),
            self._count(fewer, self._sizes),
            recipe_lines(self.sources, f"rules.{self.name}", value),
        )

    def alternatives(self) -> list[WhatIf]:
        """Try a threshold on each side of the one that most records fail, and then none.

        For a rule that is off, try those that about 1% and 10% of the records would fail.
        """
        if not len(self._values):  # The audit may not be read.
            return []
        limits: list[float] = []
        if self.adjustable and self.thresholds:
            limit = max(self.thresholds, key=lambda threshold: threshold.failing).limit
            limits = [limit * _LOWER, limit * _HIGHER] if limit else [1]
            if (self._values[self._measured] % 1 == 0).all():  # a count
                limits = [math.floor(limits[0]), math.ceil(limits[-1])]
        elif self.adjustable:
            shares = [0.99, 0.9] if self.above else [0.01, 0.1]
            limits = np.quantile(self._values[self._measured], shares).tolist()
        rounded = dict.fromkeys(float(f"{limit:.2g}") for limit in limits)
        valid = [limit for limit in rounded if self.name != "top_share" or 0 < limit <= 1]
        return [self.what_if(limit) for limit in [*valid, *[None] * bool(self._limits)]]

    def _join(self, column: Callable[[SourceAudit], NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([*map(column, self._audits)])

    @cached_property
    def _values(self) -> NDArray[np.float32]:
        return self._join(lambda audit: audit.signal(self.signal or ""))

    @cached_property
    def _sizes(self) -> NDArray[np.float32]:
        return self._join(lambda audit: np.nan_to_num(audit.signal("characters")))

    @cached_property
    def _weights(self) -> NDArray[np.float32] | None:
        if all(audit.weight == 1 for audit in self._audits if len(audit)):
            return None
        return self._join(lambda audit: np.full(len(audit), audit.weight, np.float32))

    @cached_property
    def _measured(self) -> Mask:
        return np.asarray(np.isfinite(self._values) & self._join(lambda audit: audit.judged))

    @cached_property
    def _fails(self) -> Mask:
        return self._join(lambda audit: audit.fails(self.name))

    @cached_property
    def _passes_others(self) -> Mask:
        """Which records fail no other rule."""
        alone = self._fails & self._join(lambda audit: audit.failures == 1)
        return np.asarray(alone | self._join(lambda audit: audit.kept))

    @cached_property
    def _record_limits(self) -> NDArray[np.float32]:
        """Each record's threshold, or NaN where it is exempt."""

        def of_source(audit: SourceAudit) -> NDArray[np.float32]:
            applied = np.full(len(audit), np.nan, np.float32)
            for limit, scopes in self._limits.items():
                for scope in (scope for scope in scopes if scope.source == audit.source):
                    applied[_in_scope(audit, scope)] = limit
            return applied

        return np.where(self._measured, self._join(of_source), np.float32("nan"))

    def _describe_scopes(self, scopes: Sequence[Scope], rows: Mask) -> str:
        """Describe the scopes of those sources that have any of these rows."""
        parts = np.split(rows, np.cumsum([*map(len, self._audits)]))
        present = {source for source, part in zip(self.sources, parts, strict=False) if part.any()}
        return describe_scopes(self._outputs, [s for s in scopes if s.source in present])

    def _count(self, rows: Mask, sizes: NDArray[np.float32] | None = None) -> int:
        """Count these records, or sum their sizes, scaled up to all of the sources' records."""
        factors = [array[rows] for array in (sizes, self._weights) if array is not None]
        return round(np.prod(factors, 0, np.float64).sum()) if factors else int(rows.sum())

    def _valid_threshold(self, threshold: float) -> float:
        if not abs(threshold) < 1e15 or (self.name == "top_share" and not 0 < threshold <= 1):
            wanted = "a share above 0 and up to 1" if self.name == "top_share" else "a usual number"
            raise QuartzError(f"{threshold} is no threshold for {self.name}. Give {wanted}.")
        return threshold

    def _would_fail(self, threshold: float | None) -> Mask:
        limit = math.nan if threshold is None else np.float32(self._valid_threshold(threshold))
        beyond = self._values > limit if self.above else self._values < limit
        return np.asarray(beyond & self._measured)

    def _notes(self) -> Iterator[str]:
        if not len(self._values):
            yield "The signals are in audit/, which only the run's owner can read."
        elif not self._measured.any():
            yield f"{self.signal} was not measured. Set the rule and clean again to see it."
        elif not self._limits:
            yield "The rule is off here."
        elif exempt := self._count(self._join(lambda a: a.judged) & np.isnan(self._record_limits)):
            yield f"Not drawn: {pluralize(exempt, 'record')} that the rule does not apply to."
        if self._weights is not None:
            yield f"Estimated from a sample of {len(self._values):,} records."

    def _language_charts(self, width: int) -> Iterator[str]:
        counts = defaultdict[str, Counter[str]](Counter)
        for audit in self._audits:
            languages = audit.labels("language").filter(audit.fails(self.name))
            for row in pc.value_counts(languages.dictionary_decode()).to_pylist():
                counts[describe_language(row["values"])]["records"] += row["counts"] * audit.weight
        largest = sorted(counts.items(), key=lambda row: -row[1].total())
        if others := largest[_MAX_LANGUAGES:]:
            total = sum((records for _, records in others), Counter[str]())
            largest[_MAX_LANGUAGES:] = [(f"{len(others)} more", total)]
        if largest:
            yield bar_chart(
                dict(largest),
                title="Records by language",
                formatter=format_count,
                colours={"records": canvas.COLOURS[1]},
                width=width,
            )

    def _similarity_charts(self, width: int) -> Iterator[str]:
        """Draw the similarity of the removed copies. Dedup records none for a kept document."""
        copies = pa.concat_tables(audit.dedup_removals for audit in self._audits)
        values = copies["value"].filter(pc.equal(copies["rule"], self.name)).drop_null().to_numpy()
        if len(values):
            limit = self._outputs.recipe.get("dedup", {}).get(
                "similarity", DedupConfig().similarity
            )
            yield threshold_chart(
                values,
                title=f"Copies in {', '.join(self.sources)}",
                x_label="similarity to the kept copy",
                kept=np.zeros(len(values), bool),
                marks={limit: f"removes from {format_value(limit)}"},
                width=width,
            )

    def _examples(self, rows: NDArray[np.int64]) -> list[RuleExample]:
        starts = np.cumsum([0, *map(len, self._audits)])
        owners = np.searchsorted(starts, rows, "right") - 1
        records = [
            self._audits[owner].records([row - starts[owner]])[0]
            for owner, row in zip(owners, rows, strict=True)
        ]
        passages = offending_passages(
            [self.name] * len(records), [r.text for r in records], [r.language for r in records]
        )
        examples = []
        for record, value, passage in zip(records, self._values[rows], passages, strict=True):
            measure = f"{self.signal} {format_value(value)}"
            if self.name == "language":
                measure = describe_language(record.language)
            outcome = f"removed by {record.rule}" if record.rule else "kept by cleaning"
            examples.append(
                RuleExample(record.id, f"{measure}, {outcome}", passage, not record.rule)
            )
        return examples


def _in_scope(audit: SourceAudit, scope: Scope) -> Mask:
    in_script = audit.chinese if scope.chinese else ~audit.chinese
    return has_label(audit.labels("kind"), [scope.kind]) & in_script


def _smallest(values: NDArray[np.float32], count: int) -> NDArray[np.int64]:
    """Return the indices of the smallest values as a stable sort would, without sorting all."""
    bound = np.partition(values, count)[count] if count < len(values) else np.inf
    smaller = np.flatnonzero(values < bound)
    ordered = smaller[np.argsort(values[smaller], kind="stable")]
    return np.append(ordered, np.flatnonzero(values == bound)[: count - len(ordered)])
