"""The page of one record: its text, edits and signals, and its steps or why it was removed."""

import json
import re
from itertools import groupby, pairwise
from typing import NamedTuple
from urllib.parse import parse_qsl

import numpy as np
import pyarrow as pa
from pydantic import NonNegativeInt

from smokyquartz.core.recipe.data import DedupConfig
from smokyquartz.core.store.facts import Json
from smokyquartz.core.text.kernel import UInt32Array, view_strings
from smokyquartz.core.text.units import split_units
from smokyquartz.data.decontam.queries import NgramKeys, ngram_keys_at
from smokyquartz.data.dedup.minhash import SHINGLE_SIZE
from smokyquartz.data.readers.batches import READ_ERROR_FIELD
from smokyquartz.lineage.results import PassagePart, RecordTrace
from smokyquartz.lineage.trace import MAX_TRACE_CHARACTERS, TraceQuery
from smokyquartz.lineage.wording import check_cells, is_earlier
from smokyquartz.reporting.explorer.listing import Listing
from smokyquartz.reporting.explorer.site import ExplorerSite, link
from smokyquartz.reporting.meanings import SIGNAL_MEANINGS
from smokyquartz.reporting.offending_passages import offending_passages
from smokyquartz.reporting.rule_evidence import NEAR_COPY_RULES
from smokyquartz.reporting.tables import Table
from smokyquartz.reporting.thresholds import RULE_MEANINGS

_WINDOW_CHARACTERS = MAX_TRACE_CHARACTERS  # of a long text, on one page
_LEAD_CHARACTERS, _LEAD_LINES = 240, 6  # shown before a passage, which must stay in view


class _TextWindow(NamedTuple):
    """A part of a text, with a passage in it that may be empty."""

    start: int
    end: int
    parts: list[PassagePart]


def record_page(
    site: ExplorerSite,
    id: str,
    at: NonNegativeInt = 0,
    end: NonNegativeInt | None = None,
    within: str | None = None,
) -> str:
    """Show a record's text from character `at`, or around the passage from `at` to `end`.

    Its neighbours are those in its file or, with the query of a Corpus page as `within`, there.
    """
    record = site.trail.why(id)
    passage = None if end is None else site.trail.passage(record.id, at, end)
    if within:
        listing = Listing.model_validate(dict(parse_qsl(within)))
    else:
        listing = site.browser.listing_of(record.source, site.trail.locate(record.id).shard)
    (fault,) = offending_passages([record.rule], [record.text], [record.language])
    read_error = record.meta.get(READ_ERROR_FIELD) if record.rule and not record.text else None
    edits = groupby(record.edits, lambda edit: edit.name)
    return site.render(
        "record.html",
        record=record,
        passage=passage,
        place={"id": record.id, "at": at, "end": end},
        listing=listing,
        within=within,
        neighbours=site.browser.neighbours(listing, record.id),
        cause=read_error or RULE_MEANINGS.get(record.rule or ""),
        fault=fault if any(part.marked for part in fault) else None,
        earlier_runs=_earlier_runs(site) if is_earlier(record) else None,
        comparison=_compare_with_copy(site, record),
        checks=_checks_table(record),
        meanings=SIGNAL_MEANINGS,
        window=_text_window(record.text, at, passage.text if passage else ""),
        window_size=_WINDOW_CHARACTERS,
        escape_invisible=_escape_invisible,
        edits=[(name, [*group]) for name, group in edits],
        meta=json.dumps(record.meta, ensure_ascii=False, indent=2) if not read_error else "{}",
    )


def mark_passage(text: str, passage: str, near: int) -> list[PassagePart]:
    """Split a text into what is before a passage, the passage, and the rest.

    Masking can shift offsets, so the passage is looked for as close to `near` as it occurs.
    """
    # Only its start is looked for, since the two may be masked differently further on.
    prefix = f"(?={re.escape(passage[:80])})"
    matches = [match.start() for match in re.finditer(prefix, text)] if passage else []
    at = min(matches, key=lambda offset: abs(offset - near), default=min(near, len(text)))
    bounds = [0, at, at + len(passage) * bool(matches), len(text)]
    return [PassagePart(text[a:b], n == 1) for n, (a, b) in enumerate(pairwise(bounds))]


def _text_window(text: str, at: int, passage: str) -> _TextWindow:
    before, marked, after = (part.text for part in mark_passage(text, passage, at))
    lead = "\n".join(before[-_LEAD_CHARACTERS:].split("\n")[-_LEAD_LINES:]) if marked else ""
    after = after[: max(_WINDOW_CHARACTERS - len(lead + marked), 0)]
    parts = [PassagePart(lead, False), PassagePart(marked, True), PassagePart(after, False)]
    return _TextWindow(len(before) - len(lead), len(before + marked + after), parts)


def _earlier_runs(site: ExplorerSite) -> list[str]:
    against = site.outputs.recipe.get("dedup", {}).get("against", [])
    return [against] if isinstance(against, str) else against


def _compare_with_copy(site: ExplorerSite, record: RecordTrace) -> Json | None:
    """For a near copy, give dedup's threshold and both texts with their differences marked."""
    if record.rule not in NEAR_COPY_RULES or not record.duplicate_of:
        return None
    settings = site.outputs.stages["dedup"].cache_key.settings
    settings = settings.get("dedup") or site.outputs.recipe.get("dedup", {})
    sides = []
    if not is_earlier(record):
        kept = site.trail.why(record.duplicate_of)
        sides = [
            (record.id, _mark_differences(record.text, kept.text)),
            (kept.id, _mark_differences(kept.text, record.text)),
        ]
    threshold = settings.get("similarity", DedupConfig().similarity)
    return {"threshold": threshold, "shingle": SHINGLE_SIZE, "sides": sides}


def _mark_differences(text: str, other: str) -> list[PassagePart]:
    """Mark the words at the start of a text that are in none of its shingles that `other` has."""
    text = text[:_WINDOW_CHARACTERS]
    units = TraceQuery(text)
    other_units = split_units(view_strings(pa.array([other])), fold_scripts=True)
    firsts = np.flatnonzero(np.isin(_shingles(units.ids), _shingles(other_units.ids)))
    opened, closed = (
        np.bincount(at, minlength=len(text))
        for at in (units.starts[firsts], units.ends[firsts + SHINGLE_SIZE - 1])
    )
    is_own = np.cumsum(opened[: len(text)] - closed[: len(text)]) == 0
    bounds = [0, *(np.flatnonzero(np.diff(is_own)) + 1).tolist(), len(text)] if text else []
    return [
        PassagePart(text[a:b], bool(is_own[a]) and any(map(str.isalnum, text[a:b])))
        for a, b in pairwise(bounds)
    ]


def _shingles(ids: UInt32Array) -> NgramKeys:
    return ngram_keys_at(ids, np.arange(len(ids) - SHINGLE_SIZE + 1), SHINGLE_SIZE)


def _escape_invisible(text: str) -> str:
    """Escape a text of only spaces or invisible characters, so that its edit can be seen."""
    return text if any(c.isprintable() and c != " " for c in text) else ascii(text)[1:-1]


def _checks_table(record: RecordTrace) -> Table:
    """Tabulate the record's signals against their thresholds, with failed rules first."""
    checks = sorted(record.checks, key=lambda check: not check.failed)
    rows = [
        [rule if rule == "-" else link(rule, "removed", rule=rule, source=record.source), *cells]
        for rule, *cells in map(check_cells, checks)
    ]
    return Table(
        ["Rule", "Signal"],
        ["Value", "Removes"],
        rows,
        note_columns=[""],
        flagged_rows=[index for index, check in enumerate(checks) if check.failed],
    )
