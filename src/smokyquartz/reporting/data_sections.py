"""The report's sections on the data: Corpus, Cleaning and Quality.

Corpus is the paper's Figure 1, and Cleaning its Figure 2. The data card reuses the tables.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

from rich.filesize import decimal

from smokyquartz.core.amounts import format_count, format_percent
from smokyquartz.data.cleaning.pii import mask_text
from smokyquartz.reporting.account import account_table, kept_share
from smokyquartz.reporting.blocks import Block, Figure, Notes
from smokyquartz.reporting.charts import bar_chart, largest_colours
from smokyquartz.reporting.edit_evidence import edit_totals
from smokyquartz.reporting.examples import has_private_text
from smokyquartz.reporting.meanings import LANGUAGE_NAMES
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.removals import MAX_RULES, RuleRemovals, removed_by_rule
from smokyquartz.reporting.tables import Table
from smokyquartz.reporting.thresholds import describe_rule

_MAX_LANGUAGES = 6

_MAX_RULE_BARS = 6
_CLEANING_STEPS = {"skipped": "Reading", "unread": "Reading", "removed": "Rules", "edited": "Edits"}
_DEDUP_STEPS = {
    "same_url": "Same URLs",
    "exact_copy": "Exact copies",
    "near_copy": "Near copies",
    "earlier_same_url": "Earlier runs' URLs",
    "earlier_exact_copy": "Earlier runs' copies",
    "earlier_near_copy": "Earlier runs' near copies",
    "benchmark_item": "Benchmarks",
}

_TOP_NGRAMS = 12


def format_bytes(amount: float) -> str:
    return decimal(round(amount))


def raw_sizes(outputs: RunOutputs) -> dict[str, int]:
    """Return each source's raw bytes. Colours are assigned by these, to match across figures."""
    return {name: account.raw_bytes for name, account in outputs.accounts.items()}


def corpus_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Chart the corpus by source, kind and language, and tabulate its sources."""
    colours = largest_colours(_total_bytes_by_language(outputs), _MAX_LANGUAGES)

    def chart(title: str, row_label: Callable[[str], str]) -> str:
        rows = defaultdict[str, Counter[str]](Counter)
        for name in outputs.kept:
            rows[row_label(name)].update(_bytes_by_language(outputs, name))
        largest_first = dict(sorted(rows.items(), key=lambda row: -row[1].total()))
        return bar_chart(largest_first, title=title, formatter=format_bytes, colours=colours)

    by_source = chart("Text by source", str)
    if "dedup" in outputs.stages:
        yield Figure(
            f"The corpus by source and language: {language_shares(outputs)}.",
            [by_source, chart("Text by kind", lambda name: outputs.dedup_sources[name]["kind"])],
        )
    else:
        yield Figure("The text of each source after cleaning, before deduplication.", [by_source])
    yield source_table(outputs)


def language_shares(outputs: RunOutputs) -> str:
    """Describe the shares of the four largest languages, as part of a sentence."""
    sizes = _total_bytes_by_language(outputs)
    shares = (
        f"{format_percent(part / sizes.total())} {name}" for name, part in sizes.most_common(4)
    )
    return f"{', '.join(shares)}, by bytes" if sizes else "it is empty"


def source_table(outputs: RunOutputs) -> Table:
    """Tabulate each source's kind, licence, records, text and tokens."""
    cleaned, encoded = outputs.clean_sources, outputs.encoded_sources
    corpus_bytes = sum(source["bytes"] for source in outputs.kept.values())
    licences = {
        name: source.get("license", "not stated")
        for name, source in outputs.recipe["sources"].items()
    }

    def number_cells(names: list[str]) -> list[str]:
        def total(sources: Mapping[str, Mapping[str, Any]], key: str) -> int:
            return sum(sources[name][key] for name in names)

        text_bytes = total(outputs.kept, "bytes")
        counts = total(cleaned, "records"), total(outputs.kept, "documents")
        tokens = [format_count(total(encoded, "tokens"))] if encoded else []
        return [
            *map("{:,}".format, counts),
            format_bytes(text_bytes),
            format_percent(text_bytes / max(corpus_bytes, 1)),
            *tokens,
        ]

    return Table(
        ["Source", "Kind", "Licence"],
        ["Records", "Kept", "Text", "Share", *(["Tokens"] if encoded else [])],
        [
            [name, source["kind"], licences[name], *number_cells([name])]
            for name, source in cleaned.items()
        ],
        total=["All", "", "", *number_cells([*cleaned])],
        caption="The sources."
        + (" Tokens are those that training may draw on." if encoded else ""),
    )


def cleaning_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Show the text left after each step of cleaning, and what each rule and edit removed."""
    steps, removed = _sizes_by_step(outputs), removed_by_rule(outputs)
    remaining = {step: outputs.by_group(sizes) for step, sizes in steps.items()}
    colours = largest_colours(remaining["Raw"])
    charts = [
        bar_chart(
            remaining, title="Text left after each step", formatter=format_bytes, colours=colours
        )
    ]
    if top_rules := {
        rule: outputs.by_group(removals.by_source)
        for rule, removals in islice(removed.items(), _MAX_RULE_BARS)
    }:
        charts.append(
            bar_chart(top_rules, title="Records removed", formatter=format_count, colours=colours)
        )
    yield Figure(
        "The corpus after each step of cleaning, and the rules that removed most. In the end "
        f"{kept_share(outputs.accounts.values())} of the raw text is left.",
        charts,
    )
    yield from account_blocks(outputs)
    yield _step_table(steps)
    if removed:
        yield rule_table(outputs, removed)
    if (edits := edit_table(outputs)).rows:
        yield edits


def account_blocks(outputs: RunOutputs) -> Iterator[Table | Notes]:
    """Tabulate what became of the raw text, and call out what was not read or was inferred."""
    yield account_table([*outputs.accounts.values()])
    if notes := outputs.notes:
        yield Notes([note.for_sharing() for note in notes])


def rule_table(outputs: RunOutputs, removed: Mapping[str, RuleRemovals]) -> Table:
    """Tabulate each rule's condition and the records and text that it removed."""

    def number_cells(*rules: RuleRemovals) -> list[str]:
        return [
            f"{sum(rule.by_source.total() for rule in rules):,}",
            format_bytes(sum(rule.text_bytes for rule in rules)),
        ]

    rows = [
        [
            rule,
            describe_rule(outputs, rule, removals.sources),
            removals.sources[0],
            *number_cells(removals),
        ]
        for rule, removals in islice(removed.items(), MAX_RULES)
    ]
    return Table(
        ["Rule", "Removes", "Mostly from"],
        ["Records", "Text"],
        rows,
        total=["All", "", "", *number_cells(*removed.values())],
        caption="What each rule removed. A record counts under the first rule that it fails."
        + (f" These are the first {len(rows)} of {len(removed):,}." * (len(removed) > len(rows))),
    )


def edit_table(outputs: RunOutputs) -> Table:
    """Tabulate how often each edit was made and how much text it cut."""
    totals = {
        name: sum(by_source.values(), Counter[str]())
        for name, by_source in edit_totals(outputs, [*outputs.clean_sources]).items()
    }
    return Table(
        ["Edit"],
        ["Count", "Text cut"],
        [[name, f"{n['edits']:,}", format_bytes(max(n["bytes"], 0))] for name, n in totals.items()],
        caption="The edits in documents that cleaning kept.",
    )


def scorer_blocks(outputs: RunOutputs) -> Iterator[Block]:
    """Tabulate the quality scorer's held-out AUC and its top n-gram features."""
    if not (scorer := outputs.scorer_facts):
        return
    languages = scorer["languages"]
    yield Table(
        ["Language"],
        ["Good documents", "Other documents", "Held-out AUC"],
        [
            [name, f"{facts['good']:,}", f"{facts['other']:,}", f"{facts['auc']:.3f}"]
            for name, facts in languages.items()
        ],
        caption=f"The scorer, trained on {scorer['target']}. An AUC of 0.5 is chance.",
    )
    if has_private_text(outputs):  # The scorer learned from it too.
        return
    columns = {
        f"{name}, {side}": map(mask_text, facts[side][:_TOP_NGRAMS])
        for name, facts in languages.items()
        for side in ("for", "against")
    }
    rows = [*zip_longest(*columns.values(), fillvalue="")]
    yield Table(
        [*columns],
        [],
        rows,
        caption="The n-grams that count most for and against a text's quality score.",
    )


def _bytes_by_language(outputs: RunOutputs, source: str) -> dict[str, int]:
    deduplicated = outputs.dedup_sources.get(source)
    languages = deduplicated["languages"] if deduplicated else {"text": outputs.kept[source]}
    return {LANGUAGE_NAMES.get(code, code): counts["bytes"] for code, counts in languages.items()}


def _total_bytes_by_language(outputs: RunOutputs) -> Counter[str]:
    return sum((Counter(_bytes_by_language(outputs, name)) for name in outputs.kept), Counter())


def _sizes_by_step(outputs: RunOutputs) -> dict[str, dict[str, int]]:
    """Compute each source's remaining bytes after reading, rules, edits and each dedup step."""
    lost = {step: Counter[str]() for step in (*_CLEANING_STEPS.values(), *_DEDUP_STEPS.values())}
    for name, account in outputs.accounts.items():
        for loss in account.losses:
            step = _CLEANING_STEPS.get(loss.step) or _DEDUP_STEPS.get(loss.reason, loss.reason)
            lost.setdefault(step, Counter())[name] += loss.bytes
    remaining = raw_sizes(outputs)
    steps = {"Raw": remaining}
    for step, sizes in lost.items():
        if any(sizes.values()) or step in ("Rules", "Edits"):
            remaining = steps[step] = {name: left - sizes[name] for name, left in remaining.items()}
    return steps


def _step_table(steps: Mapping[str, Mapping[str, int]]) -> Table:
    def row(name: str, sizes: Sequence[int]) -> list[str]:
        return [
            name,
            format_bytes(sizes[0]),
            *(format_percent(left / max(sizes[0], 1)) for left in sizes[1:]),
        ]

    return Table(
        ["Source"],
        [*steps],
        [row(name, [sizes[name] for sizes in steps.values()]) for name in steps["Raw"]],
        total=row("All", [sum(sizes.values()) for sizes in steps.values()]),
        caption="The share of each source's raw text that is left after each step.",
    )
